#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/json.hpp"

namespace dpo {

inline constexpr std::size_t kLargestRow = std::size_t{16} << 20;

/// Where a row starts in its file.
struct RowPlace {
  std::int64_t number = 0;  ///< from 1
  bool is_line = true;      ///< False where the file has no lines to count, and `number` counts rows.
};

/// "pairs.jsonl:7" or "pairs.parquet, row 7".
std::string describe(const std::filesystem::path& file, RowPlace place);

/// One row of a data file, as JSON text that is not yet parsed: parsing can then be shared out.
struct Record {
  RowPlace place;
  std::string text;
};

/// Reads a data file, or a pipe, from start to end, and holds little of it at a time. Bad input throws InputError.
class DataTable {
 public:
  virtual ~DataTable() = default;

  /// The next row that is not blank.
  virtual std::optional<Record> next() = 0;
  /// Passes over that row, and says whether there was one.
  virtual bool skip() { return next().has_value(); }
  /// About how much of the file the rows so far have taken, from 0 to 1. Not for a pipe.
  [[nodiscard]] virtual double share_read() const = 0;
  /// What the user should hear of the reading so far, such as lines that had text and were no rows.
  [[nodiscard]] virtual std::vector<std::string> notes() const { return {}; }
};

/// Whether these cells name the columns that the caller needs. It tells a CSV file's header from titles above it.
using HeaderTest = std::function<bool(std::span<const std::string> cells)>;

/// Opens JSON Lines, JSON, CSV or TSV, any of them in gzip, Parquet or Arrow. The first bytes tell which.
std::unique_ptr<DataTable> open_table(const std::filesystem::path& file, const HeaderTest& is_header);

/// Whether a string spells a message or a list of them, in JSON or as Python prints it.
bool starts_as_messages(std::string_view cell);

/// The JSON object in `text`. Python's NaN reads as null. An InputError gives the cause and the remedy, not the place.
Json parse_record(std::string_view text);

}  // namespace dpo
