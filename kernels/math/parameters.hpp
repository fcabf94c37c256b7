#pragma once

// What is done to weights, an element at a time.

#include "kernels/backend.hpp"
#include "kernels/math/hash.hpp"
#include "kernels/math/numbers.hpp"

namespace dpo::math {

template <typename To, typename From>
struct Convert {
  Tensor out, input;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t column) const {
    narrow(out.row<To>(row)[column], widen(input.row<From>(row)[column]));
  }
  DPO_HOST_DEVICE void operator()(std::int64_t index) const { (*this)(0, index); }
};

template <typename T>
struct Fill {
  T* values;
  RandomFill fill;

  DPO_HOST_DEVICE void operator()(std::int64_t index) const {
    const std::uint64_t bits = hash(fill.seed, fill.first + index);
    // Four uniforms are near enough to a normal, and integers give the same bits on every back end.
    const auto sum =
        static_cast<int>((bits & 0xFFFFU) + ((bits >> 16) & 0xFFFFU) + ((bits >> 32) & 0xFFFFU) + (bits >> 48));
    const float draw = fill.is_normal ? static_cast<float>(sum - 131070) * (1.7320508F / 65536) : 2 * uniform(bits) - 1;
    narrow(values[index], fill.spread == 0 ? fill.center : fill.center + fill.spread * draw);
  }
};

struct Blend {
  float* out;
  const float* input;
  float keep, add;

  DPO_HOST_DEVICE void operator()(std::int64_t index) const { out[index] = keep * out[index] + add * input[index]; }
};

/// It gives the same bits on a GPU and on the cores, so either may take any weight.
template <typename T, bool WritesState>
struct Adam {
  float* __restrict__ masters;
  float* __restrict__ first_moments;
  float* __restrict__ second_moments;
  const float* __restrict__ gradients;
  T* __restrict__ working;
  AdamStep step;

  DPO_HOST_DEVICE void operator()(std::int64_t index) const {
    const float gradient = gradients[index] * step.gradient_scale;
    const float first =
        rounded_product(step.beta1, first_moments[index]) + rounded_product(step.one_minus_beta1, gradient);
    const float second =
        rounded_product(step.beta2, second_moments[index]) + rounded_product(step.one_minus_beta2 * gradient, gradient);
    const float spread = rounded_product(sqrtf(second), step.inverse_root_bias) + step.epsilon;
    const float weight = rounded_product(masters[index], step.decay_factor) - step.step_size * first / spread;
    narrow(working[index], weight);
    if (!WritesState) return;
    first_moments[index] = first;
    second_moments[index] = second;
    masters[index] = weight;
  }
};

/// Writes all the spare rows and columns: row `place` of A, and column `place` of B, in which each part has its own.
template <typename T>
struct PlaceAdapter {
  AdapterPlacement adapter;

  DPO_HOST_DEVICE void operator()(std::int64_t index) const {
    const Tensor& weight = adapter.weight;
    if (index < adapter.columns * weight.columns) {
      const std::int64_t place = index / weight.columns;
      const std::int64_t input = index % weight.columns;
      float value = 0;
      for (const LoraPart& part : adapter.parts) {
        if (place >= part.first_rank && place < part.first_rank + part.rank)
          value = part.gain * widen(adapter.a.row<T>(place)[input]);
      }
      return narrow(weight.row<T>(weight.rows + place)[input], value);
    }
    index -= adapter.columns * weight.columns;
    const std::int64_t output = index / adapter.columns;
    const std::int64_t place = index % adapter.columns;
    T value{};
    for (const LoraPart& part : adapter.parts) {
      const std::int64_t row = output - part.first_output, column = place - part.first_rank;
      if (row >= 0 && row < part.outputs && column >= 0 && column < part.rank)
        value = adapter.b.row<T>()[part.first_of_b + row * part.rank + column];
    }
    weight.row<T>(output)[weight.columns + place] = value;
  }
};

}  // namespace dpo::math
