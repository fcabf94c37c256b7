#pragma once

#include <filesystem>

#include "src/zero/optimizer.hpp"

namespace dpo {

/// Writes the float32 masters of all ranks as safetensors of `type`, through rank 0 and a few MiB at a time.
/// Collective.
void export_masters(const Cluster& cluster, const OptimizerBuffers& optimizer, const std::filesystem::path& folder,
                    bool is_adapter, DType type);

}  // namespace dpo
