#pragma once

// The kernels that sum along a row or a column. Backend documents each.

#include <cuda_runtime_api.h>

#include "kernels/backend.hpp"

namespace dpo::cuda {

/// Sums across blocks go through `partials`, in a fixed order: atomics would change the bits from run to run.
struct Reductions {
  cudaStream_t stream = nullptr;
  Tensor partials;  ///< bytes

  void normalize(const Norm& norm, const Tensor& out) const;
  void normalize_backward(const Norm& norm, const Tensor& d_out, const Tensor& addend, const Tensor& d_input,
                          const Tensor& d_weight) const;
  void add_column_sums(const Tensor& sums, const Tensor& input) const;
  void sum_squares(double* total, const Tensor& values) const;
  void score_tokens(const Tensor& scores, const Tensor& logits, float softcap, const Tensor& targets,
                    const Tensor& d_logits, const LogitSlice& slice) const;
  /// Adds so many rows of `partials` to `sums`.
  void finish_column_sums(const Tensor& sums, std::int64_t rows) const;
};

}  // namespace dpo::cuda
