#pragma once

#include <vector>

#include "src/config/option_table.hpp"

namespace dpo {

/// The rows of the option table that describe hardware which is not present.
std::vector<OptionSpec> hardware_options();
/// The rows that fill a scheduler's script.
std::vector<OptionSpec> job_options();

}  // namespace dpo
