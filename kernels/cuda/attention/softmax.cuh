#pragma once

#include "kernels/cuda/attention/tiles.cuh"

namespace dpo::cuda {

/// The softmax of rows whose scores come a few at a time.
template <typename T>
struct RunningSoftmax {
  /// `sinks` may be null.
  template <typename PlaceOf>
  __device__ __forceinline__ RunningSoftmax(const float* sinks, const PlaceOf& place_of) {
#pragma unroll
    for (int row = 0; row < T::kLaneRows; ++row) {
      // Finite, since a window may hide all of a row's first scores.
      tops[row] = sinks ? sinks[place_of(row).head] * kLog2E : -1e30F;
      totals[row] = sinks && lane() % 4 == 0 ? 1 : 0;
    }
  }

  /// Turns the scores into weights, and brings the earlier sums to the same scale.
  __device__ __forceinline__ void weigh(Sums<T, T::kInner>& scores, float factor, Sums<T, T::kSlice>& sums) {
    float largest[T::kLaneRows];
    bool has_grown = false;
#pragma unroll
    for (float& value : largest) value = -INFINITY;
    scores.each([&](float score, int row, int) { largest[row] = fmaxf(largest[row], score); });
#pragma unroll
    for (int row = 0; row < T::kLaneRows; ++row) {
      largest[row] = fmaxf(tops[row], across_quad(largest[row], Larger{}) * factor);
      has_grown |= largest[row] > tops[row];
    }
    if (__any_sync(kAllLanes, has_grown)) {
      float kept[T::kLaneRows];
#pragma unroll
      for (int row = 0; row < T::kLaneRows; ++row) {
        kept[row] = fast_exp2(tops[row] - largest[row]);
        tops[row] = largest[row];
        totals[row] *= kept[row];
      }
      sums.each([&](float& sum, int row, int) { sum *= kept[row]; });
    }
    scores.each([&](float& score, int row, int) { totals[row] += score = fast_exp2(score * factor - tops[row]); });
  }

  float tops[T::kLaneRows];    ///< the largest logits, in base 2
  float totals[T::kLaneRows];  ///< of this lane's weights
};

}  // namespace dpo::cuda
