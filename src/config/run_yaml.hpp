#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "src/config/options.hpp"

namespace dpo {

/// Every option, as YAML that read_options() and `--config` turn into the same values.
std::string to_yaml(const Options& options);

/// The defaults, with the file's values over them. Throws InputError with the file and the line.
Options read_options(const std::filesystem::path& file);
/// The same for text that came from `file`.
Options parse_options(const std::string& yaml, const std::filesystem::path& file);

/// One entry, such as "beta: 0.1 -> 0.05", for each difference that would change the trained weights.
/// The batch counts through `global_batch_size` alone, so resolve that first. The layout never counts.
std::vector<std::string> result_changing_differences(const Options& before, const Options& after);

}  // namespace dpo
