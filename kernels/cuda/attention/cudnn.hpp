// What cuDNN's attention can do and needs, without a GPU.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "kernels/cuda/attention/builtin.hpp"

namespace dpo::cuda {

/// Why cuDNN's support check refuses `shape` on such a card, or nothing. Windows, caps and sinks are not looked at.
/// `card` describes it as cuDNN serializes a device; if it is empty, the capability does.
std::string cudnn_refusal(const AttentionShape& shape, const std::string& card = {});

/// What cuDNN 9.19 answers. It stands in for the check in plans made without a driver, which the check needs.
inline std::string expected_cudnn_refusal(const AttentionShape& shape) {
  const AttentionSpec& spec = shape.spec;
  const int generation = shape.capability / 10;
  if (!shape.has_backward || generation == 9) return {};
  if (generation == 12) return "its backward cannot read q, k and v from one buffer";
  if (generation == 10 && spec.key_size == 192 && spec.value_size == 128) return {};
  return std::max(spec.key_size, spec.value_size) <= 128 ? "" : "its backward takes heads of up to 128 values";
}

/// cuDNN takes one run of keys for a run of queries, so their attention is several problems, merged by their lse.
enum class Part : std::uint8_t {
  causal,   ///< queries on the keys of the same positions
  unmasked  ///< on earlier keys: their segment's, or its prefix's
};

/// A call of cuDNN has a slot for each problem. Used or not, a slot costs memory and time for the longest there can be,
/// so problems of more than kMostKeys are cut.
struct CudnnSizes {
  static constexpr std::int64_t kMostSlots = 32, kPaddedKeys = 8192, kMostKeys = 16384, kMostUnmaskedQueries = 8192;
  static constexpr std::int64_t kMostScoreBytes = std::int64_t{4} << 30;

  explicit CudnnSizes(const AttentionShape& given)
      : shape(given),
        keys(round_up(std::clamp<std::int64_t>(shape.longest, 1, kMostKeys), 128)),
        unmasked_queries(std::min(keys, kMostUnmaskedQueries)),
        slots(std::clamp<std::int64_t>(std::min(kPaddedKeys / keys, shape.segments), 1, kMostSlots)) {
    // Only Hopper has a reproducible backward for packed sequences, and it keeps the gradient of every score.
    const std::int64_t affordable = kMostScoreBytes / (score_bytes(Part::causal) / slots);
    is_reproducible = shape.capability / 10 == 9 && affordable > 0;
    if (is_reproducible) slots = std::min(slots, affordable);
  }

  /// Of a slot.
  [[nodiscard]] std::int64_t queries(Part part) const { return part == Part::causal ? keys : unmasked_queries; }
  [[nodiscard]] std::int64_t score_bytes(Part part) const {
    return slots * shape.spec.heads * queries(part) * keys * 2;
  }
  [[nodiscard]] std::int64_t lse_bytes(Part part) const { return slots * shape.spec.heads * queries(part) * 4; }

  /// For the unmasked part's out; or for the gradients that are there before that part overwrites them.
  [[nodiscard]] std::int64_t held_bytes() const {
    const AttentionSpec& spec = shape.spec;
    const std::int64_t of_queries = queries(Part::unmasked) * spec.heads * std::max(spec.key_size, spec.value_size);
    const std::int64_t of_keys = shape.has_backward ? keys * spec.kv_heads * (spec.key_size + spec.value_size) : 0;
    return slots * (of_queries + of_keys) * 2;
  }

  /// What cuDNN's engine may take: d_k and d_v for each query head, and on Ampere as much again. The support check
  /// refuses an engine that wants more.
  [[nodiscard]] std::int64_t engine_bytes(Part part) const {
    constexpr std::int64_t kSmallThings = std::int64_t{4} << 20;
    if (!shape.has_backward) return kSmallThings;
    const AttentionSpec& spec = shape.spec;
    const std::int64_t gradients = slots * keys * spec.heads * (spec.key_size + spec.value_size) * 2;
    return kSmallThings + (shape.capability < 90 ? 2 : 1) * gradients + (is_reproducible ? score_bytes(part) : 0);
  }
  /// With what cuDNN's frontend adds: the deltas, and d_q in float32 where atomics sum it.
  [[nodiscard]] std::int64_t graph_bytes(Part part) const {
    const std::int64_t floats = !shape.has_backward ? 0 : 1 + (is_reproducible ? 0 : shape.spec.key_size);
    return engine_bytes(part) + floats * lse_bytes(part);
  }

  static constexpr std::int64_t kTableBytes = 4096;

  /// The builtin's workspace, the table of slots, the padded lse, what is held, and cuDNN's workspace.
  [[nodiscard]] std::int64_t bytes() const {
    return builtin_bytes(shape) + kTableBytes + lse_bytes(Part::causal) +
           std::max(graph_bytes(Part::causal), held_bytes() + graph_bytes(Part::unmasked));
  }

  AttentionShape shape;
  std::int64_t keys, unmasked_queries, slots;
  bool is_reproducible = false;
};

}  // namespace dpo::cuda
