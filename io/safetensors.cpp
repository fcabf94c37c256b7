#include "io/safetensors.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "io/files.hpp"
#include "kernels/errors.hpp"
#include "kernels/handle.hpp"

namespace dpo {
namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

namespace {

using SortedJson = nlohmann::json;  // ordered_json is quadratic in the number of tensors

constexpr std::int64_t kLengthBytes = 8;
constexpr std::uint64_t kLargestHeader = 100'000'000;  // the format's own limit
constexpr std::uint64_t kLargestSize = 1ULL << 60;     // leaves room to add offsets

// I8 holds bitsandbytes' codes, which are taken as bytes. The first name of a type is the one written.
constexpr std::array<std::pair<DType, std::string_view>, 6> kTypeNames{{{DType::float32, "F32"},
                                                                        {DType::bfloat16, "BF16"},
                                                                        {DType::float16, "F16"},
                                                                        {DType::int32, "I32"},
                                                                        {DType::uint8, "U8"},
                                                                        {DType::uint8, "I8"}}};

struct File {
  fs::path path;
  Handle<int, close, -1> descriptor;
  std::int64_t size = 0;
};

struct Entry {
  TensorHeader header;
  std::string foreign_type;  ///< set where no DType stands for the element type
  std::size_t file = 0;
  std::int64_t begin = 0;  ///< from the start of the file
  std::int64_t end = 0;
};

[[noreturn]] void refuse_damaged(const fs::path& path, std::string_view cause) {
  throw InputError(fmt::format("{}: {}. Download or copy the file again.", path.string(), cause));
}

File open_regular(const fs::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  File file{path, Handle<int, close, -1>(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK))};
  if (file.descriptor.get() < 0 || !fs::is_regular_file(path)) {
    const char* cause = file.descriptor.get() < 0 ? std::strerror(errno) : "it is not a file";
    throw InputError(fmt::format("{}: cannot be read ({}). Check the path and its permissions.", path.string(), cause));
  }
  file.size = static_cast<std::int64_t>(fs::file_size(path));
  return file;
}

void read_at(const File& file, std::int64_t offset, std::span<std::byte> out) {
  while (!out.empty()) {
    const ssize_t count = pread(file.descriptor.get(), out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      throw std::runtime_error(fmt::format("{}: cannot be read at byte {} ({})", file.path.string(), offset,
                                           count < 0 ? std::strerror(errno) : "the file has shrunk"));
    }
    out = out.subspan(count);
    offset += count;
  }
}

std::string read_string(const File& file, std::int64_t offset, std::int64_t bytes) {
  std::string text(bytes, '\0');
  read_at(file, offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::int64_t header_length(const File& file) {
  const std::string start = read_string(file, 0, std::min<std::int64_t>(file.size, 64));
  if (start.starts_with("version https://git-lfs")) {
    throw InputError(fmt::format("{}: is a Git LFS pointer, not the weights. Run 'git lfs pull' in its folder.",
                                 file.path.string()));
  }
  if (file.size <= kLengthBytes) refuse_damaged(file.path, fmt::format("is cut off: it has {} bytes", file.size));
  if (start[kLengthBytes] != '{') refuse_damaged(file.path, "is not a safetensors file");
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > kLargestHeader) {
    refuse_damaged(file.path, fmt::format("claims a header of {} bytes, and the limit is {}", length, kLargestHeader));
  }
  if (static_cast<std::int64_t>(length) > file.size - kLengthBytes) {
    refuse_damaged(file.path, fmt::format("is cut off: it has {} bytes, and its header needs {}", file.size, length));
  }
  return static_cast<std::int64_t>(length);
}

bool is_list_of_sizes(const SortedJson& object, const char* key) {
  const auto list = object.find(key);
  return list != object.end() && list->is_array() && std::all_of(list->begin(), list->end(), [](const auto& size) {
           return size.is_number_unsigned() && size.template get<std::uint64_t>() <= kLargestSize;
         });
}

bool fills(const TensorHeader& header, std::int64_t bytes) {
  std::int64_t needed = size_of(header.type);
  for (const std::int64_t extent : header.shape) {
    if (__builtin_mul_overflow(needed, extent, &needed)) return false;
  }
  return needed == bytes;
}

Entry parse_entry(const File& file, const std::string& name, const SortedJson& json, std::int64_t data_begin) {
  if (!json.contains("dtype") || !json["dtype"].is_string() || !is_list_of_sizes(json, "shape") ||
      !is_list_of_sizes(json, "data_offsets") || json["data_offsets"].size() != 2) {
    refuse_damaged(file.path, fmt::format("tensor '{}' lacks a valid dtype, shape or data_offsets", name));
  }
  Entry entry{.header = {.name = name, .shape = json["shape"].get<std::vector<std::int64_t>>()},
              .begin = data_begin + json["data_offsets"][0].get<std::int64_t>(),
              .end = data_begin + json["data_offsets"][1].get<std::int64_t>()};
  const auto type = json["dtype"].get<std::string>();
  const auto* known =
      std::find_if(kTypeNames.begin(), kTypeNames.end(), [&](const auto& row) { return row.second == type; });
  if (known == kTypeNames.end()) {
    entry.foreign_type = type;
  } else {
    entry.header.type = known->first;
  }
  if (entry.end < entry.begin || (known != kTypeNames.end() && !fills(entry.header, entry.end - entry.begin))) {
    refuse_damaged(file.path, fmt::format("tensor '{}' has {} bytes, which do not fit its shape {} of {}", name,
                                          entry.end - entry.begin, json["shape"].dump(), type));
  }
  return entry;
}

/// The format demands that the tensors cover the rest of the file exactly once.
void check_coverage(const File& file, std::vector<Entry>& entries, std::int64_t data_begin) {
  std::sort(entries.begin(), entries.end(),
            [](const Entry& a, const Entry& b) { return std::tie(a.begin, a.end) < std::tie(b.begin, b.end); });
  std::int64_t covered = data_begin;
  for (const Entry& entry : entries) {
    if (entry.begin != covered) {
      refuse_damaged(file.path, fmt::format("tensor '{}' {}", entry.header.name,
                                            entry.begin < covered ? "overlaps another" : "starts after a gap"));
    }
    covered = entry.end;
  }
  if (covered != file.size) {
    refuse_damaged(file.path, fmt::format("is {}: it has {} bytes, and its header describes {}",
                                          covered > file.size ? "cut off" : "too long", file.size, covered));
  }
}

std::vector<Entry> read_entries(const File& file) {
  const std::int64_t length = header_length(file);
  const SortedJson header = SortedJson::parse(read_string(file, kLengthBytes, length), nullptr, false);
  if (!header.is_object()) refuse_damaged(file.path, "its header is not valid JSON");
  std::vector<Entry> entries;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    entries.push_back(parse_entry(file, item.key(), item.value(), kLengthBytes + length));
  }
  check_coverage(file, entries, kLengthBytes + length);
  return entries;
}

/// Tensor name to file name.
std::map<std::string, std::string> read_weight_map(const fs::path& index) {
  const SortedJson json = SortedJson::parse(read_text(index), nullptr, false);
  if (json.is_discarded()) refuse_damaged(index, "is not valid JSON");
  if (!json.contains("weight_map") || !json["weight_map"].is_object() || json["weight_map"].empty()) {
    refuse_damaged(index, "has no 'weight_map'");
  }
  std::map<std::string, std::string> weight_map;
  for (const auto& item : json["weight_map"].items()) {
    const std::string shard = item.value().is_string() ? item.value().get<std::string>() : "";
    const bool plain = std::none_of(shard.begin(), shard.end(), [](unsigned char c) { return c == '/' || c < ' '; });
    if (!plain || !shard.ends_with(".safetensors")) {
      throw InputError(
          fmt::format("{}: the file given for '{}' is not a *.safetensors name in the same folder. "
                      "Correct the index, or save the model again.",
                      index.string(), item.key()));
    }
    weight_map.emplace(item.key(), shard);
  }
  return weight_map;
}

std::vector<std::string> distinct_shards(const std::map<std::string, std::string>& weight_map) {
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : weight_map) shards.insert(shard);
  return {shards.begin(), shards.end()};
}

[[noreturn]] void refuse_without_weights(const fs::path& folder) {
  std::string_view problem = "has no model.safetensors or model.safetensors.index.json. Download the weights into it.";
  if (!fs::is_directory(folder)) {
    problem = "is not a folder. Give the folder that holds config.json and the weights.";
  } else if (fs::exists(folder / "pytorch_model.bin") || fs::exists(folder / "pytorch_model.bin.index.json")) {
    problem =
        "has only pytorch_model.bin weights, and pickled files are not read. Convert them to safetensors: "
        "load the model in Transformers and call save_pretrained.";
  } else if (fs::exists(folder / "adapter_config.json")) {
    problem = "holds an adapter, not a model. Give it as adapter_name_or_path, and its base as model_name_or_path.";
  }
  throw InputError(fmt::format("{}: {}", folder.string(), problem));
}

}  // namespace

struct TensorFiles::Index {
  std::vector<File> files;
  std::map<std::string, Entry> entries;

  void add(const fs::path& path) {
    files.push_back(open_regular(path));
    for (Entry& entry : read_entries(files.back())) {
      entry.file = files.size() - 1;
      const auto [place, is_new] = entries.emplace(entry.header.name, entry);
      if (!is_new) {
        refuse_damaged(path, fmt::format("repeats the tensor '{}' of {}", place->first,
                                         files[place->second.file].path.filename().string()));
      }
    }
  }

  [[nodiscard]] const Entry& at(const std::string& name) const {
    const auto place = entries.find(name);
    if (place == entries.end()) refuse_damaged(files.front().path, fmt::format("has no tensor '{}'", name));
    return place->second;
  }
};

std::int64_t TensorHeader::elements() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

std::string_view safetensors_name(DType type) {
  for (const auto& [known, name] : kTypeNames) {
    if (known == type) return name;
  }
  throw std::logic_error("an element type has no safetensors name");
}

std::vector<std::string> shard_names(const fs::path& index) { return distinct_shards(read_weight_map(index)); }

TensorFiles TensorFiles::open_model(const fs::path& folder) {
  // The single file wins over an index, as in Transformers. A dangling link counts, so that it is reported.
  const fs::path single = folder / "model.safetensors";
  if (fs::exists(fs::symlink_status(single))) return open_file(single);
  const fs::path listing = folder / "model.safetensors.index.json";
  if (!fs::exists(fs::symlink_status(listing))) refuse_without_weights(folder);

  const auto weight_map = read_weight_map(listing);
  auto index = std::make_shared<Index>();
  for (const std::string& shard : distinct_shards(weight_map)) {
    if (!fs::exists(folder / shard)) refuse_damaged(folder / shard, "is missing, though the index names it");
    index->add(folder / shard);
  }
  for (const auto& [tensor, shard] : weight_map) {
    if (!index->entries.contains(tensor)) {
      refuse_damaged(folder / shard, fmt::format("lacks the tensor '{}' that the index places in it", tensor));
    }
  }
  TensorFiles files;
  files.index_ = std::move(index);
  return files;
}

TensorFiles TensorFiles::open_adapter(const fs::path& folder) {
  return open_file(folder / "adapter_model.safetensors");
}

TensorFiles TensorFiles::open_file(const fs::path& file) {
  auto index = std::make_shared<Index>();
  index->add(file);
  TensorFiles files;
  files.index_ = std::move(index);
  return files;
}

std::vector<std::string> TensorFiles::names() const {
  std::vector<std::string> names;
  names.reserve(index_->entries.size());
  for (const auto& [name, entry] : index_->entries) names.push_back(name);
  return names;
}

const TensorHeader* TensorFiles::find(const std::string& name) const {
  const auto place = index_->entries.find(name);
  if (place == index_->entries.end()) return nullptr;
  if (!place->second.foreign_type.empty()) {
    throw InputError(
        fmt::format("{}: tensor '{}' has elements of type {}, which are not read. Use a checkpoint in "
                    "float32, bfloat16 or float16.",
                    file_of(name).string(), name, place->second.foreign_type));
  }
  return &place->second.header;
}

const fs::path& TensorFiles::file_of(const std::string& name) const {
  return index_->files[index_->at(name).file].path;
}

void TensorFiles::read(const std::string& name, std::int64_t offset, std::span<std::byte> out) const {
  const Entry& entry = index_->at(name);
  if (offset < 0 || std::ssize(out) > entry.end - entry.begin - offset) {
    throw std::out_of_range(fmt::format("{} bytes from byte {} lie outside tensor '{}'", out.size(), offset, name));
  }
  read_at(index_->files[entry.file], entry.begin + offset, out);
}

}  // namespace dpo
