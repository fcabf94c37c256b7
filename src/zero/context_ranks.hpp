#pragma once

#include "mpi/collectives.hpp"
#include "src/model/piece_exchange.hpp"

namespace dpo {

/// Each run of so many consecutive ranks shares its long sequences.
class ContextRanks final : public ContextGroup {
 public:
  static_assert(kAlignment % kShardAlignment == 0);

  /// Collective over all ranks. Comes before the arena, which leaves room for the communicator.
  ContextRanks(Collectives& collectives, int ranks) : collectives_(collectives), group_(Group::consecutive(ranks)) {
    if (ranks > 1) collectives.open(group_);
  }

  void all_gather(const Tensor& whole, Stream stream) override { collectives_.all_gather(group_, whole, stream); }
  void reduce_scatter(const Tensor& whole, Stream stream) override {
    collectives_.reduce_scatter(group_, whole, stream);
  }

 private:
  Collectives& collectives_;
  Group group_;
};

}  // namespace dpo
