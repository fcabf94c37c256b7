#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/attention.hpp"

namespace dpo::cuda {

/// A tensor of heads. A run is 8 values, which is what a lane loads at once in bf16.
struct Heads : Tensor {
  Heads(const Tensor& tensor, std::int64_t head_size)
      : Tensor(tensor), size(static_cast<int>(head_size)), runs(size / 8), row_runs(static_cast<int>(stride / 8)) {}

  int size, runs, row_runs;
};

/// A call as its kernels see it.
struct Problem {
  static constexpr int kEndless = 1 << 30;

  Problem(const AttentionSpec& spec, const AttentionCall& call, const AttentionGradients& gradients, float* scratch)
      : heads(static_cast<int>(spec.heads)),
        kv_heads(static_cast<int>(spec.kv_heads)),
        group(heads / kv_heads),
        window(spec.window > 0 && spec.window < kEndless ? static_cast<int>(spec.window) : kEndless),
        group_window(static_cast<int>(std::min<std::int64_t>(std::int64_t{window} * group, kEndless))),
        inverse_group(static_cast<unsigned>(ceil_div(std::int64_t{1} << 31, group))),
        scale(spec.scale),
        softcap(spec.softcap),
        scale_in_cap(softcap > 0 ? scale / softcap : 0),
        segments(call.device_segments.row<Segment>()),
        segment_count(static_cast<int>(call.segments.size())),
        q(call.q, spec.key_size),
        k(call.k, spec.key_size),
        v(call.v, spec.value_size),
        out(call.out, spec.value_size),
        d_q(gradients.d_q, spec.key_size),
        d_k(gradients.d_k, spec.key_size),
        d_v(gradients.d_v, spec.value_size),
        d_out(gradients.d_out, spec.value_size),
        lse(call.lse),
        sinks(spec.has_sinks ? call.sinks.row<float>() : nullptr),
        d_sinks(gradients.d_sinks.row<float>()),
        deltas(scratch) {}

  /// index / group, while index x group < 2^31.
  __device__ int over_group(int index) const { return __umulhi(2 * index, inverse_group); }
  /// Whether the queries of segment `reader`, which is `owner` or after it, see the keys of segment `owner`.
  DPO_HOST_DEVICE bool reads(int reader, int owner) const {
    return reader == owner || (reader < segment_count && segments[reader].prefix == owner);
  }
  /// The position of the reader's first query, counted from the owner's first key.
  DPO_HOST_DEVICE int first_position(int reader, int owner) const {
    return (reader == owner ? 0 : segments[owner].keys) + segments[reader].keys - segments[reader].queries;
  }
  DPO_HOST_DEVICE bool is_left_out(const Segment& segment) const { return segment.keys > most_keys; }

  int heads, kv_heads, group, window;
  int group_window;  ///< window x group
  unsigned inverse_group;
  int most_keys = kEndless;
  bool decodes = false;  ///< segments with one query are left to decode()
  float scale, softcap, scale_in_cap;
  const Segment* segments;
  int segment_count;
  Heads q, k, v, out, d_q, d_k, d_v, d_out;
  Tensor lse;
  const float* sinks;
  float* d_sinks;
  float* deltas;  ///< [rows, heads]: out . d_out, from the queries' backward for the keys'
};

/// Adds to d_sinks, if there is one, once the deltas are known.
void add_sink_gradients(const Problem& problem, cudaStream_t stream);

}  // namespace dpo::cuda
