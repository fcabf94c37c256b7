#include "src/plan/pieces.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "kernels/errors.hpp"

namespace dpo {
namespace {

std::vector<int> rank_counts(const Workload& workload, const Hardware& hardware, const LayoutOptions& options,
                             const ChunkSizes& sizes, bool is_short) {
  if (options.context_parallel) return {static_cast<int>(*options.context_parallel)};
  std::vector<int> counts = {1};
  const bool has_long_pair = workload.largest.tokens > sizes.most_steps * sizes.step;
  if (!is_short && !has_long_pair && hardware.ranks <= workload.groups_per_step()) return counts;
  for (int ranks = 2; ranks <= hardware.ranks && ranks * sizes.step <= workload.largest.tokens; ++ranks) {
    if (hardware.ranks % ranks == 0) counts.push_back(ranks);
  }
  return counts;
}

}  // namespace

bool may_stay_whole(const Workload& workload, const LayoutOptions& options) {
  const std::int64_t largest = workload.largest.tokens;
  return largest == 0 ||
         (options.context_parallel.value_or(1) == 1 && options.piece_tokens.value_or(largest) >= largest);
}

std::vector<Cutting> cuttings(const Workload& workload, const Hardware& hardware, const LayoutOptions& options,
                              const ChunkSizes& sizes, bool is_short) {
  const std::int64_t largest = workload.largest.tokens, most = sizes.most_steps * sizes.step;
  std::vector<std::int64_t> lengths = {options.piece_tokens.value_or(most)};
  while (!options.piece_tokens && lengths.back() > sizes.step) lengths.push_back(lengths.back() / 2);
  std::vector<Cutting> all;
  for (const int ranks : rank_counts(workload, hardware, options, sizes, is_short)) {
    if (ranks == 1 && !options.piece_tokens && !is_short && largest <= most) continue;
    for (const std::int64_t length : lengths) {
      // Shared, the longest needs two rounds: they even out the work, and one hides the other's traffic.
      const std::int64_t tokens = ranks > 1 ? std::min(length, ceil_div(largest, std::int64_t{2} * ranks)) : length;
      const bool is_new = all.empty() || all.back().ranks != ranks || all.back().piece_tokens != tokens;
      if (is_new && tokens > 0 && (tokens < largest || ranks > 1)) all.push_back({tokens, ranks});
    }
  }
  return all;
}

void check_context_parallel(const Hardware& hardware, const LayoutOptions& options) {
  const std::int64_t ranks = options.context_parallel.value_or(1);
  if (hardware.ranks % ranks == 0) return;
  throw InputError(
      fmt::format("context_parallel: {} does not divide the number of ranks, which is {}. Set a count that does, or "
                  "context_parallel: auto.",
                  ranks, hardware.ranks));
}

}  // namespace dpo
