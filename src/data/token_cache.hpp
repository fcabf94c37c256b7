#pragma once

#include <cstdio>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/handle.hpp"
#include "src/data/sources.hpp"

namespace dpo {

/// Files up to this size take a fraction of a second, and so need neither a cache nor a sample.
inline constexpr std::int64_t kQuicklyTokenized = std::int64_t{1} << 20;

/// Where the tokens of these rows are kept; none for pipes, and for files so small that it would not pay.
/// `encoding` says how text becomes tokens. The name changes with anything that could change them.
std::optional<std::filesystem::path> token_cache_file(const std::vector<DataSource>& sources,
                                                      const DataSettings& options, Purpose purpose,
                                                      std::string_view encoding);

/// Where a start that was stopped leaves the first rows of that file.
inline std::filesystem::path begun_file(const std::filesystem::path& file) { return file.string() + ".begun"; }

/// A hash of the files from which a tokenizer is built.
std::string tokenizer_identity(const std::filesystem::path& folder);

/// Reads back the chunks that a TokenCacheWriter wrote.
class TokenCacheReader {
 public:
  /// None if the file is missing, cut short or damaged. This reads all of it once.
  static std::optional<TokenCacheReader> open(const std::filesystem::path& path);

  /// Empty after the last one.
  std::string next_chunk();
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

 private:
  TokenCacheReader() = default;
  bool read_chunk(std::string& chunk);

  Handle<std::FILE*, std::fclose> file_;
  std::vector<std::string> notes_;
};

/// The file appears whole or not at all. A failure stops no run: finish() reports it.
class TokenCacheWriter {
 public:
  explicit TokenCacheWriter(std::filesystem::path path);
  ~TokenCacheWriter();
  TokenCacheWriter(const TokenCacheWriter&) = delete;
  TokenCacheWriter& operator=(const TokenCacheWriter&) = delete;

  /// An empty chunk is left out.
  void add(std::string_view chunk);
  /// Returns a note for the user if the file could not be written.
  std::optional<std::string> finish(const std::vector<std::string>& notes);
  /// In place of finish(): keeps the rows so far as begun_file().
  void suspend() { keep_as(begun_file(path_), {}); }
  /// The bytes of rows that either of them has kept.
  [[nodiscard]] std::int64_t kept_bytes() const { return error_ == 0 ? added_bytes_ : 0; }

 private:
  void keep_as(const std::filesystem::path& path, const std::vector<std::string>& notes);
  void write_chunk(std::string_view chunk);
  void check(bool succeeded);

  std::filesystem::path path_;
  std::string draft_;
  Handle<std::FILE*, std::fclose> file_;
  std::int64_t added_bytes_ = 0;
  int error_ = 0;
};

}  // namespace dpo
