#pragma once

// Gated DeltaNet going on from kept states, a token at a time. Each formula is called with a segment and a run of
// columns, which no other run depends on.

#include "kernels/math/deltanet.hpp"

#ifdef __CUDA_ARCH__
#define DPO_UNROLLED _Pragma("unroll")
#else
#define DPO_UNROLLED
#endif

namespace dpo::math {

/// The prefixes go first and the completions after them, since one may start from a prefix of the same call.
struct AdvanceTurn {
  const Segment* segments;
  KeptStates kept;
  bool of_completions;

  [[nodiscard]] DPO_HOST_DEVICE bool takes(const Segment& segment) const {
    return segment.queries > 0 && (segment.prefix >= 0) == of_completions;
  }
  /// Null for one of zeros.
  [[nodiscard]] DPO_HOST_DEVICE const float* before(std::int64_t index) const {
    const std::int32_t slot = kept.slots.row<std::int32_t>(index)[0];
    return slot < 0 ? nullptr : kept.states.row<float>(slot);
  }
  [[nodiscard]] DPO_HOST_DEVICE float* after(std::int64_t index) const {
    return kept.states.row<float>(kept.slots.row<std::int32_t>(index)[1]);
  }
};

/// A state starts with the last inputs: [kTaps - 1, channels].
template <typename T>
struct AdvanceConvolution {
  using Walk = ConvolutionWalk<T>;

  AdvanceTurn turn;
  Walk walk;
  Tensor out;

  DPO_HOST_DEVICE void operator()(std::int64_t index, std::int64_t run) const {
    const Segment segment = turn.segments[index];
    if (!turn.takes(segment)) return;
    const std::int64_t column = run * Walk::kWidth;
    const float* before = turn.before(index);
    const auto weights = walk.weights(run);
    typename Walk::Window window{};
    for (int tap = 1; before != nullptr && tap < Walk::kTaps; ++tap)
      window.at[tap] = load<Walk::kWidth>(before + (tap - 1) * out.columns + column);
    for (int row = segment.first_query; row < segment.first_query + segment.queries; ++row) {
      window.push(load<Walk::kWidth>(walk.input.template row<T>(row) + column));
      typename Walk::Values result;
      for (int i = 0; i < Walk::kWidth; ++i) result.at[i] = silu(window.dot(weights, i));
      store(out.row<T>(row) + column, result);
    }
    for (int tap = 1; tap < Walk::kTaps; ++tap)
      store(turn.after(index) + (tap - 1) * out.columns + column, window.at[tap]);
  }
};

/// The heads' states follow those inputs: [key_size, value_heads x value_size]. A call has `Width` of their columns. If
/// `KeySize` is known, and not 0, it holds them from a segment's first token to its last: on a GPU, in registers.
template <typename T, int Width, int KeySize>
struct AdvanceRule {
  static constexpr int kRun = 8;  // of q and k, loaded at once
  using Values = Floats<Width>;

  AdvanceTurn turn;
  DeltaRuleInputs in;
  Tensor out;
  DeltaNetSpec spec;

  [[nodiscard]] DPO_HOST_DEVICE int key_size() const { return KeySize > 0 ? KeySize : static_cast<int>(spec.key_size); }

  DPO_HOST_DEVICE void operator()(std::int64_t index, std::int64_t run) const {
    const Segment segment = turn.segments[index];
    if (!turn.takes(segment)) return;
    const int column = static_cast<int>(run) * Width, stride = static_cast<int>(out.columns);
    const float* before = turn.before(index);
    float* after = turn.after(index) + spec.last_inputs() + column;
    Values held[KeySize > 0 ? KeySize : 1];
    const auto state = [&](int i) -> Values& {
      return KeySize > 0 ? held[i] : *reinterpret_cast<Values*>(after + i * stride);
    };
    DPO_UNROLLED
    for (int i = 0; i < key_size(); ++i)
      state(i) = before != nullptr ? load<Width>(before + spec.last_inputs() + column + i * stride) : Values{};
    for (int row = segment.first_query; row < segment.first_query + segment.queries; ++row) step(row, column, state);
    DPO_UNROLLED
    for (int i = 0; i < KeySize; ++i) store(after + i * stride, held[i]);
  }

  template <typename State>
  DPO_HOST_DEVICE void step(int row, int column, const State& state) const {
    const int head = column / static_cast<int>(spec.value_size);
    const int first_key = head / static_cast<int>(spec.group()) * key_size();
    const T *q = in.q.row<T>(row) + first_key, *k = in.k.row<T>(row) + first_key;
    const Values v = load<Width>(in.v.row<T>(row) + column);
    const float beta = 1 / (1 + expf(-widen(in.b.row<T>(row)[head])));
    const float decay =
        expf(log_decay(widen(in.a.row<T>(row)[head]), in.a_log.row<float>()[head], in.dt_bias.row<float>()[head]));
    float q_squares = 0, k_squares = 0, q_by_k = 0;
    Values update{}, result{};
    DPO_UNROLLED
    for (int first = 0; first < key_size(); first += kRun) {
      const auto keys = load<kRun>(k + first), queries = load<kRun>(q + first);
      for (int i = 0; i < kRun; ++i) {
        q_squares += queries.at[i] * queries.at[i];
        k_squares += keys.at[i] * keys.at[i];
        q_by_k += queries.at[i] * keys.at[i];
        for (int j = 0; j < Width; ++j) {
          update.at[j] += state(first + i).at[j] * keys.at[i];
          result.at[j] += state(first + i).at[j] * queries.at[i];
        }
      }
    }
    const float q_scale = 1 / sqrtf((q_squares + kL2NormEpsilon) * static_cast<float>(key_size()));
    const float k_scale = 1 / sqrtf(k_squares + kL2NormEpsilon);
    for (int j = 0; j < Width; ++j) {
      update.at[j] = k_scale * beta * (v.at[j] - decay * k_scale * update.at[j]);
      result.at[j] = q_scale * (decay * result.at[j] + q_by_k * update.at[j]);
    }
    // Before the state's update, so that a compiler loads k again rather than hold it beside the state.
    store(out.row<T>(row) + column, result);
    DPO_UNROLLED
    for (int first = 0; first < key_size(); first += kRun) {
      const auto keys = load<kRun>(k + first);
      for (int i = 0; i < kRun; ++i) {
        Values& own = state(first + i);
        for (int j = 0; j < Width; ++j) own.at[j] = decay * own.at[j] + keys.at[i] * update.at[j];
      }
    }
  }
};

}  // namespace dpo::math
