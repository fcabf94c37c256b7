#pragma once

// The steps of experts on rows that are sorted by expert. ExpertKernels and Backend document each.

#include "kernels/experts.hpp"
#include "kernels/math/activations.hpp"
#include "kernels/math/routing.hpp"

namespace dpo::math {

DPO_HOST_DEVICE bool is_unused(std::int64_t row, const Tensor& filled) {
  return filled.data && row >= *filled.row<std::int32_t>();
}

template <typename T, int Width>
struct Dispatch {
  Tensor out, tokens, places;

  DPO_HOST_DEVICE void operator()(std::int64_t token, std::int64_t run) const {
    const auto values = load<Width>(tokens.row<T>(token) + run * Width);
    for (std::int64_t k = 0; k < places.columns; ++k) {
      if (const std::int32_t place = places.row<std::int32_t>(token)[k]; place >= 0)
        store(out.row<T>(place) + run * Width, values);
    }
  }
};

template <typename T, int Width>
struct Combine {
  Tensor tokens, input, places, addend;

  DPO_HOST_DEVICE void operator()(std::int64_t token, std::int64_t run) const {
    auto sum = addend.data ? load<Width>(addend.row<T>(token) + run * Width) : Floats<Width>{};
    for (std::int64_t k = 0; k < places.columns; ++k) {
      if (places.row<std::int32_t>(token)[k] < 0) continue;
      const auto values = load<Width>(input.row<T>(places.row<std::int32_t>(token)[k]) + run * Width);
      for (int i = 0; i < Width; ++i) sum.at[i] += values.at[i];
    }
    store(tokens.row<T>(token) + run * Width, sum);
  }
};

/// The two factors of a GLU.
template <typename Activation>
struct PlainFactors {
  static constexpr bool kAlternate = false;

  static DPO_HOST_DEVICE Activated gate(float x) { return Activation::of(x); }
  static DPO_HOST_DEVICE Activated up(float x) { return {x, 1}; }
};

/// The comparisons let a NaN through.
struct ClampedFactors {
  static constexpr float kLimit = 7, kGain = 1.702F;
  static constexpr bool kAlternate = true;

  static DPO_HOST_DEVICE Activated gate(float x) {
    const Activated silu = Silu::of(kGain * (x > kLimit ? kLimit : x));
    return {silu.value * (1 / kGain), x > kLimit ? 0 : silu.slope};
  }
  static DPO_HOST_DEVICE Activated up(float x) {
    return {(x > kLimit ? kLimit : x < -kLimit ? -kLimit : x) + 1, fabsf(x) > kLimit ? 0.0F : 1.0F};
  }
};

/// Calls `action` with the factors of `glu`.
template <typename Action>
void with_factors(const WeightedGlu& glu, const Action& action) {
  if (glu.is_clamped) return action(ClampedFactors{});
  if (glu.activation == Gate::gelu) return action(PlainFactors<Gelu>{});
  action(PlainFactors<Silu>{});
}

/// The projections behind `Width` neighbouring activations. They lie in two runs, whether or not they alternate.
template <typename T, int Width, bool Alternate>
struct Projections {
  T *first, *second;
  Floats<Width> runs[2];

  DPO_HOST_DEVICE Projections(const Tensor& projected, std::int64_t row, std::int64_t column)
      : first(projected.row<T>(row) + (Alternate ? 2 * column : column)),
        second(first + (Alternate ? Width : projected.columns / 2)),
        runs{load<Width>(first), load<Width>(second)} {}

  DPO_HOST_DEVICE float& gate(int i) { return at(Alternate ? 2 * i : i); }
  DPO_HOST_DEVICE float& up(int i) { return at(Alternate ? 2 * i + 1 : Width + i); }
  DPO_HOST_DEVICE float& at(int i) { return runs[i / Width].at[i % Width]; }
  DPO_HOST_DEVICE void write() const { store(first, runs[0]), store(second, runs[1]); }
};

template <typename Factors>
struct Weighted {
  template <typename T, int Width>
  struct Forward {
    Tensor out;
    WeightedGlu glu;

    DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
      if (is_unused(row, glu.filled)) return;
      Projections<T, Width, Factors::kAlternate> own(glu.projected, row, run * Width);
      const float weight = value_or(glu.weights, row, 1);
      Floats<Width> values;
      for (int i = 0; i < Width; ++i)
        values.at[i] = weight * Factors::gate(own.gate(i)).value * Factors::up(own.up(i)).value;
      store(out.row<T>(row) + run * Width, values);
    }
  };

  /// Called with a row and one of its kRowParts.
  template <typename T, int Width>
  struct Backward {
    WeightedGlu glu;
    Tensor d_out, d_weights;

    DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t part) const {
      if (is_unused(row, glu.filled)) return;
      const float weight = value_or(glu.weights, row, 1);
      float d_weight = 0;
      for (std::int64_t column = part * Width; column < d_out.columns; column += kRowParts * Width) {
        Projections<T, Width, Factors::kAlternate> own(glu.projected, row, column);
        const auto gradient = load<Width>(d_out.row<T>(row) + column);
        for (int i = 0; i < Width; ++i) {
          const Activated gate = Factors::gate(own.gate(i)), up = Factors::up(own.up(i));
          d_weight += gradient.at[i] * gate.value * up.value;
          own.gate(i) = weight * gradient.at[i] * gate.slope * up.value;
          own.up(i) = weight * gradient.at[i] * gate.value * up.slope;
        }
        own.write();
      }
      if (d_weights.data) d_weights.row<float>(row)[part] += d_weight;
    }
  };
};

/// Called with a row and one of its kRowParts.
template <typename T, int Width>
struct BiasesBackward {
  Tensor d_out, biases, experts, d_weights, filled;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t part) const {
    if (is_unused(row, filled)) return;
    const float* own = biases.row<float>(*experts.row<std::int32_t>(row) * d_out.columns);
    float sum = 0;
    for (std::int64_t column = part * Width; column < d_out.columns; column += kRowParts * Width) {
      const auto gradient = load<Width>(d_out.row<T>(row) + column), values = load<Width>(own + column);
      for (int i = 0; i < Width; ++i) sum += gradient.at[i] * values.at[i];
    }
    d_weights.row<float>(row)[part] += sum;
  }
};

template <typename T>
struct AddGroupSums {
  Tensor sums, input, offsets, weights;

  DPO_HOST_DEVICE void operator()(std::int64_t group, std::int64_t column) const {
    const std::int64_t end = offsets.data ? *offsets.row<std::int32_t>(group + 1) : input.rows;
    float sum = 0;
    for (std::int64_t row = offsets.data ? *offsets.row<std::int32_t>(group) : 0; row < end; ++row)
      sum += value_or(weights, row, 1) * widen(input.row<T>(row)[column]);
    *sums.row<float>(group * input.columns + column) += sum;
  }
};

/// Called with a run of outputs, and a column of `by_output`.
template <typename T, int Width>
struct ArrangeFactors {
  Tensor by_expert, by_output;
  int experts;
  bool is_back;

  DPO_HOST_DEVICE void operator()(std::int64_t run, std::int64_t column) const {
    const int own = static_cast<int>(column), rank = static_cast<int>(by_output.columns) / experts;
    T* stacked = by_expert.row<T>(own % experts * rank + own / experts) + run * Width;
    auto values = is_back ? load<Width>(stacked) : Floats<Width>{};
    for (int i = 0; i < Width; ++i) values.at[i] += widen(by_output.row<T>(run * Width + i)[column]);
    if (!is_back) return store(stacked, values);
    for (int i = 0; i < Width; ++i) narrow(by_output.row<T>(run * Width + i)[column], values.at[i]);
  }
};

/// The definition of a grouped matmul: called with an element of the result, which it sums in order.
struct GroupedProduct {
  GroupedMatmul product;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t column) const {
    const auto* starts = product.offsets.row<std::int32_t>();
    const Tensor &left = product.left.tensor, &right = product.right.tensor;
    float sum = 0;
    if (product.left.is_transposed) {
      const std::int64_t group = row / left.columns, within = row % left.columns;
      for (std::int64_t i = starts[group]; i < starts[group + 1]; ++i)
        sum += left.row<float>(i)[within] * right.row<float>(i)[column];
    } else {
      if (row < starts[0] || row >= starts[product.groups()]) return;
      std::int64_t group = 0;
      while (row >= starts[group + 1]) ++group;
      const std::int64_t first = group * (right.rows / product.groups()), rank = product.thin_left.columns;
      sum = value_or(product.biases, group * product.out.columns + column, 0) * value_or(product.bias_weights, row, 1);
      for (std::int64_t i = 0; i < left.columns; ++i) {
        sum += left.row<float>(row)[i] * (product.right.is_transposed ? right.row<float>(first + column)[i]
                                                                      : right.row<float>(first + i)[column]);
      }
      for (std::int64_t i = 0; i < rank; ++i)
        sum += product.thin_left.row<float>(row)[i] * product.thin_right.row<float>(group * rank + i)[column];
    }
    float& cell = product.out.row<float>(row)[column];
    cell = product.scale * sum + (product.adds ? cell : 0);
  }
};

}  // namespace dpo::math
