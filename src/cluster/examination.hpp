#pragma once

#include <filesystem>
#include <optional>

#include "src/cluster/doctor_report.hpp"
#include "src/train/machine.hpp"

// The checks of `doctor` that compute nothing. All are collective.

namespace dpo {

void check_build(const World& world, std::string_view build, DoctorReport& report);
void check_ranks(const World& world, const Machine& machine, const LayoutOptions& options, DoctorReport& report);
/// The nearest folder to `output_dir` that exists, if all ranks share it and can write in it.
std::optional<std::filesystem::path> check_folder(const World& world, const std::string& output_dir,
                                                  DoctorReport& report);

}  // namespace dpo
