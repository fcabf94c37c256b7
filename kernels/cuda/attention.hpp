#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "kernels/attention.hpp"

namespace dpo::cuda {

/// bf16, through cuDNN.
std::unique_ptr<Attention> make_fused_attention(const AttentionShape& shape, const std::vector<std::int64_t>& windows,
                                                const Tensor& workspace, cudaStream_t stream);

/// float32, which cuDNN does not fuse. Plain and slow: it is there so that tight tolerances can test the rest.
std::unique_ptr<Attention> make_float_attention(const AttentionShape& shape, const Tensor& workspace,
                                                cudaStream_t stream);

}  // namespace dpo::cuda
