#pragma once

#include "kernels/backend.hpp"

namespace dpo::portable {

/// Stops OpenBLAS from threading: its pool would spin against ours.
void use_one_blas_thread();

void matmul(const Matmul& product, int threads);
void grouped_matmul(const GroupedMatmul& product, int threads);

}  // namespace dpo::portable
