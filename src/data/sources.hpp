#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "src/config/data_settings.hpp"
#include "src/data/row_schema.hpp"

namespace dpo {

enum class Purpose : std::uint8_t { training, evaluation };
/// `quick` reads only a sample of data that would take long.
enum class Effort : std::uint8_t { whole, quick };

/// The part of "train[10%:20%]" in brackets. A bound below 0 counts from the end.
struct RowSlice {
  std::optional<std::int64_t> begin;
  std::optional<std::int64_t> end;
  bool in_percent = false;
};

/// The files of one split, and the rows to take from them.
struct SplitPart {
  std::vector<std::filesystem::path> files;
  RowSlice slice;
};

/// One data set of a run.
struct DataSource {
  DatasetEntry entry;
  RowSchema schema;
  std::string label;             ///< for messages
  std::vector<SplitPart> parts;  ///< more than one for a split such as "train+validation"
};

/// Whether the evaluation pairs are rows that are held out of the training set.
bool holds_out(const DataOptions& options);

/// Whether the training set can be read with no download.
bool is_local(const DataSettings& options);

/// The size of the sources' files; 0 if one is a pipe or is missing.
std::int64_t bytes_in(const std::vector<DataSource>& sources);

/// Finds the files that the options name, and downloads those on the Hub. Throws InputError.
std::vector<DataSource> find_sources(const DataSettings& options, Purpose purpose);

}  // namespace dpo
