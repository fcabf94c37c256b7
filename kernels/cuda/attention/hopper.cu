// The builtin attention's kernels for compute capability 9.0 and no other.

#include "kernels/cuda/attention/backward.cuh"
#include "kernels/cuda/attention/forward.cuh"

namespace dpo::cuda {

bool Passes::forward_on_hopper() const {
  return with_tiling<HopperTiling<64, 1, 4>, HopperTiling<128, 2, 2>, HopperTiling<256, 2, 1>>(
      [&]<typename T>(T) { launch<T, 1>(forward_kernel<T>, Side::queries); });
}

bool Passes::query_backward_on_hopper() const {
  return with_tiling<HopperTiling<64, 1, 3>, HopperTiling<128, 1, 2>, HopperTiling<256, 1, 1>>(
      [&]<typename T>(T) { launch<T, 2>(query_backward_kernel<T>, Side::queries); });
}

bool Passes::key_backward_on_hopper() const {
  return with_tiling<HopperTiling<64, 1, 3>, HopperTiling<128, 1, 2>>(
      [&]<typename T>(T) { launch<T, 2>(key_backward_kernel<T>, Side::keys); });
}

}  // namespace dpo::cuda
