#pragma once

#include <cstdint>

#include "kernels/tensor.hpp"

namespace dpo {

/// Logits that are one slice of the vocabulary. Without `sums`, they are all of it.
struct LogitSlice {
  static constexpr std::int64_t kSumFloats = 7;

  Tensor sums;                ///< float32 [rows, kSumFloats]: what the softmax needs of the slices so far
  std::int64_t first_id = 0;  ///< of the first column
  bool is_first = true;       ///< to be added, in whatever order they come
};

}  // namespace dpo
