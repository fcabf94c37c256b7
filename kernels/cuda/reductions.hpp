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
  void normalize_backward(const Norm& norm, const Tensor& d_out, const Tensor& addend, const Tensor& d_input) const;
  /// sums[column % sums.rows] += input[row, column], times the normalized input of `norm` if it has one.
  void add_column_sums(const Tensor& sums, const Tensor& input, const Norm& norm) const;
  void sum_squares(double* total, const Tensor& values) const;
  void score_tokens(const Tensor& scores, const Tensor& logits, float softcap, const Tensor& targets,
                    const Tensor& d_logits, const LogitSlice& slice) const;
};

}  // namespace dpo::cuda
