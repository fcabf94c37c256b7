#pragma once

// DoRA: each row of an adapted matrix is scaled to a trained magnitude.

#include "kernels/backend.hpp"
#include "kernels/math/numbers.hpp"

namespace dpo::math {

/// |w + s b A|² = |w|² + s b . (2 w A' + s b A A'), so the adapted matrix is never formed.
template <typename T, int Width>
struct MeasureRows {
  AdaptedRows rows;
  RowGains gains;

  DPO_HOST_DEVICE void operator()(std::int64_t row) const {
    double square = 0;
    for (std::int64_t column = 0; column < rows.weight.columns; column += Width) {
      const auto values = load<Width>(rows.weight.row<T>(row) + column);
      float sum = 0;
      for (int i = 0; i < Width; ++i) sum += values.at[i] * values.at[i];
      square += sum;
    }
    for (std::int64_t k = 0; k < rows.b.columns; ++k) {
      const T* b = rows.b.row<T>(row);
      float overlap = 0;
      for (std::int64_t l = 0; l < rows.b.columns; ++l) overlap += widen(b[l]) * rows.a_by_a.row<float>(k)[l];
      square += rows.scale * widen(b[k]) * (2 * rows.weight_by_a.row<float>(row)[k] + rows.scale * overlap);
    }
    const float norm = square < 0 ? 0 : sqrtf(static_cast<float>(square));
    *gains.norms.row<float>(row) = norm;
    if (rows.magnitudes.data)
      *gains.excess.row<float>(row) = norm == 0 ? 0 : (*rows.magnitudes.row<float>(row) - norm) / norm;
  }
};

template <typename T, int Width>
struct Magnify {
  Tensor out, product, scaled, excess, bias, addend;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    const std::int64_t column = run * Width;
    const auto shares = load<Width>(excess.row<float>() + column);
    const auto values = load<Width>(scaled.row<float>(row) + column);
    const auto biases = bias.data ? load<Width>(bias.row<T>() + column) : Floats<Width>{};
    const auto added = addend.data ? load<Width>(addend.row<T>(row) + column) : Floats<Width>{};
    auto sum = load<Width>(product.row<float>(row) + column);
    for (int i = 0; i < Width; ++i) sum.at[i] += shares.at[i] * values.at[i] + (added.at[i] + biases.at[i]);
    store(out.row<T>(row) + column, sum);
  }
};

template <typename T, int Width>
struct MagnifyBackward {
  Tensor d_product, d_out, scaled;
  RowGains gains;
  float kept;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    const std::int64_t column = run * Width;
    auto gradient = load<Width>(d_out.row<T>(row) + column);
    if (scaled.data) {
      const auto norms = load<Width>(gains.norms.row<float>() + column);
      auto terms = load<Width>(scaled.row<float>(row) + column);
      for (int i = 0; i < Width; ++i) terms.at[i] = norms.at[i] == 0 ? 0 : terms.at[i] * gradient.at[i] / norms.at[i];
      store(scaled.row<float>(row) + column, terms);
    }
    const auto shares = load<Width>(gains.excess.row<float>() + column);
    for (int i = 0; i < Width; ++i) gradient.at[i] *= kept + shares.at[i];
    store(d_product.row<T>(row) + column, gradient);
  }
};

}  // namespace dpo::math
