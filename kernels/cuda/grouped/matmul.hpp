#pragma once

#include <cuda_runtime.h>

#include "kernels/backend.hpp"

namespace dpo::cuda {

/// Backend::grouped_matmul for bf16 operands, on the current GPU.
class GroupedMatmuls {
 public:
  GroupedMatmuls(cudaStream_t stream, bool is_hopper);

  void multiply(const GroupedMatmul& product) const;

 private:
  cudaStream_t stream_;
  bool is_hopper_;
  int multiprocessors_ = 0;
};

/// Its twin for compute capability 9.0 and no other. The result's columns are a multiple of 8.
void multiply_on_hopper(const GroupedMatmul& product, int multiprocessors, cudaStream_t stream);

}  // namespace dpo::cuda
