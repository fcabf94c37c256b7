#pragma once

// The Kokkos kernels that sum along a row or a column, in float32. Backend documents each.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/backend.hpp"
#include "kernels/math/softmax.hpp"
#include "kernels/portable/launcher.hpp"

namespace dpo::portable {

inline void normalize(const Launcher& launcher, const Norm& norm, const Tensor& out) {
  const std::int64_t width = norm.weight.rows;
  launcher.tasks("normalize", out.rows, out.columns, [=](std::int64_t row) {
    for (std::int64_t run = 0; run < out.columns / width; ++run) {
      const float* input = norm.input.row<float>(row) + run * width;
      float squares = 0;
#pragma omp simd reduction(+ : squares)
      for (std::int64_t i = 0; i < width; ++i) squares += input[i] * input[i];
      const float inverse = 1 / std::sqrt(squares / static_cast<float>(width) + norm.epsilon);
      norm.inverse_rms.row<float>(row)[run] = inverse;
      float* result = out.row<float>(row) + run * width;
      for (std::int64_t i = 0; i < width; ++i)
        result[i] = input[i] * inverse * (norm.weight.row<float>()[i] + norm.weight_offset);
    }
  });
}

/// sums[column % sums.rows] += input[row, column], times the normalized input of `norm` if it has one.
inline void add_column_sums(const Launcher& launcher, const Tensor& sums, const Tensor& input, const Norm& norm) {
  constexpr std::int64_t kColumns = 64;
  const std::int64_t width = sums.rows;
  launcher.tasks("add_column_sums", ceil_div(width, kColumns), input.rows * kColumns, [=](std::int64_t strip) {
    const std::int64_t count = std::min(kColumns, width - strip * kColumns);
    std::array<double, kColumns> totals{};
    for (std::int64_t row = 0; row < input.rows; ++row) {
      for (std::int64_t run = 0; run < input.columns / width; ++run) {
        const std::int64_t first = run * width + strip * kColumns;
        for (std::int64_t i = 0; i < count; ++i) {
          const float factor =
              norm.input ? norm.input.row<float>(row)[first + i] * norm.inverse_rms.row<float>(row)[run] : 1;
          totals[i] += input.row<float>(row)[first + i] * factor;
        }
      }
    }
    for (std::int64_t i = 0; i < count; ++i) sums.row<float>()[strip * kColumns + i] += static_cast<float>(totals[i]);
  });
}

inline void normalize_backward(const Launcher& launcher, const Norm& norm, const Tensor& d_out, const Tensor& addend,
                               const Tensor& d_input) {
  const std::int64_t width = norm.weight.rows;
  launcher.tasks("normalize_backward", d_out.rows, d_out.columns, [=](std::int64_t row) {
    const float* weight = norm.weight.row<float>();
    for (std::int64_t first = 0; first < d_out.columns; first += width) {
      const float* input = norm.input.row<float>(row) + first;
      const float* gradient = d_out.row<float>(row) + first;
      const float inverse = norm.inverse_rms.row<float>(row)[first / width];
      float along = 0;
#pragma omp simd reduction(+ : along)
      for (std::int64_t i = 0; i < width; ++i) along += gradient[i] * (weight[i] + norm.weight_offset) * input[i];
      along *= inverse * inverse / static_cast<float>(width);
      for (std::int64_t i = 0; i < width; ++i) {
        d_input.row<float>(row)[first + i] =
            inverse * (gradient[i] * (weight[i] + norm.weight_offset) - along * input[i]) +
            (addend ? addend.row<float>(row)[first + i] : 0);
      }
    }
  });
}

inline double sum_squares(const Launcher& launcher, const Tensor& values) {
  constexpr std::int64_t kPieces = 256;  // fixed, so that the sum does not depend on the thread count
  std::array<double, kPieces> sums{};
  launcher.tasks("sum_squares", kPieces, values.rows / kPieces, [&sums, values](std::int64_t piece) {
    const float* data = values.row<float>();
    const std::int64_t end = values.rows * (piece + 1) / kPieces;
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (std::int64_t i = values.rows * piece / kPieces; i < end; ++i) sum += double{data[i]} * data[i];
    sums[piece] = sum;
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

inline void score_tokens(const Launcher& launcher, const Tensor& scores, const Tensor& logits, float softcap,
                         const Tensor& targets, const Tensor& d_logits, const LogitSlice& slice) {
  launcher.tasks("score_tokens", logits.rows, logits.columns, [=](std::int64_t row) {
    float* values = logits.row<float>(row);
    const std::int64_t target = *targets.row<std::int32_t>(row) - slice.first_id;
    float* d_row = d_logits ? d_logits.row<float>(row) : nullptr;
    if (softcap > 0) sweep([=](std::int64_t i) { values[i] = math::soft_cap(values[i], softcap); }, 0, logits.columns);
    if (d_row != nullptr) {
      sweep([=](std::int64_t i) { d_row[i] = softcap > 0 ? math::soft_cap_slope(values[i], softcap) : 1; }, 0,
            logits.columns);
    }
    const float target_logit = target >= 0 && target < logits.columns ? values[target] : math::SoftmaxSums::kLowest;
    const auto [top, sum, squares, weighted, gaps] = exponentiate(values, logits.columns);
    auto& score = *reinterpret_cast<TokenScore*>(scores.row<float>(row));
    if (slice.sums) {
      const auto count = static_cast<float>(logits.columns);
      const auto single = [](double value) { return static_cast<float>(value); };
      math::SoftmaxSums sums{top,   single(sum), single(squares), single(weighted), single(gaps + double{top} * count),
                             count, target_logit};
      sums.join(slice, row);
      score = sums.score();
      return;
    }
    const double gap = target_logit - top;
    const double log_sum = std::log(sum);
    score = {static_cast<float>(gap - log_sum), static_cast<float>(log_sum - weighted / sum),
             static_cast<float>(std::log(squares) - 2 * log_sum),
             static_cast<float>(top + gaps / static_cast<double>(logits.columns)), gap == 0 ? 1.0F : 0.0F};
    if (d_row == nullptr) return;
    const auto scale = static_cast<float>(-1 / sum);
    const float through_cap = d_row[target];
    for (std::int64_t i = 0; i < logits.columns; ++i) d_row[i] *= values[i] * scale;
    d_row[target] += through_cap;
  });
}

}  // namespace dpo::portable
