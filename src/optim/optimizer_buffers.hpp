#pragma once

#include <array>
#include <vector>

#include "kernels/arena.hpp"
#include "src/optim/slice.hpp"
#include "src/zero/rank_context.hpp"
#include "src/zero/unit_layout.hpp"

namespace dpo {

struct OptimizerPlacement {
  bool is_on_host = false;
  bool shares_update = false;          ///< the device does part of each update; see OffloadPipeline
  bool takes_gradients_early = false;  ///< the host has room for the gradients of the other part
};

/// The most that they take of a shared update. With more, even a fast host's memory bounds it.
constexpr std::int64_t kPercentOnCores = 55;

/// A slice of a shard on the host: the cores update its first elements, and the device the rest.
struct SliceBounds {
  std::int64_t first = 0;
  std::int64_t on_cores = 0;
  std::int64_t on_device = 0;
};

/// Only the last slice can be smaller than the first.
std::vector<SliceBounds> cut_into_slices(std::int64_t elements, bool is_shared);

/// The optimizer's memory. The plan sizes it; all else reaches it through OptimizerState.
struct OptimizerBuffers {
  /// `has_average` adds the float32 weights of a reference that follows the policy.
  OptimizerBuffers(Arena& arena, const ModelLayout& floats, DType working_type, Sharding owners,
                   const OptimizerPlacement& where, bool has_average);

  /// `idle` is device memory that nothing else uses, no other unit either, from when the unit's gradient is whole until
  /// its weights are next acquired. The unit's state can then come from the host ahead of the update.
  void lend_staging(int unit, const Tensor& idle) { shards[unit].staging = idle; }

  struct Shard {
    AdamVectors adam;
    Tensor average;
    Tensor early_gradients;  ///< pinned [slices, the cores' elements of one]
    Tensor staging;
  };

  const ModelLayout& layout;
  Sharding sharding;
  OptimizerPlacement placement;
  std::vector<Shard> shards;  ///< by unit
  /// Pinned. The cores take them in turn, so that copies both ways run beside their work.
  static constexpr std::size_t kStages = 3;
  std::array<Tensor, kStages> gradient_stages, working_stages;
  std::vector<AdamVectors> ring_slots;  ///< on the device
};

}  // namespace dpo
