#pragma once

// A softmax over logits that never exist at once: each slice adds to running sums, which follow the largest logit.

#include "kernels/math/exponential.hpp"
#include "kernels/objective.hpp"
#include "kernels/softmax.hpp"

namespace dpo::math {

/// Over some of a row's logits. A logit's gap is logit - top.
struct SoftmaxSums {
  static constexpr float kLowest = -1e30F;  // finite, so that no rescaling meets infinity minus infinity

  float top = kLowest;
  float sum = 0, squares = 0, weighted = 0;  ///< of e^gap, of its square, and of gap x e^gap
  float total = 0, count = 0;                ///< of the logits
  float target = kLowest;                    ///< the scored token's logit, if it is among them

  DPO_HOST_DEVICE void raise_top(float higher) {
    const float shrink = exponential(top - higher);
    weighted = (weighted + (top - higher) * sum) * shrink;
    sum *= shrink;
    squares *= shrink * shrink;
    top = higher;
  }

  /// Adds those of the earlier slices, and keeps the result for the later ones.
  DPO_HOST_DEVICE void join(const LogitSlice& slice, std::int64_t row) {
    SoftmaxSums& kept = *reinterpret_cast<SoftmaxSums*>(slice.sums.row<float>(row));
    if (!slice.is_first) {
      raise_top(fmaxf(top, kept.top));
      kept.raise_top(top);
      sum += kept.sum;
      squares += kept.squares;
      weighted += kept.weighted;
      total += kept.total;
      count += kept.count;
      target = fmaxf(target, kept.target);
    }
    kept = *this;
  }

  [[nodiscard]] DPO_HOST_DEVICE TokenScore score() const {
    const float gap = target - top, log_sum = logf(sum);
    return {gap - log_sum, log_sum - weighted / sum, logf(squares) - 2 * log_sum, total / count,
            gap == 0 ? 1.0F : 0.0F};
  }
};
static_assert(sizeof(SoftmaxSums) == LogitSlice::kSumFloats * sizeof(float));

template <typename T, int Width>
struct SliceGradient {
  Tensor d_logits, logits, targets;
  float softcap;
  LogitSlice slice;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    const auto& sums = *reinterpret_cast<const SoftmaxSums*>(slice.sums.row<float>(row));
    const std::int64_t first = run * Width, target = *targets.row<std::int32_t>(row) - slice.first_id;
    const float inverse = 1 / sums.sum;
    auto values = load<Width>(logits.row<float>(row) + first);
    for (int i = 0; i < Width; ++i) {
      const float logit = softcap > 0 ? soft_cap(values.at[i], softcap) : values.at[i];
      const float slope = (first + i == target ? 1.0F : 0.0F) - exponential(logit - sums.top) * inverse;
      values.at[i] = first + i >= logits.columns ? 0 : softcap > 0 ? slope * soft_cap_slope(logit, softcap) : slope;
    }
    store(d_logits.row<T>(row) + first, values);
  }
};

}  // namespace dpo::math
