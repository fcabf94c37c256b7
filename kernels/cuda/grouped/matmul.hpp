#pragma once

#include <cuda_runtime.h>

#include "kernels/backend.hpp"

namespace dpo::cuda {

/// Backend::grouped_matmul for bf16 operands, on the current GPU.
struct GroupedMatmuls {
  cudaStream_t stream;
  int multiprocessors;
  bool is_hopper;

  void multiply(const GroupedMatmul& product) const;
};

/// Its twin for compute capability 9.0 and no other. The result's columns are a multiple of 8.
void multiply_on_hopper(const GroupedMatmul& product, int multiprocessors, cudaStream_t stream);

}  // namespace dpo::cuda
