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
struct PlaceRows {
  Tensor out, input, places;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    store(out.row<T>(*places.row<std::int32_t>(row)) + run * Width, load<Width>(input.row<T>(row) + run * Width));
  }
};

template <typename T, int Width>
struct LookUp {
  Tensor out, table, ids, positions;
  std::int64_t first_id;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    const std::int32_t id = *ids.row<std::int32_t>(row);
    if (id < first_id || id >= first_id + table.rows) return;
    auto values = table.type == DType::float32 ? load<Width>(table.row<float>(id - first_id) + run * Width)
                                               : load<Width>(table.row<T>(id - first_id) + run * Width);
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
  std::int64_t first_id, skipped_id;

  DPO_HOST_DEVICE void operator()(std::int64_t place, std::int64_t run) const {
    const auto* id_of = ids.row<std::int32_t>();
    const auto* rows = order.row<std::int32_t>();
    const std::int32_t id = id_of[rows[place]];
    if (id == skipped_id || (place > 0 && id_of[rows[place - 1]] == id)) return;
    if (id < first_id || id >= first_id + table.rows) return;
    auto sum = load<Width>(table.row<float>(id - first_id) + run * Width);
    for (; place < order.rows && id_of[rows[place]] == id; ++place) {
      const auto values = load<Width>(input.row<T>(rows[place]) + run * Width);
      for (int i = 0; i < Width; ++i) sum.at[i] += values.at[i];
    }
    store(table.row<float>(id - first_id) + run * Width, sum);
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

template <typename T, int Width>
struct Accumulate {
  Tensor sums, input;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    float* at = sums.row<float>(row) + run * Width;
    const auto values = load<Width>(input.row<T>(row) + run * Width);
    auto sum = load<Width>(at);
    for (int i = 0; i < Width; ++i) sum.at[i] += values.at[i];
    store(at, sum);
  }
};

/// Runs count through the first half of each head's rotated columns. The second half holds their partners.
template <typename T, int Width>
struct Rotate {
  Rotation rotation;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    const int half = static_cast<int>(rotation.table.columns / 2);
    const int head = static_cast<int>(run * Width) / half;
    const int within = static_cast<int>(run * Width) - head * half;
    T* values = rotation.heads.row<T>(row) + head * rotation.head_size + within;
    const float* angles = rotation.table.row<float>(*rotation.positions.row<std::int32_t>(row)) + within;
    const auto cosines = load<Width>(angles);
    const auto sines = load<Width>(angles + half);
    auto low = load<Width>(values);
    auto high = load<Width>(values + half);
    for (int i = 0; i < Width; ++i) {
      const float sine = rotation.is_back ? -sines.at[i] : sines.at[i];
      const float turned = low.at[i] * cosines.at[i] - high.at[i] * sine;
      high.at[i] = high.at[i] * cosines.at[i] + low.at[i] * sine;
      low.at[i] = turned;
    }
    store(values, low);
    store(values + half, high);
  }
};

struct Activated {
  float value, slope;
};

struct Sigmoid {
  static DPO_HOST_DEVICE Activated of(float x) {
    const float open = sigmoid(x);
    return {open, open * (1 - open)};
  }
};

struct Silu {
  static DPO_HOST_DEVICE Activated of(float x) {
    const float open = sigmoid(x);
    return {x * open, open * (1 + x * (1 - open))};
  }
};

/// The tanh form, since 1 + tanh(u) = 2 sigmoid(2 u).
struct Gelu {
  static constexpr float kGain = 1.5957691216F;  // 2 sqrt(2 / pi)
  static constexpr float kCubic = 0.044715F;
  static DPO_HOST_DEVICE Activated of(float x) {
    const float open = sigmoid(kGain * x * (1 + kCubic * x * x));
    return {x * open, open * (1 + x * kGain * (1 + 3 * kCubic * x * x) * (1 - open))};
  }
};

template <typename Activation>
struct Gated {
  template <int Width>
  static DPO_HOST_DEVICE Floats<Width> of(const Floats<Width>& gate, Floats<Width> up) {
    for (int i = 0; i < Width; ++i) up.at[i] *= Activation::of(gate.at[i]).value;
    return up;
  }
  /// Turns `gate` and `up` into their gradients.
  template <int Width>
  static DPO_HOST_DEVICE void back(Floats<Width>& gate, Floats<Width>& up, const Floats<Width>& d_product) {
    for (int i = 0; i < Width; ++i) {
      const Activated activated = Activation::of(gate.at[i]);
      gate.at[i] = d_product.at[i] * up.at[i] * activated.slope;
      up.at[i] = d_product.at[i] * activated.value;
    }
  }

  template <typename T, int Width>
  struct Forward {
    Tensor out;
    Glu glu;

    DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
      const auto gate = load<Width>(glu.gate.row<T>(row) + run * Width);
      store(out.row<T>(row) + run * Width, of(gate, load<Width>(glu.up.row<T>(row) + run * Width)));
    }
  };

  template <typename T, int Width>
  struct Backward {
    Glu glu;
    Tensor d_out, d_gate, d_up;

    DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
      auto gate = load<Width>(glu.gate.row<T>(row) + run * Width);
      auto up = load<Width>(glu.up.row<T>(row) + run * Width);
      back(gate, up, load<Width>(d_out.row<T>(row) + run * Width));
      store(d_gate.row<T>(row) + run * Width, gate);
      store(d_up.row<T>(row) + run * Width, up);
    }
  };
};

/// Calls `action` with the Gated of `activation`.
template <typename Action>
void with_gate(Gate activation, const Action& action) {
  if (activation == Gate::silu) return action(Gated<Silu>{});
  if (activation == Gate::gelu) return action(Gated<Gelu>{});
  action(Gated<Sigmoid>{});
}

template <typename T, int Width>
struct CopyHeads {
  Heads out, input;
  std::int64_t head_size;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    const int head = static_cast<int>(run * Width) / static_cast<int>(head_size);
    const std::int64_t within = run * Width - head * head_size;
    store(out.tensor.row<T>(row) + head * out.step + within,
          load<Width>(input.tensor.row<T>(row) + head * input.step + within));
  }
};

/// Which values of a row dropout keeps. One hash decides for four neighbours.
class RowMask {
 public:
  DPO_HOST_DEVICE RowMask(const Dropout& dropout, std::uint32_t key)
      : stream_(hash(dropout.seed, key)), least_(static_cast<std::uint32_t>(rintf(dropout.probability * 0x1p16F))) {}

  /// Value `i` of an aligned run that starts at column `first`. Given their sum, nvcc would hash for each value.
  [[nodiscard]] DPO_HOST_DEVICE bool keeps(std::uint32_t first, int i) const {
    return static_cast<std::uint16_t>(hash(stream_, first / 4 + i / 4) >> ((first % 4 + i % 4) * 16)) >= least_;
  }

 private:
  std::uint64_t stream_;
  std::uint32_t least_;
};

template <typename T, int Width>
struct Drop {
  Tensor out, input, addend;
  Dropout dropout;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    const RowMask mask(dropout, *dropout.row_keys.row<std::uint32_t>(row));
    const auto values = load<Width>(input.row<T>(row) + run * Width);
    auto sum = addend.data ? load<Width>(addend.row<T>(row) + run * Width) : Floats<Width>{};
    for (int i = 0; i < Width; ++i) {
      if (mask.keeps(run * Width, i)) sum.at[i] += values.at[i] * (1 / (1 - dropout.probability));
    }
    store(out.row<T>(row) + run * Width, sum);
  }
};

}  // namespace dpo::math
