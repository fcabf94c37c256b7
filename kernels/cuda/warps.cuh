#pragma once

namespace dpo::cuda {

constexpr int kWarp = 32;

struct Add {
  template <typename T>
  __device__ T operator()(T left, T right) const {
    return left + right;
  }
};
struct Larger {
  __device__ float operator()(float left, float right) const { return fmaxf(left, right); }
};

/// Combines the values of a team, in a fixed order, for all of its threads. A team is a warp or the whole block.
template <int Team, typename T, typename Combine = Add>
__device__ T across(T value, Combine combine = {}) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
  }
  if constexpr (Team > kWarp) {
    __shared__ T by_warp[Team / kWarp];
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = by_warp[0];
    for (int warp = 1; warp < Team / kWarp; ++warp) value = combine(value, by_warp[warp]);
  }
  return value;
}

}  // namespace dpo::cuda
