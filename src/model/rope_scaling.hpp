#pragma once

#include <cstdint>

#include "src/model/architecture.hpp"
#include "src/model/config_file.hpp"

namespace dpo {

/// Sets the `rope_*` members from `config.json`, in Transformers' old or new spelling. Needs `head_width`.
void read_rope(const ConfigFile& config, std::int64_t max_positions, Architecture& architecture);

}  // namespace dpo
