#pragma once

#include "src/model/token_exchange.hpp"
#include "src/zero/rank_context.hpp"

namespace dpo {

/// This rank and the others with which it shares out each layer's experts.
class ExpertGroup final : public ExpertPeers {
 public:
  /// Unless there is one of them, Group::consecutive(ranks) is open for all-to-all.
  ExpertGroup(const RankContext& context, int ranks) : context_(context), group_(Group::consecutive(ranks)) {}

  /// Collective. Lets the wave's chunks exchange tokens with those of the other ranks, which have as many.
  void join(Wave& wave) {
    if (group_.size == 1) return;
    for (Chunk& chunk : wave.chunks) {
      chunk.expert_peers = this;
      chunk.most_tokens = context_.world.max(chunk.tokens);
    }
  }

  [[nodiscard]] int member() const override { return context_.world.rank() % group_.size; }
  void all_gather(const Tensor& whole) override {
    const Delayed delayed(context_.backend, Delay::collectives);
    context_.collectives.all_gather(group_, whole, Stream::compute);
  }
  void all_to_all(const Tensor& to, const Tensor& from) override {
    const Delayed delayed(context_.backend, Delay::collectives);
    context_.collectives.all_to_all(group_, to, from, Stream::compute);
  }

 private:
  RankContext context_;
  Group group_;
};

}  // namespace dpo
