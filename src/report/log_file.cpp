#include "src/report/log_file.hpp"

#include <fmt/core.h>

#include <array>

#include "kernels/errors.hpp"
#include "src/config/words.hpp"

namespace dpo {

using hdf5::Id;

LogFile::LogFile(std::filesystem::path path) : path_(std::move(path)), file_(hdf5::open_to_read(path_)) {
  const auto add = [](hid_t root, const char* name, const H5L_info_t* link, void* shapes) -> herr_t {
    if (link->type != H5L_TYPE_HARD) return 0;
    const Id<H5Oclose> object(H5Oopen(root, name, H5P_DEFAULT));
    if (object.get() < 0) return -1;
    if (H5Iget_type(object.get()) != H5I_DATASET) return 0;
    const Id<H5Sclose> space(H5Dget_space(object.get()));
    std::array<hsize_t, H5S_MAX_RANK> shape{};
    const int dimensions = H5Sget_simple_extent_dims(space.get(), shape.data(), nullptr);
    if (dimensions == 1 || dimensions == 2) {
      (*static_cast<std::map<std::string, Shape>*>(shapes))[name] = {shape[0], dimensions == 2 ? shape[1] : 1};
    }
    return dimensions < 0 ? -1 : 0;
  };
  if (H5Lvisit(file_.get(), H5_INDEX_NAME, H5_ITER_INC, add, &shapes_) < 0) refuse("its index cannot be read");
}

std::map<std::string, LogFile::Shape> LogFile::group(const std::string& name) const {
  std::map<std::string, Shape> members;
  for (const auto& [path, shape] : shapes_) {
    if (path.starts_with(name + "/")) members[path.substr(name.size() + 1)] = shape;
  }
  return members;
}

std::vector<double> LogFile::read(const std::string& name, std::size_t first, std::size_t end) const {
  const std::array<hsize_t, 2> start{first, 0}, count{end - first, shapes_.at(name).columns};
  std::vector<double> values(count[0] * count[1]);
  if (values.empty()) return values;
  const Id<H5Dclose> set(H5Dopen2(file_.get(), name.c_str(), H5P_DEFAULT));
  const Id<H5Sclose> space(H5Dget_space(set.get()));
  const Id<H5Sclose> memory(H5Screate_simple(H5Sget_simple_extent_ndims(space.get()), count.data(), nullptr));
  if (H5Sselect_hyperslab(space.get(), H5S_SELECT_SET, start.data(), nullptr, count.data(), nullptr) < 0 ||
      H5Dread(set.get(), H5T_NATIVE_DOUBLE, memory.get(), space.get(), H5P_DEFAULT, values.data()) < 0) {
    refuse(fmt::format("{} cannot be read as numbers", in_quotes(name)));
  }
  return values;
}

void LogFile::refuse(std::string_view cause) const {
  throw InputError(
      fmt::format("{}: is damaged, or is not the log of a run: {}. Name a run's output_dir.", path_.string(), cause));
}

}  // namespace dpo
