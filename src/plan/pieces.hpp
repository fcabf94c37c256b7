#pragma once

#include <vector>

#include "src/batch/pieces.hpp"
#include "src/config/parts/layout.hpp"
#include "src/plan/job.hpp"

namespace dpo {

/// The sizes that a chunk may have, in tokens: `step` times 1 to `most_steps`.
struct ChunkSizes {
  std::int64_t step, most_steps;
};

/// Whether the options let every example go whole through one rank.
bool may_stay_whole(const Workload& workload, const LayoutOptions& options);
/// The ways to cut long examples that are worth sizing, the simplest first. There are more if memory `is_short`.
std::vector<Cutting> cuttings(const Workload& workload, const Hardware& hardware, const LayoutOptions& options,
                              const ChunkSizes& sizes, bool is_short);
/// Throws InputError unless the ranks can be divided as the options ask.
void check_context_parallel(const Hardware& hardware, const LayoutOptions& options);

}  // namespace dpo
