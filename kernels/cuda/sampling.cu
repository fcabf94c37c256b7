#include "kernels/cuda/check.hpp"
#include "kernels/cuda/sampling.hpp"
#include "kernels/cuda/warps.cuh"
#include "kernels/math/sampling.hpp"

namespace dpo::cuda {
namespace {

/// A block's threads.
struct Lanes {
  static constexpr int kCount = 1024, kWidth = 8;
  using Sum = float;

  __device__ static int index() { return threadIdx.x; }
  template <typename T>
  __device__ static T sum(T value) {
    return across<kCount>(value);
  }
  __device__ static math::Runner fastest(math::Runner own) {
    const float score = across<kCount>(own.score, Larger{});
    const auto lower = [](int left, int right) { return min(left, right); };
    return {score, across<kCount>(own.score == score ? own.id : INT_MAX, lower)};
  }
};

__global__ void __launch_bounds__(Lanes::kCount) choose_kernel(const __grid_constant__ TokenChoice choice) {
  const std::int32_t token = math::ChoiceRow<Lanes>(choice, blockIdx.x).choose();
  if (threadIdx.x == 0) *choice.tokens.row<std::int32_t>(blockIdx.x) = token;
}

}  // namespace

void choose_tokens(const TokenChoice& choice, cudaStream_t stream) {
  if (choice.logits.rows == 0) return;
  choose_kernel<<<choice.logits.rows, Lanes::kCount, 0, stream>>>(choice);
  check(cudaGetLastError(), "choose_tokens");
}

}  // namespace dpo::cuda
