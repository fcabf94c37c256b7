#pragma once

// The element-wise steps of a layer. Each is called with a row, and the index of a run of `Width` columns in it.

#include "kernels/backend.hpp"
#include "kernels/math/exponential.hpp"
#include "kernels/math/hash.hpp"
#include "kernels/math/numbers.hpp"

namespace dpo::math {

template <typename T, int Width>
struct GatherRows {
  Tensor out, input, sources;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    Floats<Width> sum{};
    for (std::int64_t k = 0; k < sources.columns; ++k) {
      const std::int32_t source = sources.row<std::int32_t>(row)[k];
      if (source < 0) continue;
      const auto values = load<Width>(input.row<T>(source) + run * Width);
      for (int i = 0; i < Width; ++i) sum.at[i] += values.at[i];
    }
    store(out.row<T>(row) + run * Width, sum);
  }
};

template <typename T, int Width>
struct LookUp {
  Tensor out, table, ids, positions;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    const std::int32_t id = *ids.row<std::int32_t>(row);
    auto values = load<Width>(table.row<float>(id) + run * Width);
    if (sizeof(T) < sizeof(float) && positions.data) {
      const std::uint64_t stream = hash(hash(0, id), *positions.row<std::int32_t>(row));
      for (int i = 0; i < Width; ++i) {
        const auto dither = static_cast<std::uint32_t>(hash(stream, run * Width + i) & 0xFFFFU);
        values.at[i] = same_bits<float>((same_bits<std::uint32_t>(values.at[i]) + dither) & 0xFFFF0000U);
      }
    }
    store(out.row<T>(row) + run * Width, values);
  }
};

/// The first row with each id adds up all of them, so no two threads write one row and the order is fixed.
template <typename T, int Width>
struct ScatterAddRows {
  Tensor table, input, ids, order;
  std::int64_t skipped_id;

  DPO_HOST_DEVICE void operator()(std::int64_t place, std::int64_t run) const {
    const auto* id_of = ids.row<std::int32_t>();
    const auto* rows = order.row<std::int32_t>();
    const std::int32_t id = id_of[rows[place]];
    if (id == skipped_id || (place > 0 && id_of[rows[place - 1]] == id)) return;
    auto sum = load<Width>(table.row<float>(id) + run * Width);
    for (; place < order.rows && id_of[rows[place]] == id; ++place) {
      const auto values = load<Width>(input.row<T>(rows[place]) + run * Width);
      for (int i = 0; i < Width; ++i) sum.at[i] += values.at[i];
    }
    store(table.row<float>(id) + run * Width, sum);
  }
};

template <typename T, int Width>
struct ScaleRows {
  Tensor out, input, scales;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    auto values = load<Width>(input.row<T>(row) + run * Width);
    for (int i = 0; i < Width; ++i) values.at[i] *= *scales.row<float>(row);
    store(out.row<T>(row) + run * Width, values);
  }
};

template <typename T, int Width>
struct ScaleAdd {
  Tensor out, input, addend;
  float scale;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    const auto values = load<Width>(input.row<T>(row) + run * Width);
    auto sum = addend.data ? load<Width>(addend.row<T>(row) + run * Width) : Floats<Width>{};
    for (int i = 0; i < Width; ++i) sum.at[i] += scale * values.at[i];
    store(out.row<T>(row) + run * Width, sum);
  }
};

/// Runs count through the first half of a head's rotated columns, and then of the others. The second halves hold their
/// partners.
template <typename T, int Width, bool Backward>
struct Rotate {
  Rotation rotation;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    const int rotated_half = static_cast<int>(rotation.table.columns / 2);
    const int head_half = rotated_half + static_cast<int>(rotation.unrotated_columns / 2);
    const int head = static_cast<int>(run * Width) / head_half;
    const int within = static_cast<int>(run * Width) - head * head_half;
    const bool rotates = within < rotated_half;
    const int half = rotates ? rotated_half : head_half - rotated_half;
    const int column = 2 * head * head_half + within + (rotates ? 0 : rotated_half);
    const std::int32_t* copies = rotation.copies.row<std::int32_t>(row);
    T* packed = rotation.packed.row<T>(row) + column;
    T* first_copy = rotation.spread.row<T>(copies[0]) + column;
    T* second_copy = copies[1] < 0 ? nullptr : rotation.spread.row<T>(copies[1]) + column;

    const T* from = Backward ? first_copy : packed;
    auto low = load<Width>(from);
    auto high = load<Width>(from + half);
    if (Backward && second_copy != nullptr) {
      const auto more_low = load<Width>(second_copy);
      const auto more_high = load<Width>(second_copy + half);
      for (int i = 0; i < Width; ++i) {
        low.at[i] += more_low.at[i];
        high.at[i] += more_high.at[i];
      }
    }
    if (rotates && head < rotation.rotated_heads) {
      const float* angles = rotation.table.row<float>(*rotation.positions.row<std::int32_t>(row)) + within;
      const auto cosines = load<Width>(angles);
      const auto sines = load<Width>(angles + half);
      for (int i = 0; i < Width; ++i) {
        const float sine = Backward ? -sines.at[i] : sines.at[i];
        const float turned = low.at[i] * cosines.at[i] - high.at[i] * sine;
        high.at[i] = high.at[i] * cosines.at[i] + low.at[i] * sine;
        low.at[i] = turned;
      }
    }
    T* to = Backward ? packed : first_copy;
    store(to, low);
    store(to + half, high);
    if (!Backward && second_copy != nullptr) {
      store(second_copy, low);
      store(second_copy + half, high);
    }
  }
};

DPO_HOST_DEVICE float sigmoid(float value) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0F, 1.0F + exponential(-value));
#else
  return 1.0F / (1.0F + exponential(-value));
#endif
}

/// A gate's activation is x * sigmoid(inner(x)); `slope` is the derivative of `inner`.
struct Silu {
  static DPO_HOST_DEVICE float inner(float x) { return x; }
  static DPO_HOST_DEVICE float slope(float /*x*/) { return 1; }
};

/// The tanh form, since 1 + tanh(u) = 2 sigmoid(2 u).
struct Gelu {
  static constexpr float kGain = 1.5957691216F;  // 2 sqrt(2 / pi)
  static constexpr float kCubic = 0.044715F;
  static DPO_HOST_DEVICE float inner(float x) { return kGain * x * (1 + kCubic * x * x); }
  static DPO_HOST_DEVICE float slope(float x) { return kGain * (1 + 3 * kCubic * x * x); }
};

template <typename T, int Width, typename Gate>
struct Gated {
  Tensor out, gate_up;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    const T* gates = gate_up.row<T>(row) + run * Width;
    const auto gate = load<Width>(gates);
    auto up = load<Width>(gates + out.columns);
    for (int i = 0; i < Width; ++i) up.at[i] *= gate.at[i] * sigmoid(Gate::inner(gate.at[i]));
    store(out.row<T>(row) + run * Width, up);
  }
};

template <typename T, int Width, typename Gate>
struct GatedBackward {
  Tensor gate_up, d_out;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    T* gates = gate_up.row<T>(row) + run * Width;
    auto gate = load<Width>(gates);
    auto up = load<Width>(gates + d_out.columns);
    const auto slope = load<Width>(d_out.row<T>(row) + run * Width);
    for (int i = 0; i < Width; ++i) {
      const float open = sigmoid(Gate::inner(gate.at[i]));
      const float d_gate =
          slope.at[i] * up.at[i] * open * (1.0F + gate.at[i] * Gate::slope(gate.at[i]) * (1.0F - open));
      up.at[i] = slope.at[i] * gate.at[i] * open;
      gate.at[i] = d_gate;
    }
    store(gates, gate);
    store(gates + d_out.columns, up);
  }
};

template <typename T, int Width>
using Swiglu = Gated<T, Width, Silu>;
template <typename T, int Width>
using SwigluBackward = GatedBackward<T, Width, Silu>;
template <typename T, int Width>
using Geglu = Gated<T, Width, Gelu>;
template <typename T, int Width>
using GegluBackward = GatedBackward<T, Width, Gelu>;

template <typename T, int Width>
struct Drop {
  Tensor out, input, addend;
  Dropout dropout;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    const std::uint64_t stream = hash(dropout.seed, *dropout.row_keys.row<std::uint32_t>(row));
    const auto values = load<Width>(input.row<T>(row) + run * Width);
    auto sum = addend.data ? load<Width>(addend.row<T>(row) + run * Width) : Floats<Width>{};
    for (int i = 0; i < Width; ++i) {
      const bool is_kept = uniform(hash(stream, run * Width + i)) >= dropout.probability;
      if (is_kept) sum.at[i] += values.at[i] / (1.0F - dropout.probability);
    }
    store(out.row<T>(row) + run * Width, sum);
  }
};

}  // namespace dpo::math
