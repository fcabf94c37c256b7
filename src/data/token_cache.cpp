// A cache file is a run of chunks, each after its size and its hash: packed rows, an empty chunk, then the notes.

#include "src/data/token_cache.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <set>
#include <stdexcept>
#include <utility>

#include "io/files.hpp"
#include "io/publish.hpp"
#include "src/config/dataset_options.hpp"
#include "src/data/wire.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

/// Up to this size a file is known by its bytes. A larger one takes longer to write than a file system's clock ticks.
constexpr std::int64_t kLargestHashed = std::int64_t{16} << 20;
constexpr std::uint64_t kLargestChunk = std::uint64_t{1} << 31;

using ChunkHead = std::array<std::uint64_t, 2>;

std::string hash_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string stamp_of(const struct stat& status) {
  return fmt::format("{} {}.{} {}.{}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                     status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

}  // namespace

std::optional<fs::path> token_cache_file(const std::vector<DataSource>& sources, const DataSettings& options,
                                         Purpose purpose, std::string_view encoding) {
  struct stat status {};
  const std::optional<fs::path> root = cache_root(options.cache_dir);
  if (!root || stat("/proc/self/exe", &status) != 0) return std::nullopt;
  std::string key = stamp_of(status);  // another build may tokenize, or pack rows, in another way
  wire::put(key, std::string(encoding), options.max_samples);
  bool is_seeded = holds_out(options);
  if (is_seeded) {
    wire::put(key, purpose, options.test_split_size, options.shuffle_before_split);
  }
  std::int64_t size = 0;
  for (const DataSource& source : sources) {
    wire::put(key, mixture_text({source.entry}), source.schema);
    is_seeded = is_seeded || source.entry.shuffle || source.schema.pairing == "best_random";
    for (const SplitPart& part : source.parts) {
      for (const fs::path& file : part.files) {
        if (stat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
        size += status.st_size;
        wire::put(key, file.string());
        wire::put(key, size <= kLargestHashed ? hash_of(read_text(file))
                                              : fmt::format("{} {}", status.st_ino, stamp_of(status)));
      }
    }
  }
  if (is_seeded) wire::put(key, options.dataset_seed.value_or(options.seed));
  if (size < kQuicklyTokenized && options.cache_dir.empty()) return std::nullopt;
  return *root / "tokens" / (hash_of(key) + ".tokens");
}

std::string tokenizer_identity(const fs::path& folder) {
  constexpr std::array kStarts{"tokenizer", "special_tokens", "added_tokens", "config.json", "vocab", "merges"};
  std::set<std::string> hashes;
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    const std::string name = file.path().filename().string();
    const bool counts = name.ends_with(".tiktoken") ||
                        std::ranges::any_of(kStarts, [&](const char* start) { return name.starts_with(start); });
    if (counts && file.is_regular_file()) hashes.insert(name + hash_of(read_text(file.path())));
  }
  return fmt::to_string(fmt::join(hashes, " "));
}

std::optional<TokenCacheReader> TokenCacheReader::open(const fs::path& path) {
  TokenCacheReader reader;
  reader.file_ = Handle<std::FILE*, std::fclose>(std::fopen(path.c_str(), "rbe"));
  if (reader.file_.get() == nullptr) return std::nullopt;
  std::string chunk;
  do {
    if (!reader.read_chunk(chunk)) return std::nullopt;
  } while (!chunk.empty());
  if (!reader.read_chunk(chunk)) return std::nullopt;
  std::string_view notes = chunk;
  wire::take(notes, reader.notes_);
  std::rewind(reader.file_.get());
  return reader;
}

std::string TokenCacheReader::next_chunk() {
  std::string chunk;
  if (!read_chunk(chunk)) throw std::runtime_error("the token cache changed while it was read. Run the command again.");
  return chunk;
}

bool TokenCacheReader::read_chunk(std::string& chunk) {
  ChunkHead head{};
  if (std::fread(&head, sizeof head, 1, file_.get()) != 1 || head[0] > kLargestChunk) return false;
  chunk.resize(head[0]);
  return std::fread(chunk.data(), 1, chunk.size(), file_.get()) == chunk.size() &&
         XXH3_64bits(chunk.data(), chunk.size()) == head[1];
}

TokenCacheWriter::TokenCacheWriter(fs::path path) : path_(std::move(path)), draft_(draft_of(path_)) {
  std::error_code fault;
  fs::create_directories(path_.parent_path(), fault);
  error_ = fault.value();
  discard_abandoned_drafts(path_.parent_path());
  file_ = Handle<std::FILE*, std::fclose>(std::fopen(draft_.c_str(), "wbe"));
  check(file_.get() != nullptr);
}

TokenCacheWriter::~TokenCacheWriter() { discard_draft(draft_); }

void TokenCacheWriter::add(std::string_view chunk) {
  if (!chunk.empty()) write_chunk(chunk);
  added_bytes_ += std::ssize(chunk);
}

void TokenCacheWriter::keep_as(const fs::path& path, const std::vector<std::string>& notes) {
  std::string packed;
  wire::put(packed, notes);
  write_chunk("");
  write_chunk(packed);
  if (error_ == 0) check(std::fflush(file_.get()) == 0 && std::rename(draft_.c_str(), path.c_str()) == 0);
}

std::optional<std::string> TokenCacheWriter::finish(const std::vector<std::string>& notes) {
  keep_as(path_, notes);
  if (error_ == 0) discard_draft(begun_file(path_));
  if (error_ == 0) return std::nullopt;
  return fmt::format(
      "{}: the tokens cannot be kept here ({}), so the next start tokenizes again. Set cache_dir to a folder with "
      "room.",
      path_.parent_path().string(), std::strerror(error_));
}

void TokenCacheWriter::write_chunk(std::string_view chunk) {
  if (error_ != 0) return;
  const ChunkHead head{chunk.size(), XXH3_64bits(chunk.data(), chunk.size())};
  check(std::fwrite(&head, sizeof head, 1, file_.get()) == 1 &&
        std::fwrite(chunk.data(), 1, chunk.size(), file_.get()) == chunk.size());
}

void TokenCacheWriter::check(bool succeeded) {
  if (!succeeded && error_ == 0) error_ = errno;
}

}  // namespace dpo
