// The builtin attention's kernels for every card from Ampere on.

#include "kernels/cuda/attention/backward.cuh"
#include "kernels/cuda/attention/forward.cuh"

namespace dpo::cuda {

void Passes::forward() const {
  with_tiling<Tiling<64, 1, 4, 32, 64, 64, 2>, Tiling<128, 1, 4, 16, 32, 32, 3>, Tiling<256, 1, 8, 16, 32, 32, 1>,
              Tiling<512, 2, 4, 16, 16, 16, 1>>([&]<typename T>(T) { launch<T, 1>(forward_kernel<T>, Side::queries); });
}

void Passes::query_backward() const {
  with_tiling<Tiling<64, 1, 4, 32, 64, 32, 2>, Tiling<128, 1, 8, 16, 64, 64, 1>, Tiling<256, 2, 4, 16, 32, 32, 1>,
              Tiling<512, 4, 2, 16, 16, 16, 1>>(
      [&]<typename T>(T) { launch<T, 2>(query_backward_kernel<T>, Side::queries); });
}

void Passes::key_backward() const {
  with_tiling<Tiling<64, 1, 4, 16, 64, 32, 3>, Tiling<128, 1, 8, 16, 64, 16, 1>, Tiling<256, 2, 4, 16, 16, 16, 1>,
              Tiling<512, 4, 2, 16, 16, 16, 1>>(
      [&]<typename T>(T) { launch<T, 2>(key_backward_kernel<T>, Side::keys); });
}

}  // namespace dpo::cuda
