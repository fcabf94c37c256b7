#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/objective.hpp"
#include "src/batch/pieces.hpp"
#include "src/data/example.hpp"
#include "src/model/cost.hpp"
#include "src/model/wave.hpp"

namespace dpo {

std::int64_t scored_tokens(const Completion& completion);
/// The rows that an example takes.
Extent extent_of(const Example& example);
/// The rows of its prefix and its longest completion.
std::int64_t longest_sequence(const Example& example);
ForwardWork work_of(const Example& example, const ModelCost& cost);

/// An example with what its objective must know beside its tokens.
struct ExampleInWave {
  const Example* example;
  std::int64_t index;  ///< in the data set
  ExampleState state;  ///< its group is given relative to the example itself
  std::vector<CompletionState> completions;
};

/// Makes each run of `size` examples a group, which stays in one wave.
void keep_in_groups(std::span<ExampleInWave> step, std::int64_t size);

struct WavePlan {
  std::vector<std::vector<ExampleInWave>> chunks;
  std::optional<Cutting> cutting;  ///< of the first into pieces; the others are then empty

  /// Each piece counts as one.
  [[nodiscard]] std::int64_t chunk_count() const;
};

/// Writes the wave's tables to `host`. The result describes them as they will be once copied to `device`.
Wave pack_wave(const WavePlan& plan, std::byte* host, std::byte* device);

}  // namespace dpo
