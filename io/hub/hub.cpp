#include "io/hub/hub.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdio>
#include <optional>

#include "io/hub/cache.hpp"
#include "io/hub/remote.hpp"
#include "io/safetensors.hpp"
#include "kernels/errors.hpp"

namespace dpo {
namespace fs = std::filesystem;

namespace {

/// A model, an adapter or a bare tokenizer has one of these.
constexpr std::array kMainFiles{"config.json", "adapter_config.json", "tokenizer.json"};
constexpr std::array kSideFiles{"generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
                                "added_tokens.json",      "chat_template.jinja",   "chat_template.json",
                                "tokenizer.model"};
constexpr const char* kSingleWeights = "model.safetensors";
constexpr const char* kShardIndex = "model.safetensors.index.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";

/// The Hub's rule for an owner or a model.
bool is_name_part(std::string_view part) {
  const auto is_word = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  const auto is_allowed = [&](char letter) { return is_word(letter) || letter == '-' || letter == '.'; };
  return !part.empty() && part.size() <= 96 && is_word(part.front()) && is_word(part.back()) &&
         std::all_of(part.begin(), part.end(), is_allowed) && part.find("--") == std::string_view::npos &&
         part.find("..") == std::string_view::npos;
}

void check_hub_name(const std::string& name, const CachedRepository& cached) {
  const std::size_t slash = name.find('/');
  const std::string owner = name.substr(0, slash);
  if (slash == std::string::npos || !is_name_part(owner) || !is_name_part(name.substr(slash + 1))) {
    throw InputError(fmt::format("'{}': no such folder (from {}). Check the path, or give a Hub name as OWNER/MODEL.",
                                 name, fs::current_path().string()));
  }
  if (fs::is_directory(owner) && !cached.exists()) {
    throw InputError(
        fmt::format("'{}': no such folder in {}. Check the path. If it is a Hub name, run from a folder "
                    "that has no '{}' in it.",
                    name, fs::absolute(owner).string(), owner));
  }
}

/// A revision becomes a path under refs/.
void check_revision(const ModelRequest& request) {
  const std::string& revision = request.revision;
  if (revision.empty() || revision.size() > 200 || revision.front() == '/' || revision.front() == '.' ||
      revision.find("..") != std::string::npos) {
    throw InputError(
        fmt::format("{}: '{}' is not a revision. Give a branch, a tag or a commit.", request.name, revision));
  }
}

bool has_weights(const fs::path& snapshot) {
  if (fs::exists(snapshot / kSingleWeights)) return true;
  if (!fs::exists(snapshot / kShardIndex)) return fs::exists(snapshot / kAdapterWeights);
  const std::vector<std::string> shards = shard_names(snapshot / kShardIndex);
  return std::all_of(shards.begin(), shards.end(), [&](const auto& shard) { return fs::exists(snapshot / shard); });
}

std::optional<fs::path> usable_snapshot(const CachedRepository& cached, const ModelRequest& request) {
  const std::optional<std::string> commit = cached.commit_of(request.revision);
  if (!commit) return std::nullopt;
  const fs::path snapshot = cached.snapshot(*commit);
  const bool described =
      std::any_of(kMainFiles.begin(), kMainFiles.end(), [&](const char* file) { return fs::exists(snapshot / file); });
  return described && (!request.with_weights || has_weights(snapshot)) ? std::optional(snapshot) : std::nullopt;
}

/// Brings one commit's files into the cache. Asks by name, so it needs no listing, which mirrors may lack.
class Download {
 public:
  Download(RemoteRepository& remote, const CachedRepository& cached, std::string commit)
      : remote_(remote), cached_(cached), commit_(std::move(commit)), snapshot_(cached.snapshot(commit_)) {}

  /// The main files come last, so that a snapshot that has them is not short of a chat template.
  void descriptions() {
    for (const char* file : kSideFiles) fetch(file);
    for (auto file = kMainFiles.rbegin(); file != kMainFiles.rend(); ++file) fetch(*file);
  }

  void weights() {
    if (fs::exists(snapshot_ / "adapter_config.json")) fetch(kAdapterWeights);
    if (!fetch(kSingleWeights) && fetch(kShardIndex)) {
      for (const std::string& shard : shard_names(snapshot_ / kShardIndex)) {
        if (!fetch(shard))
          throw HubFailure(fmt::format("its index names {}, which the Hub lacks", shard), "Use another revision.");
      }
    }
    if (!has_weights(snapshot_)) {
      throw HubFailure("it has no safetensors weights, and pytorch_model.bin and GGUF files are not read",
                       "Load it in Transformers, call save_pretrained, and give that folder.");
    }
  }

 private:
  /// False if the commit has no such file.
  bool fetch(const std::string& name) {
    if (fs::exists(snapshot_ / name)) return true;
    if (cached_.is_known_absent(commit_, name)) return false;
    const Lookup lookup = remote_.find(commit_, name);
    const std::optional<RemoteFile>& file = lookup.file;
    if (lookup.never_there) cached_.mark_absent(commit_, name);
    if (!file) return false;
    if (file->commit != commit_)
      throw HubFailure("the server gave files of two commits", "Run again, or check HF_ENDPOINT.");
    cached_.add(*file, [&](const fs::path& draft) { remote_.download(*file, draft); });
    return true;
  }

  RemoteRepository& remote_;
  const CachedRepository& cached_;
  std::string commit_;
  fs::path snapshot_;
};

std::string current_commit(RemoteRepository& remote, const std::string& revision, bool patient) {
  for (const char* name : kMainFiles) {
    if (const std::optional<RemoteFile> file = remote.find(revision, name, patient).file) return file->commit;
  }
  throw HubFailure(
      fmt::format("it is no local folder, and the Hub has no config.json for it at revision '{}'", revision),
      "Check the name, and use a model in Transformers' format.");
}

fs::path update(const CachedRepository& cached, const ModelRequest& request, const HubSettings& settings,
                bool have_copy) {
  RemoteRepository remote(settings, request.name);
  const bool settled = have_copy && is_commit_hash(request.revision);
  const std::string commit = settled ? request.revision : current_commit(remote, request.revision, !have_copy);
  try {
    Download download(remote, cached, commit);
    download.descriptions();
    if (request.with_weights) download.weights();
    cached.set_commit(request.revision, commit);  // last: until now, an older snapshot serves runs without a network
  } catch (const fs::filesystem_error& error) {
    throw HubFailure(fmt::format("{} cannot be written ({})", error.path1().string(), error.code().message()),
                     "Set cache_dir or HF_HOME to a writable folder with room.");
  }
  return cached.snapshot(commit);
}

}  // namespace

fs::path resolve_model(const ModelRequest& request) {
  return resolve_model(request, HubSettings::from_environment(request.cache_dir));
}

fs::path resolve_model(const ModelRequest& request, const HubSettings& settings) {
  fs::path local = expand_home(request.name);
  std::error_code error;
  const fs::file_status status = fs::status(local, error);
  if (fs::is_directory(status)) return local;
  if (status.type() != fs::file_type::not_found) {
    throw InputError(fmt::format("{}: {}. Give the folder that holds the model's files.", request.name,
                                 error ? error.message() : "is a file"));
  }

  const CachedRepository cached(settings.cache, request.name);
  check_hub_name(request.name, cached);
  check_revision(request);
  const std::optional<fs::path> copy = usable_snapshot(cached, request);
  if (settings.offline) {
    if (copy) return *copy;
    throw InputError(fmt::format(
        "{}: is not complete in the cache ({}), and the Hub cannot be reached while "
        "HF_HUB_OFFLINE is set. Unset it, fill the cache from a machine with a network, or give a local folder.",
        request.name, settings.cache.string()));
  }
  try {
    return update(cached, request, settings, copy.has_value());
  } catch (const HubFailure& failure) {
    if (!copy) throw InputError(fmt::format("{}: {}. {}", request.name, failure.what(), failure.remedy));
    fmt::print(stderr, "note: {}: {}. Using the copy in the cache.\n", request.name, failure.what());
    return *copy;
  }
}

}  // namespace dpo
