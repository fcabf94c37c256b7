#pragma once

#include <cstdint>
#include <vector>

#include "src/batch/waves.hpp"

namespace dpo {

struct Balancing {
  int ranks = 1;
  Extent chunk;  ///< the most that one holds; a group that is more is cut into pieces
  std::int64_t chunks_per_wave = 1;
  bool fills_first_wave = false;  ///< rather than making a rank's waves equally long
  int ranks_in_lockstep = 1;      ///< consecutive ranks whose blocks communicate in every chunk
  int context_ranks = 1;          ///< consecutive ranks that share the pieces of a group
};

/// Shares a step's examples out among the ranks by cost, each group in one wave, and cuts each share into waves:
/// [rank][wave]. All ranks get as many waves, at least one, and those in lockstep as many chunks in each.
std::vector<std::vector<WavePlan>> balance(const std::vector<ExampleInWave>& step, const ModelCost& cost,
                                           const Balancing& balancing);

}  // namespace dpo
