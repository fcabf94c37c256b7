#pragma once

#include <cuda_runtime_api.h>

#include "kernels/backend.hpp"

namespace dpo::cuda {

/// Whether the kernels below take a `wide` matrix at this rank. They pass over it once for every 16 ranks, so past 32
/// matmuls are faster.
bool is_thin(const Tensor& wide, std::int64_t rank);

/// `partials` are bytes, for sums that are finished in a fixed order.
void thin_products(const ThinProducts& products, const Tensor& partials, cudaStream_t stream);
/// Of two plain operands.
void add_dropped_product(const Tensor& out, const Tensor& left, const Tensor& right, const Dropout& dropout,
                         cudaStream_t stream);

}  // namespace dpo::cuda
