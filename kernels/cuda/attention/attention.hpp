#pragma once

#include <cuda_runtime_api.h>

#include <limits>
#include <memory>

#include "kernels/attention.hpp"

namespace dpo::cuda {

/// Plain and slow: it is there so that tight tolerances can test the rest of a model.
std::unique_ptr<Attention> make_float32_attention(const AttentionShape& shape, const Tensor& workspace,
                                                  cudaStream_t stream);

/// bf16, on the tensor cores of sm80 and later, or with Hopper's own instructions. It leaves out, for cuDNN to add, the
/// scores of every query or key whose segment has more than `most_keys`.
std::unique_ptr<Attention> make_builtin_attention(const AttentionShape& shape, const Tensor& workspace,
                                                  cudaStream_t stream, bool is_hopper,
                                                  int most_keys = std::numeric_limits<int>::max());

/// bf16, for specs without a window, a cap or sinks.
std::unique_ptr<Attention> make_cudnn_attention(const AttentionShape& shape, const Tensor& workspace,
                                                cudaStream_t stream, bool is_hopper);

inline std::unique_ptr<Attention> make_attention(const AttentionShape& shape, const Tensor& workspace,
                                                 cudaStream_t stream, bool is_hopper) {
  if (shape.type == DType::float32) return make_float32_attention(shape, workspace, stream);
  if (shape.kernel == AttentionKernel::cudnn) return make_cudnn_attention(shape, workspace, stream, is_hopper);
  return make_builtin_attention(shape, workspace, stream, is_hopper);
}

}  // namespace dpo::cuda
