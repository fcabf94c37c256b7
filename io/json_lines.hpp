#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "io/json.hpp"
#include "kernels/handle.hpp"

namespace dpo {

/// One row of a data file, as JSON text that is not yet parsed: parsing can then be shared out.
struct Record {
  std::int64_t line = 0;  ///< from 1
  std::string text;
};

/// Reads a JSON Lines file, or a pipe, from start to end, and holds one line at a time.
class JsonLines {
 public:
  static constexpr std::size_t kLongestLine = std::size_t{16} << 20;

  /// Throws InputError if the file cannot be opened.
  explicit JsonLines(std::filesystem::path path);

  /// The next line that is not blank. Throws InputError if it is too long, or if the file has another format.
  std::optional<Record> next();

 private:
  /// False at the end of the file. Stops early once `text` is longer than the limit.
  bool read_line(std::string& text);

  std::filesystem::path path_;
  Handle<std::FILE*, std::fclose> file_;
  std::int64_t line_ = 0;
  bool started_ = false;
};

/// The JSON object in `text`. Python's NaN reads as null. An InputError gives the cause and the remedy, not the place.
Json parse_record(std::string_view text);

}  // namespace dpo
