#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace dpo {

/// Writes an HDF5 file beside `path`, and renames it in commit(): a reader sees the old file or the new one, whole.
/// Takes no file lock. Groups are made as names such as "/train/rewards/chosen" need them.
class Hdf5Writer {
 public:
  explicit Hdf5Writer(const std::filesystem::path& path);
  ~Hdf5Writer();

  /// An attribute of the root group.
  void set_attribute(const std::string& name, std::int64_t value);
  /// An attribute of a data set that has been written.
  void set_text_attribute(const std::string& data_set, const std::string& name, const char* text);
  void write(const std::string& name, std::span<const std::int64_t> values);
  void write(const std::string& name, std::span<const double> values);
  /// A [rows, columns] table, row by row.
  void write(const std::string& name, std::span<const double> values, std::size_t columns);
  void commit();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// A numeric data set, flattened. Throws InputError if the file or the data set cannot be read.
std::vector<double> read_series(const std::filesystem::path& file, const std::string& name);
struct SeriesHeader {
  std::string name;         ///< such as "/train/loss"
  std::size_t columns = 1;  ///< of a table
};
/// Every data set, in alphabetical order. Throws InputError likewise.
std::vector<SeriesHeader> list_series(const std::filesystem::path& file);
/// An integer attribute of the root group. Throws InputError likewise.
std::int64_t read_attribute(const std::filesystem::path& file, const std::string& name);

}  // namespace dpo
