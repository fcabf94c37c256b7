#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/tensor.hpp"

namespace dpo {

/// Consecutive units.
struct UnitRange {
  int first = 0;
  int count = 0;

  [[nodiscard]] int end() const { return first + count; }
  [[nodiscard]] int last() const { return end() - 1; }
  [[nodiscard]] bool holds(int unit) const { return unit >= first && unit < end(); }
};

/// The units of a matrix that has a row for each id: the embedding, lm_head, or Gemma 4's per-layer embedding. Each
/// holds a slice of the rows, so that no more than a slice need travel, or have a float32 gradient, at a time.
struct VocabularyUnits {
  VocabularyUnits() = default;
  /// At most `slices` of them.
  VocabularyUnits(int first_unit, std::int64_t all_rows, std::int64_t slices)
      : rows(slice_rows(all_rows, slices)), units{first_unit, static_cast<int>(ceil_div(all_rows, rows))} {}

  /// Every slice's logits start on a boundary that cuBLASLt's fastest kernels take.
  static std::int64_t slice_rows(std::int64_t all_rows, std::int64_t slices) {
    return std::min(all_rows, round_up(ceil_div(all_rows, slices), 64));
  }
  [[nodiscard]] std::int64_t first_id(int unit) const { return (unit - units.first) * rows; }

  std::int64_t rows = 0;  ///< of each slice; the last may have fewer
  UnitRange units;
};

}  // namespace dpo
