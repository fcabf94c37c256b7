#pragma once

#include "src/checkpoint/checkpoint.hpp"
#include "src/optim/optimizer_state.hpp"

namespace dpo {

/// A rank's trained state, as checkpoints see it: runs of named tensors. No call is collective.
class Shards {
 public:
  /// The optimizer must be at rest. `stage` is pinned memory, through which the values pass.
  Shards(const RankContext& context, OptimizerState& state, const Tensor& stage);

  /// How write() cuts each tensor among the ranks.
  [[nodiscard]] std::map<std::string, ShardedTensor> tensors() const;
  /// Writes this rank's files of `checkpoint`. Ranks that all hold the whole state still write a share each.
  [[nodiscard]] std::vector<CheckedFile> write(const Checkpoint& checkpoint) const;
  /// Fills this rank's state, whatever the ranks and the layout that wrote `checkpoint`.
  void read(const Checkpoint& checkpoint, bool with_moments) const;

 private:
  /// Elements [in_tensor, in_tensor + size) of a tensor, which start at element `in_unit` of their unit.
  struct Run {
    Quantity quantity;
    std::string name;
    int unit;
    std::int64_t in_tensor, in_unit, size;
  };

  /// What lies in those bytes of a unit, which this rank must hold.
  [[nodiscard]] std::vector<Run> runs_in(int unit, ByteRange bytes) const;
  /// Room for the next of a run's values, when `done` have passed.
  [[nodiscard]] std::span<float> stage_for(const Run& run, std::int64_t done) const;

  const World& world_;
  OptimizerState& state_;
  std::span<float> stage_;
};

}  // namespace dpo
