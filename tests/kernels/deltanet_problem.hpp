#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <vector>

#include "tests/kernels/workbench.hpp"

namespace dpo::test {

/// Each example is a prefix's length and then its completions'. The prefixes' rows come first, and `gap` rows that
/// belong to nothing follow each segment.
inline std::vector<Segment> pack_examples(const std::vector<std::vector<int>>& examples, int gap = 0) {
  std::vector<Segment> segments;
  for (const std::vector<int>& lengths : examples) {
    const auto prefix = static_cast<int>(segments.size());
    for (std::size_t i = 0; i < lengths.size(); ++i) segments.push_back({0, 0, 0, lengths[i], i == 0 ? -1 : prefix});
  }
  int row = 0;
  for (const bool is_prefix : {true, false}) {
    for (Segment& segment : segments) {
      if ((segment.prefix < 0) != is_prefix) continue;
      segment.first_key = row;
      row += segment.keys + gap;
    }
  }
  return segments;
}

/// Random tensors for all of DeltaNet's operations, strided and fused as a model's are.
struct DeltaNetProblem {
  DeltaNetProblem(Workbench& on, const DeltaNetSpec& of, std::vector<Segment> table, bool is_gpu, int threads = 2)
      : bench(on), spec(of), segments(std::move(table)) {
    for (const Segment& segment : segments) rows = std::max<std::int64_t>(rows, segment.first_key + segment.keys);
    on_device = bench.upload(DType::int32, segments, kSegmentColumns);
    const DeltaNetShape shape{spec, bench.type, rows, std::ssize(segments), true, is_gpu, threads};
    // NaNs, so that nothing can count on what the workspace held.
    net = bench.on.make_deltanet(shape,
                                 bench.upload(DType::uint8, std::vector<std::uint8_t>(deltanet_bytes(shape), 0xFF)));

    const std::int64_t heads = spec.value_heads, values = heads * spec.value_size;
    for (Tensor* wide : {&qkv, &d_qkv, &convolved, &d_convolved})
      *wide = bench.values(rows, spec.channels(), wide == &qkv ? 8 : 16);
    for (Tensor* narrow : {&out, &d_out}) *narrow = bench.values(rows, values, narrow == &out ? 8 : 24);
    for (Tensor* gates : {&ab, &d_ab}) *gates = bench.random(bench.type, rows, 2 * heads, gates == &ab ? 1 : 3, 2);
    for (Tensor* taps : {&weight, &d_weight})
      *taps = bench.random(DType::float32, spec.channels(), spec.convolution_width, 0, 0.5F);
    for (Tensor* vector : {&dt_bias, &d_dt_bias, &d_a_log}) *vector = bench.random(DType::float32, heads);
    // From a head that remembers several chunks to one that forgets within a few tokens.
    std::vector<float> rates(heads);
    for (int head = 0; head < heads; ++head)
      rates[head] = -6 + 7.0F * static_cast<float>(head) / static_cast<float>(heads);
    a_log = bench.upload(DType::float32, rates);
  }

  [[nodiscard]] Convolution convolution() const { return {{segments, on_device, carry}, qkv, weight}; }
  [[nodiscard]] DeltaRuleInputs rule(const Tensor& from) const {
    return {{segments, on_device, carry.from(spec.last_inputs())},
            q_of(from),
            k_of(from),
            v_of(from),
            a_of(ab),
            b_of(ab),
            a_log,
            dt_bias};
  }
  [[nodiscard]] DeltaRuleGradients gradients(const Tensor& to) const {
    return {d_out, q_of(to), k_of(to), v_of(to), a_of(d_ab), b_of(d_ab), d_a_log, d_dt_bias};
  }

  [[nodiscard]] Tensor q_of(const Tensor& all) const { return all.column_range(0, keys()); }
  [[nodiscard]] Tensor k_of(const Tensor& all) const { return all.column_range(keys(), keys()); }
  [[nodiscard]] Tensor v_of(const Tensor& all) const { return all.column_range(2 * keys(), out.columns); }
  [[nodiscard]] Tensor a_of(const Tensor& both) const { return both.column_range(0, spec.value_heads); }
  [[nodiscard]] Tensor b_of(const Tensor& both) const { return both.column_range(spec.value_heads, spec.value_heads); }
  [[nodiscard]] std::int64_t keys() const { return spec.key_heads * spec.key_size; }

  Workbench& bench;
  DeltaNetSpec spec;
  std::vector<Segment> segments;
  std::int64_t rows = 0;
  Tensor on_device;
  Carry carry;
  std::unique_ptr<DeltaNet> net;
  Tensor qkv, d_qkv, convolved, d_convolved, ab, d_ab, out, d_out;
  Tensor weight, d_weight, a_log, d_a_log, dt_bias, d_dt_bias;
};

}  // namespace dpo::test
