#pragma once

// Choosing a token from a row of logits, with no sort.
//
// The draw is a race: each token gets an exponential time from a hash of the row's key and its id, and the largest
// probability / time wins. Unlike a walk along the cumulative sum, that seldom changes when the logits are rounded.
// Top-k and top-p are limits on a token's gap to the largest logit. Top-k's is found by bisection. Top-p's is never
// found: if the tokens likelier than the winner weigh too much, the winner among those takes its place, and so on.

#include "kernels/math/exponential.hpp"
#include "kernels/math/hash.hpp"
#include "kernels/sampling.hpp"

namespace dpo::math {

struct Runner {
  float score;
  std::int32_t id;
};

/// One lane's share in choosing a row's token. All lanes take the same turns. `Lanes` has
///   kCount, and this lane's index();
///   kWidth, the neighbours that a lane takes at once, and Sum, a type in which it can add up all of its own;
///   sum(value) and fastest(runner), over all lanes and in a fixed order. Of equals, the lowest id wins.
template <typename Lanes>
class ChoiceRow {
 public:
  DPO_HOST_DEVICE ChoiceRow(const TokenChoice& choice, std::int64_t row)
      : logits_(choice.logits.row<float>(row)),
        count_(static_cast<int>(choice.logits.columns)),
        softcap_(choice.softcap),
        draw_(choice.draw),
        stream_(hash(0, *choice.keys.row<std::uint32_t>(row))) {}

  DPO_HOST_DEVICE std::int32_t choose() {
    const std::int32_t likeliest = find_likeliest();
    if (draw_.temperature == 0) return likeliest;
    Race race = run(draw_.top_k > 0 && draw_.top_k < count_ ? gap_of_top_k() : INFINITY);
    const float wanted = draw_.top_p * race.weight;
    while (draw_.top_p < 1 && race.gap > 0) {
      const Race likelier = run(same_bits<float>(same_bits<std::uint32_t>(race.gap) - 1));
      if (!(likelier.weight >= wanted)) break;  // also if the logits are not finite
      race = likelier;
    }
    return race.winner;
  }

 private:
  static constexpr int kWidth = Lanes::kWidth;

  struct Race {
    std::int32_t winner;
    float gap;     ///< the winner's
    float weight;  ///< of all that ran
  };

  /// Calls visit(id, logit). A lane's loads come in batches, so that a GPU has several on their way.
  template <typename Visit>
  DPO_HOST_DEVICE void each_logit(const Visit& visit) const {
    constexpr int kStride = Lanes::kCount * kWidth, kBatch = Lanes::kCount > 1 ? 2 : 1;
    for (int first = Lanes::index() * kWidth; first < count_; first += kBatch * kStride) {
      Floats<kWidth> runs[kBatch] = {};
      for (int run = 0; run < kBatch; ++run) {
        if (first + run * kStride < count_) runs[run] = load<kWidth>(logits_ + first + run * kStride);
      }
      for (int i = 0; i < kBatch * kWidth; ++i) {
        const int id = first + i / kWidth * kStride + i % kWidth;
        if (id < count_) visit(id, runs[i / kWidth].at[i % kWidth]);
      }
    }
  }

  /// Calls visit(id, gap). Under a tight limit, most lanes need not look.
  template <typename Visit>
  DPO_HOST_DEVICE void each_within(float limit, const Visit& visit) const {
    if (own_gap_ > limit) return;
    each_logit([&](int id, float logit) {
      if (top_ - logit <= limit) visit(id, top_ - logit);
    });
  }

  DPO_HOST_DEVICE std::int32_t find_likeliest() {
    if (softcap_ > 0) each_logit([&](int id, float logit) { logits_[id] = soft_cap(logit, softcap_); });
    Runner own{-INFINITY, 0};
    each_logit([&](int id, float logit) {
      if (logit > own.score) own = {logit, id};
    });
    const Runner best = Lanes::fastest(own);
    top_ = best.score;
    own_gap_ = top_ - own.score;
    return best.id;
  }

  /// A gap within which lie the top_k likeliest, and others only if they tie with the last. Gaps sort as their bits do.
  [[nodiscard]] DPO_HOST_DEVICE float gap_of_top_k() const {
    std::uint32_t low = 0, high = same_bits<std::uint32_t>(INFINITY);
    while (low < high) {
      const std::uint32_t middle = (low + high) / 2;
      const auto limit = same_bits<float>(middle);
      int within = Lanes::sum(own_gap_ <= limit ? 1 : 0);  // so many at least, which costs no pass
      if (within <= draw_.top_k) {
        int own = 0;
        each_within(limit, [&](int, float) { ++own; });
        within = Lanes::sum(own);
        if (within == draw_.top_k) return limit;
      }
      within > draw_.top_k ? high = middle : low = middle + 1;
    }
    return same_bits<float>(high);
  }

  [[nodiscard]] DPO_HOST_DEVICE Race run(float limit) const {
    const float per_gap = -1 / draw_.temperature;
    Runner own{-1, 0};
    typename Lanes::Sum total = 0;
    each_within(limit, [&](int id, float gap) {
      const float weight = gap > 0 ? exponential(gap * per_gap) : 1;
      total += weight;
      // Small values decide, so they keep all their digits.
      const float chance = static_cast<float>(static_cast<std::int64_t>(hash(stream_, id) >> 1 | 1)) * 0x1p-63F;
      if (weight < own.score * chance) return;  // the time is at least `chance`
      const float score = weight / -log1pf(-chance);
      if (score > own.score) own = {score, id};
    });
    const Runner best = Lanes::fastest(own);
    return {best.id, best.score < 0 ? 0 : top_ - logits_[best.id], Lanes::sum(static_cast<float>(total))};
  }

  float* logits_;
  int count_;
  float softcap_;
  TokenDraw draw_;
  std::uint64_t stream_;
  float top_ = 0;      ///< the largest logit
  float own_gap_ = 0;  ///< the least of this lane's
};

}  // namespace dpo::math
