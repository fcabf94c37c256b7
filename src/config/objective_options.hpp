#pragma once

#include <vector>

#include "src/config/option_table.hpp"

namespace dpo {

/// The rows of the option table that say what is minimized.
std::vector<OptionSpec> objective_options();

}  // namespace dpo
