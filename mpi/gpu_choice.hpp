#pragma once

#include <string>
#include <vector>

namespace dpo {

struct GpuChoice {
  int index = 0;    ///< among the GPUs that the rank sees
  int sharers = 1;  ///< ranks on that GPU, this one included
};

/// Gives each rank the least used of the GPUs that it sees. `seen` holds each rank's GPUs by UUID, so it is right
/// whether a scheduler shows a task one GPU or all of them. Every rank must see at least one.
std::vector<GpuChoice> choose_gpus(const std::vector<std::vector<std::string>>& seen);

}  // namespace dpo
