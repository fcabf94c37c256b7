#include "io/hub/listing.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace dpo {
namespace {

using SortedJson = nlohmann::json;  // ordered_json is quadratic in the number of files

constexpr int kTreeFormat = 1;

bool stays_inside(const std::string& path) {
  const std::string enclosed = "/" + path + "/";
  const auto has = [&](const char* part) { return enclosed.find(part) != std::string::npos; };
  return !has("//") && !has("/./") && !has("/../") &&
         std::none_of(path.begin(), path.end(), [](unsigned char letter) { return letter < ' '; });
}

/// Empty where the key is absent or null.
std::string text_at(const SortedJson& object, const char* key) {
  const auto value = object.find(key);
  return value != object.end() && value->is_string() ? value->get<std::string>() : "";
}

std::int64_t size_in(const SortedJson& object) {
  const auto size = object.find("size");
  return size != object.end() && size->is_number_integer() ? size->get<std::int64_t>() : 0;
}

[[noreturn]] void fail_to_parse(const std::string& what) {
  throw HubFailure("the server does not answer like a Hub: it gives no valid " + what, kCheckEndpoint);
}

}  // namespace

std::string parse_commit(const std::string& answer) {
  std::string commit = text_at(SortedJson::parse(answer, nullptr, false), "sha");
  if (!is_commit_hash(commit)) fail_to_parse("commit");
  return commit;
}

void parse_tree_page(const std::string& answer, Listing& listing) {
  const SortedJson page = SortedJson::parse(answer, nullptr, false);
  if (!page.is_array()) fail_to_parse("list of files");
  for (const SortedJson& entry : page) {
    if (text_at(entry, "type") == "directory") continue;
    const std::string path = text_at(entry, "path");
    if (!stays_inside(path)) throw HubFailure("the server lists a file whose name is unsafe", kCheckEndpoint);
    listing[path] = {.size = size_in(entry),
                     .blob_id = text_at(entry, "oid"),
                     .lfs_sha256 = entry.contains("lfs") ? text_at(entry["lfs"], "oid") : "",
                     .xet_hash = text_at(entry, "xetHash")};
  }
}

std::string encode_listing(const Listing& listing) {
  SortedJson files = SortedJson::object();
  for (const auto& [path, file] : listing) {
    SortedJson& entry = files[path];
    entry["size"] = file.size;
    entry["blob_id"] = file.blob_id;
    if (!file.lfs_sha256.empty()) {
      entry["lfs_sha256"] = file.lfs_sha256;
      entry["lfs_size"] = file.size;
    }
    if (!file.xet_hash.empty()) entry["xet_hash"] = file.xet_hash;
  }
  return SortedJson{{"format_version", kTreeFormat}, {"files", std::move(files)}}.dump(1);
}

std::optional<Listing> decode_listing(const std::string& text) {
  SortedJson json = SortedJson::parse(text, nullptr, false);
  if (!json.is_object() || json["format_version"] != kTreeFormat || !json["files"].is_object()) return std::nullopt;
  Listing listing;
  for (const auto& item : json["files"].items()) {
    if (!stays_inside(item.key())) return std::nullopt;
    listing[item.key()] = {.size = size_in(item.value()),
                           .blob_id = text_at(item.value(), "blob_id"),
                           .lfs_sha256 = text_at(item.value(), "lfs_sha256"),
                           .xet_hash = text_at(item.value(), "xet_hash")};
  }
  return listing;
}

}  // namespace dpo
