#pragma once

#include <hdf5.h>

#include <filesystem>

#include "kernels/handle.hpp"

namespace dpo::hdf5 {

template <auto Close>
using Id = Handle<hid_t, Close, H5I_INVALID_HID>;

/// Settings with no file lock, under which the library prints nothing of its own.
Id<H5Pclose> quiet_file_access();
/// Throws InputError if it cannot.
Id<H5Fclose> open_to_read(const std::filesystem::path& path);

}  // namespace dpo::hdf5
