#pragma once

// The gated delta rule as it is defined, a token at a time.

#include "kernels/math/deltanet.hpp"

// Inlining a step at each of its uses would take nvcc several times as long.
#ifdef __CUDACC__
#define DPO_OUT_OF_LINE __host__ __device__ __noinline__
#else
#define DPO_OUT_OF_LINE
#endif

namespace dpo::math {

/// A call, as its workers see it.
struct TokenLoopProblem {
  TokenLoopProblem(const DeltaNetShape& shape, const deltanet::DeltaRule::Call& call,
                   const deltanet::Workspace& workspace)
      : layout(shape),
        key_heads(static_cast<int>(shape.spec.key_heads)),
        group(static_cast<int>(shape.spec.group())),
        key_size(static_cast<int>(shape.spec.key_size)),
        value_size(static_cast<int>(shape.spec.value_size)),
        segments(call.inputs.segments.on_device.row<Segment>()),
        segment_count(static_cast<int>(call.inputs.segments.on_host.size())),
        inputs(call.inputs),
        out(call.out),
        gradients(call.gradients),
        d_g(workspace.d_g),
        scratch(workspace.rule.row<float>()) {}

  deltanet::TokenLoopLayout layout;
  int key_heads, group, key_size, value_size;
  const Segment* segments;
  int segment_count;
  DeltaRuleInputs inputs;
  Tensor out;  ///< none in a backward
  DeltaRuleGradients gradients;
  Tensor d_g;
  float* scratch;
};

/// One worker. It is a Team of threads, with first() and size() to share out a loop and meet() to wait for each other:
/// one thread on the host, and a block on a GPU. A thread owns the same columns of every state.
template <typename T, typename Team>
class TokenLoop {
 public:
  DPO_HOST_DEVICE TokenLoop(const TokenLoopProblem& problem, std::int64_t worker)
      : problem_(problem),
        worker_(worker),
        keys_(problem.key_size),
        values_(problem.value_size),
        memory_(problem.scratch + worker * problem.layout.worker_floats) {}

  /// Takes whole examples, and all the value heads of a key head, since those add up their gradients.
  DPO_HOST_DEVICE void run() {
    const std::int64_t tasks = std::int64_t{problem_.segment_count} * problem_.key_heads;
    for (std::int64_t task = worker_; task < tasks; task += problem_.layout.workers) {
      const auto first = static_cast<int>(task / problem_.key_heads);
      if (problem_.segments[first].prefix >= 0) continue;
      int end = first + 1;
      while (end < problem_.segment_count && problem_.segments[end].prefix == first) ++end;
      key_head_ = static_cast<int>(task % problem_.key_heads);
      for (head_ = key_head_ * problem_.group; head_ < (key_head_ + 1) * problem_.group; ++head_) {
        problem_.out.data != nullptr ? forward(first, end) : backward(first, end);
      }
    }
  }

 private:
  enum State : std::uint8_t { kCurrent, kAfterPrefix, kGradient, kGradientAfterPrefix, kSaved };
  enum Vector : std::uint8_t { kQ, kK, kUpdate, kOut, kDOut, kDV, kDQ, kDK, kDG };
  static_assert(kSaved == deltanet::TokenLoopLayout::kOwnStates && kDG + 1 == deltanet::TokenLoopLayout::kVectors);

  struct Token {
    float decay, beta;
    float q_scale, k_scale;  ///< what normalizes them
  };

  /// Segments [first, end) are a prefix and its completions.
  DPO_HOST_DEVICE void forward(int first, int end) {
    for (int index = first; index < end; ++index) {
      float* current = state(index == first ? kAfterPrefix : kCurrent);
      assign(current, index == first ? carry().before : state(kAfterPrefix));
      const Segment segment = problem_.segments[index];
      for (int row = segment.first_key; row < segment.first_key + segment.keys; ++row) {
        step(row, current, current);
        T* out = problem_.out.row<T>(row) + head_ * values_;
        for (int j = Team::first(); j < values_; j += Team::size()) narrow(out[j], vector(kOut)[j]);
      }
    }
    if (carry().after != nullptr) assign(carry().after, state(kAfterPrefix));
  }

  DPO_HOST_DEVICE void backward(int first, int end) {
    const Segment prefix = problem_.segments[first];
    float *after_prefix = state(kAfterPrefix), *d_after_prefix = state(kGradientAfterPrefix);
    assign(after_prefix, nullptr);
    assign(d_after_prefix, carry().d_after);
    for (int row = 0; first + 1 < end && row < prefix.keys; ++row)
      step(prefix.first_key + row, after_prefix, after_prefix);
    for (int index = first + 1; index < end; ++index) {
      float* d_state = state(kGradient);
      assign(d_state, nullptr);
      walk_back(problem_.segments[index], after_prefix, d_state);
      each_element([&](int at, int /*i*/, int /*j*/) { d_after_prefix[at] += d_state[at]; });
    }
    walk_back(prefix, carry().before, d_after_prefix);
    if (carry().d_before != nullptr) assign(carry().d_before, d_after_prefix);
  }

  [[nodiscard]] DPO_HOST_DEVICE Carry carry() const {
    return problem_.inputs.segments.carry.from(head_ * problem_.layout.state_floats);
  }

  /// Turns `d_state` from the gradient of the segment's last state into that of `start`.
  DPO_HOST_DEVICE void walk_back(const Segment& segment, const float* start, float* d_state) {
    const auto span = static_cast<int>(problem_.layout.span);
    const int last_span = (segment.keys - 1) / span;
    const auto before_span = [&](int index) { return state(kSaved + index); };
    const auto after_token = [&](int index) { return state(kSaved + span + index); };
    assign(before_span(0), start);
    for (int position = 0; position < last_span * span; ++position) {
      float* next = before_span(position / span + 1);
      step(segment.first_key + position, position % span == 0 ? before_span(position / span) : next, next);
    }
    for (int index = last_span; index >= 0; --index) {
      const int first_row = segment.first_key + index * span;
      const int count = index == last_span ? segment.keys - index * span : span;
      const auto before_token = [&](int token) { return token == 0 ? before_span(index) : after_token(token - 1); };
      for (int token = 0; token + 1 < count; ++token) step(first_row + token, before_token(token), after_token(token));
      for (int token = count - 1; token >= 0; --token) step_back(first_row + token, before_token(token), d_state);
    }
  }

  /// Leaves the normalized q and k, the update and the output in their vectors. `after` may be `before`.
  DPO_OUT_OF_LINE Token step(int row, const float* before, float* after) {
    const DeltaRuleInputs& in = problem_.inputs;
    const T *raw_q = in.q.row<T>(row) + key_head_ * keys_, *raw_k = in.k.row<T>(row) + key_head_ * keys_;
    const T* v = in.v.row<T>(row) + head_ * values_;
    const float g =
        log_decay(widen(in.a.row<T>(row)[head_]), in.a_log.row<float>()[head_], in.dt_bias.row<float>()[head_]);
    const Token token{expf(g), 1 / (1 + expf(-widen(in.b.row<T>(row)[head_]))),
                      inverse_norm(raw_q) / sqrtf(static_cast<float>(keys_)), inverse_norm(raw_k)};
    float *q = vector(kQ), *k = vector(kK), *update = vector(kUpdate), *out = vector(kOut);
    Team::meet();
    for (int i = Team::first(); i < keys_; i += Team::size()) {
      q[i] = widen(raw_q[i]) * token.q_scale;
      k[i] = widen(raw_k[i]) * token.k_scale;
    }
    for (int j = Team::first(); j < values_; j += Team::size()) update[j] = out[j] = 0;
    Team::meet();
    each_element([&](int at, int i, int j) { update[j] += before[at] * k[i]; });
    for (int j = Team::first(); j < values_; j += Team::size()) {
      update[j] = token.beta * (widen(v[j]) - token.decay * update[j]);
    }
    each_element([&](int at, int i, int j) { after[at] = token.decay * before[at] + k[i] * update[j]; });
    each_element([&](int at, int i, int j) { out[j] += after[at] * q[i]; });
    return token;
  }

  DPO_OUT_OF_LINE void step_back(int row, const float* before, float* d_state) {
    const DeltaRuleGradients& to = problem_.gradients;
    float* after = state(kCurrent);
    const Token token = step(row, before, after);
    const float *q = vector(kQ), *k = vector(kK), *update = vector(kUpdate);
    float *d_out = vector(kDOut), *d_update = vector(kOut), *d_v = vector(kDV);
    for (int j = Team::first(); j < values_; j += Team::size()) {
      d_out[j] = widen(to.d_out.row<T>(row)[head_ * values_ + j]);
      d_update[j] = 0;
    }
    each_element([&](int at, int i, int j) { d_state[at] += q[i] * d_out[j]; });
    each_element([&](int at, int i, int j) { d_update[j] += d_state[at] * k[i]; });
    for (int j = Team::first(); j < values_; j += Team::size()) {
      d_v[j] = token.beta * d_update[j];
      narrow(to.d_v.row<T>(row)[head_ * values_ + j], d_v[j]);
    }
    Team::meet();  // these sums run along the rows
    for (int i = Team::first(); i < keys_; i += Team::size()) {
      float d_q = 0, d_k = 0, d_g = 0;
      for (int j = 0, at = i * values_; j < values_; ++j, ++at) {
        const float decayed = token.decay * before[at], d_decayed = d_state[at] - k[i] * d_v[j];
        d_q += after[at] * d_out[j];
        d_k += d_state[at] * update[j] - decayed * d_v[j];
        d_g += d_decayed * decayed;
        d_state[at] = token.decay * d_decayed;
      }
      vector(kDQ)[i] = d_q;
      vector(kDK)[i] = d_k;
      vector(kDG)[i] = d_g;
    }
    Team::meet();
    through_norm(to.d_q, row, q, vector(kDQ), token.q_scale, static_cast<float>(keys_));
    through_norm(to.d_k, row, k, vector(kDK), token.k_scale, 1);
    if (Team::first() != 0) return;
    float d_g = 0;
    for (int i = 0; i < keys_; ++i) d_g += vector(kDG)[i];
    problem_.d_g.row<float>(row)[head_] = d_g;
    narrow(to.d_b.row<T>(row)[head_], (1 - token.beta) * dot(d_update, update, values_));
  }

  /// `unit` is the raw vector times `scale`, and has the squared length 1 / `shrink`.
  DPO_HOST_DEVICE void through_norm(const Tensor& d_raw, int row, const float* unit, const float* d_unit, float scale,
                                    float shrink) const {
    const float along = shrink * dot(unit, d_unit, keys_);
    T* sums = d_raw.row<T>(row) + key_head_ * keys_;
    for (int i = Team::first(); i < keys_; i += Team::size()) {
      narrow(sums[i], (head_ % problem_.group == 0 ? 0 : widen(sums[i])) + scale * (d_unit[i] - along * unit[i]));
    }
  }

  [[nodiscard]] DPO_HOST_DEVICE float inverse_norm(const T* raw) const {
    return 1 / sqrtf(dot(raw, raw, keys_) + kL2NormEpsilon);
  }
  template <typename Value>
  static DPO_HOST_DEVICE float dot(const Value* left, const Value* right, int count) {
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += widen(left[i]) * widen(right[i]);
    return sum;
  }

  /// Calls action(place, row, column) for this thread's elements of a state.
  template <typename Action>
  DPO_HOST_DEVICE void each_element(const Action& action) const {
    for (int i = 0; i < keys_; ++i) {
      for (int j = Team::first(); j < values_; j += Team::size()) action(i * values_ + j, i, j);
    }
  }
  /// No state is one of zeros.
  DPO_HOST_DEVICE void assign(float* to, const float* from) const {
    each_element([&](int at, int /*i*/, int /*j*/) { to[at] = from != nullptr ? from[at] : 0; });
  }

  [[nodiscard]] DPO_HOST_DEVICE float* vector(Vector which) const {
    return memory_ + which * problem_.layout.vector_floats;
  }
  [[nodiscard]] DPO_HOST_DEVICE float* state(int index) const {
    return memory_ + deltanet::TokenLoopLayout::kVectors * problem_.layout.vector_floats +
           index * problem_.layout.state_floats;
  }

  const TokenLoopProblem& problem_;
  std::int64_t worker_;
  int keys_, values_;
  float* memory_;
  int key_head_ = 0, head_ = 0;
};

}  // namespace dpo::math
