#include "io/hdf5/file.hpp"

#include <fmt/core.h>

#include <array>
#include <stdexcept>

#include "io/files.hpp"
#include "io/hdf5/ids.hpp"
#include "kernels/errors.hpp"

namespace dpo {
namespace hdf5 {

Id<H5Pclose> quiet_file_access() {
  H5dont_atexit();  // its tidying at exit crashes on a file that a full disk kept it from closing
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  Id<H5Pclose> access(H5Pcreate(H5P_FILE_ACCESS));
  H5Pset_file_locking(access.get(), false, true);  // locks fail on NFS and Lustre, and no file changes in place
  return access;
}

Id<H5Fclose> open_to_read(const std::filesystem::path& path) {
  const Id<H5Pclose> access = quiet_file_access();
  Id<H5Fclose> file(H5Fopen(path.c_str(), H5F_ACC_RDONLY, access.get()));
  if (file.get() < 0) {
    throw InputError(
        fmt::format("{}: is missing, unreadable or not a whole HDF5 file. Check the path.", path.string()));
  }
  return file;
}

}  // namespace hdf5

using namespace hdf5;

/// The file is built in memory, since the library cannot close a file whose disk has filled.
struct Hdf5Writer::State {
  std::filesystem::path path;
  Id<H5Fclose> file;

  template <typename Result>
  Result checked(Result result, std::string_view what) const {
    if (result < 0) throw std::runtime_error(fmt::format("{}: HDF5 could not write {}", path.string(), what));
    return result;
  }

  void write(const std::string& name, hid_t type, const std::vector<hsize_t>& shape, const void* values) const {
    const Id<H5Pclose> links(checked(H5Pcreate(H5P_LINK_CREATE), name));
    checked(H5Pset_create_intermediate_group(links.get(), 1), name);
    const Id<H5Sclose> space(checked(H5Screate_simple(static_cast<int>(shape.size()), shape.data(), nullptr), name));
    const Id<H5Dclose> set(
        checked(H5Dcreate2(file.get(), name.c_str(), type, space.get(), links.get(), H5P_DEFAULT, H5P_DEFAULT), name));
    if (shape.front() > 0) checked(H5Dwrite(set.get(), type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values), name);
  }
};

Hdf5Writer::Hdf5Writer(const std::filesystem::path& path) : state_(std::make_unique<State>()) {
  constexpr std::size_t kGrowth = 1 << 18;
  state_->path = path;
  const Id<H5Pclose> access = quiet_file_access();
  state_->checked(H5Pset_fapl_core(access.get(), kGrowth, /*backing_store=*/false), "its settings");
  const std::string label = path.string() + ".in-memory";  // under its own name, the old file would be read first
  state_->file =
      Id<H5Fclose>(state_->checked(H5Fcreate(label.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access.get()), "its header"));
}

Hdf5Writer::~Hdf5Writer() = default;

void Hdf5Writer::set_attribute(const std::string& name, std::int64_t value) {
  const Id<H5Sclose> space(state_->checked(H5Screate(H5S_SCALAR), name));
  const Id<H5Aclose> attribute(state_->checked(
      H5Acreate2(state_->file.get(), name.c_str(), H5T_NATIVE_INT64, space.get(), H5P_DEFAULT, H5P_DEFAULT), name));
  state_->checked(H5Awrite(attribute.get(), H5T_NATIVE_INT64, &value), name);
}

void Hdf5Writer::set_text_attribute(const std::string& data_set, const std::string& name, const char* text) {
  const Id<H5Tclose> type(state_->checked(H5Tcopy(H5T_C_S1), name));
  state_->checked(H5Tset_size(type.get(), H5T_VARIABLE), name);  // h5py gives bytes for a fixed size, and str for this
  const Id<H5Sclose> space(state_->checked(H5Screate(H5S_SCALAR), name));
  const Id<H5Aclose> attribute(
      state_->checked(H5Acreate_by_name(state_->file.get(), data_set.c_str(), name.c_str(), type.get(), space.get(),
                                        H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT),
                      name));
  state_->checked(H5Awrite(attribute.get(), type.get(), &text), name);
}

void Hdf5Writer::write(const std::string& name, std::span<const std::int64_t> values) {
  state_->write(name, H5T_NATIVE_INT64, {values.size()}, values.data());
}

void Hdf5Writer::write(const std::string& name, std::span<const double> values) {
  state_->write(name, H5T_NATIVE_DOUBLE, {values.size()}, values.data());
}

void Hdf5Writer::write(const std::string& name, std::span<const double> values, std::size_t columns) {
  if (columns == 0 || values.size() % columns != 0) throw std::invalid_argument(name + " is not made of whole rows");
  state_->write(name, H5T_NATIVE_DOUBLE, {values.size() / columns, columns}, values.data());
}

void Hdf5Writer::commit() {
  const hid_t file = state_->file.get();
  state_->checked(H5Fflush(file, H5F_SCOPE_GLOBAL), "its index");
  std::string image(state_->checked(H5Fget_file_image(file, nullptr, 0), "its image"), '\0');
  state_->checked(H5Fget_file_image(file, image.data(), image.size()), "its image");
  write_atomically(state_->path, image);
}

std::vector<double> read_series(const std::filesystem::path& file, const std::string& name) {
  const Id<H5Fclose> source = open_to_read(file);
  const Id<H5Dclose> set(H5Dopen2(source.get(), name.c_str(), H5P_DEFAULT));
  const Id<H5Sclose> space(H5Dget_space(set.get()));
  const hssize_t count = H5Sget_simple_extent_npoints(space.get());
  std::vector<double> values(count > 0 ? count : 0);
  if (count < 0 ||
      (count > 0 && H5Dread(set.get(), H5T_NATIVE_DOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()) < 0)) {
    throw InputError(fmt::format("{}: has no numeric data set '{}'. h5ls -r lists what it has.", file.string(), name));
  }
  return values;
}

std::vector<SeriesHeader> list_series(const std::filesystem::path& file) {
  const auto add = [](hid_t root, const char* name, const H5L_info_t* /*link*/, void* found) -> herr_t {
    const Id<H5Dclose> set(H5Dopen2(root, name, H5P_DEFAULT));
    if (set.get() < 0) return 0;  // a group
    const Id<H5Sclose> space(H5Dget_space(set.get()));
    std::array<hsize_t, H5S_MAX_RANK> shape{};
    const int dimensions = H5Sget_simple_extent_dims(space.get(), shape.data(), nullptr);
    static_cast<std::vector<SeriesHeader>*>(found)->push_back({std::string("/") + name, dimensions > 1 ? shape[1] : 1});
    return 0;
  };
  std::vector<SeriesHeader> headers;
  if (H5Lvisit(open_to_read(file).get(), H5_INDEX_NAME, H5_ITER_INC, add, &headers) < 0) {
    throw InputError(fmt::format("{}: is damaged. Name a file that dpo_hpc wrote.", file.string()));
  }
  return headers;
}

std::int64_t read_attribute(const std::filesystem::path& file, const std::string& name) {
  const Id<H5Fclose> source = open_to_read(file);
  const Id<H5Aclose> attribute(H5Aopen(source.get(), name.c_str(), H5P_DEFAULT));
  const Id<H5Sclose> space(H5Aget_space(attribute.get()));
  std::int64_t value = 0;
  if (H5Sget_simple_extent_npoints(space.get()) != 1 || H5Aread(attribute.get(), H5T_NATIVE_INT64, &value) < 0) {
    throw InputError(
        fmt::format("{}: has no integer attribute '{}'. Name a file that dpo_hpc wrote.", file.string(), name));
  }
  return value;
}

}  // namespace dpo
