#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "tests/kernels/workbench.hpp"

namespace dpo::test {

struct ExampleLengths {
  std::int32_t prefix = 0;
  std::vector<std::int32_t> completions;
};

/// Which positions have queries. In sampling, each completion's last does, and the first example's prefix is entering.
enum class Queries : std::uint8_t { all, of_completions, last_three, last_half, as_in_sampling };

/// Lays examples out as a chunk does: all completions, then all prefixes. `gap` rows follow each of those parts.
inline std::vector<Segment> lay_out(const std::vector<ExampleLengths>& examples, Queries queries, std::int32_t gap) {
  std::int32_t next_completion = 0, next_prefix = gap;
  for (const ExampleLengths& example : examples) {
    for (const std::int32_t length : example.completions) next_prefix += length;
  }
  std::vector<Segment> segments;
  for (const ExampleLengths& example : examples) {
    const auto prefix = static_cast<std::int32_t>(example.prefix > 0 ? std::ssize(segments) : -1);
    if (example.prefix > 0) {
      const bool has_queries = queries == Queries::all || (queries == Queries::as_in_sampling && segments.empty());
      segments.push_back({next_prefix, has_queries ? example.prefix : 0, next_prefix, example.prefix, -1});
      next_prefix += example.prefix;
    }
    std::int32_t next_query = next_completion;
    for (const std::int32_t length : example.completions) {
      const std::int32_t count = queries == Queries::as_in_sampling ? 1
                                 : queries == Queries::last_three   ? std::min(length, 3)
                                 : queries == Queries::last_half    ? (length + 1) / 2
                                                                    : length;
      segments.push_back({next_query, count, next_completion, length, prefix});
      next_query += count;
      next_completion += length;
    }
  }
  return segments;
}

/// An Attention and random tensors for it, with q, k and v in one buffer that has spare columns, as in a model.
struct AttentionProblem {
  static constexpr std::int32_t kGap = 5, kSpareColumns = 64;

  /// Of `sized`, the spec, kernel, capability and threads are read.
  AttentionProblem(Workbench& bench, const AttentionShape& sized, const std::vector<ExampleLengths>& examples,
                   Queries queries = Queries::all)
      : shape(sized), segments(lay_out(examples, queries, kGap)) {
    for (const Segment& segment : segments) {
      const std::int64_t before = segment.prefix < 0 ? 0 : segments[segment.prefix].keys;
      shape.longest = std::max(shape.longest, before + segment.keys);
      shape.rows = std::max<std::int64_t>(shape.rows, segment.first_key + segment.keys + kGap);
    }
    shape.type = bench.type;
    shape.segments = std::ssize(segments);
    shape.decodes = queries == Queries::as_in_sampling;
    shape.has_backward = !shape.decodes;
    const AttentionSpec& spec = shape.spec;
    const std::int64_t q_columns = spec.heads * spec.key_size, k_columns = spec.kv_heads * spec.key_size;
    const std::int64_t v_columns = spec.kv_heads * spec.value_size;
    const auto cut = [&](const Tensor& whole, Tensor& q, Tensor& k, Tensor& v) {
      q = whole.column_range(0, q_columns);
      k = whole.column_range(q_columns, k_columns);
      v = whole.column_range(q_columns + k_columns, v_columns);
    };
    qkv = bench.values(shape.rows, q_columns + k_columns + v_columns, kSpareColumns);
    d_qkv = bench.values(shape.rows, qkv.columns, kSpareColumns);
    cut(qkv, call.q, call.k, call.v);
    cut(d_qkv, gradients.d_q, gradients.d_k, gradients.d_v);
    call.segments = segments;
    call.device_segments = bench.upload(DType::int32, segments, kSegmentColumns);
    call.out = bench.values(shape.rows, spec.heads * spec.value_size, kSpareColumns);
    call.lse = bench.random(DType::float32, shape.rows, spec.heads);
    gradients.d_out = bench.values(shape.rows, call.out.columns, kSpareColumns);
    if (spec.has_sinks) {
      call.sinks = bench.random(DType::float32, spec.heads, 1, 0, 3);
      gradients.d_sinks = bench.random(DType::float32, spec.heads);
    }
    workspace = bench.zeros(DType::uint8, attention_bytes(shape));
    attention = bench.on.make_attention(shape, workspace);
  }

  AttentionShape shape;
  std::vector<Segment> segments;
  Tensor qkv, d_qkv, workspace;
  AttentionCall call;
  AttentionGradients gradients;
  std::unique_ptr<Attention> attention;
};

}  // namespace dpo::test
