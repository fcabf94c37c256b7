#pragma once

#include <cstdint>

#include "src/plan/hardware.hpp"

namespace dpo {

/// What a rank takes outside its arenas: the program, CUDA and NCCL.
struct LibraryMemory {
  std::int64_t gpu_bytes = 0;
  std::int64_t host_bytes = 0;
};

/// `more_groups` counts the groups of ranks that a layout uses besides all ranks and the node.
LibraryMemory library_memory(const Hardware& hardware, std::int64_t pinned_bytes, int more_groups = 0);

/// What these two options add to those. The buffers of all-to-all count as one more.
int extra_groups(const Hardware& hardware, int expert_parallel, int context_parallel);

/// NCCL's part of a GPU, for one group and for all.
std::int64_t communicator_bytes(const Hardware& hardware);
std::int64_t planned_nccl_bytes(const Hardware& hardware, int more_groups = 0);

}  // namespace dpo
