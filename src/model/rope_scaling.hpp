#pragma once

#include <cstdint>

#include "src/model/architecture.hpp"
#include "src/model/config_file.hpp"
#include "src/model/families.hpp"

namespace dpo {

/// Sets the members on RoPE from `config.json`, in Transformers' old or new spelling. Needs `head_width`.
void read_rope(const ConfigFile& config, const Family& family, std::int64_t max_positions, Architecture& architecture);

}  // namespace dpo
