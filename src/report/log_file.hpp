#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "io/hdf5/ids.hpp"

namespace dpo {

/// An open `metrics.h5`. A running job replaces the file, so it is opened once, and all reads see one moment.
/// Every call throws InputError for damage.
class LogFile {
 public:
  struct Shape {
    std::size_t rows = 0;
    std::size_t columns = 1;
  };

  explicit LogFile(std::filesystem::path path);

  /// The data sets under `/GROUP`, by their names within it.
  [[nodiscard]] std::map<std::string, Shape> group(const std::string& name) const;
  /// Rows [first, end) of a data set such as "train/loss", flattened.
  [[nodiscard]] std::vector<double> read(const std::string& name, std::size_t first, std::size_t end) const;
  [[noreturn]] void refuse(std::string_view cause) const;

 private:
  std::filesystem::path path_;
  hdf5::Id<H5Fclose> file_;
  std::map<std::string, Shape> shapes_;
};

}  // namespace dpo
