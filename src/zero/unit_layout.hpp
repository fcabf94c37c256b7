#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/format.hpp"
#include "src/model/parameters.hpp"

namespace dpo {

/// A piece as a run of equal records: its rows if it is dense.
struct StoredPiece {
  std::int64_t offset = 0;  ///< bytes from the unit's start
  std::int64_t records = 0;
  std::int64_t record_bytes = 0;
  std::int64_t record_values = 0;

  [[nodiscard]] std::int64_t bytes() const { return records * record_bytes; }
};

struct StoredParameter {
  Parameter parameter;
  bool is_quantized = false;  ///< in any piece
  std::vector<StoredPiece> pieces;
  Tensor matrix;                   ///< the shape that a block sees, without data
  std::int64_t matrix_offset = 0;  ///< bytes into the unit, or into the buffer that it is dequantized to

  /// Whether the matrix is put together each time that its unit is acquired. Experts are not: their block takes a few
  /// at a time, unless all weights stay dequantized.
  [[nodiscard]] bool is_dequantized() const { return is_quantized && parameter.role != Role::experts; }
};

/// Bytes [begin, end) of a unit.
struct ByteRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return std::max<std::int64_t>(0, end - begin); }
  [[nodiscard]] ByteRange within(ByteRange other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

/// What one rank keeps of a stack of experts. It starts where both an expert and a record do, so quantized parts may
/// overlap.
struct StackPart {
  ByteRange bytes;
  std::int64_t first_expert = 0, end_expert = 0;
};

struct RankShard {
  int rank = 0;
  ByteRange bytes;
};

/// A unit is one flat buffer. Ranks cut it into equal runs of bytes, wherever those fall. A stack of experts that ranks
/// share out is a unit of its own, and is first cut into parts: rank r has only part r % parts(), and treats that as
/// the whole.
struct UnitLayout {
  std::vector<StoredParameter> parameters;
  int lane = 0;  ///< its place among its layer's units. Those of one lane take turns in the same buffers
  std::int64_t bytes = 0;
  std::int64_t matrix_bytes = 0;  ///< before the first vector
  std::int64_t decaying_bytes = 0;
  std::int64_t dequantized_bytes = 0;
  std::int64_t experts_bytes = 0;  ///< that its quantized experts would take beside those
  std::int64_t alignment = 0;
  std::vector<StackPart> stack_parts;
  std::int64_t largest_part = 0;  ///< in bytes

  /// Or a slice of it. Such units come first.
  [[nodiscard]] bool is_embedding() const {
    return !parameters.empty() && parameters.front().parameter.is_input_embedding;
  }
  [[nodiscard]] int parts() const { return std::max(1, static_cast<int>(stack_parts.size())); }
  [[nodiscard]] ByteRange part_of(int rank) const {
    return stack_parts.empty() ? ByteRange{0, bytes} : stack_parts[rank % parts()].bytes;
  }
  /// `ranks` are those that have the same part.
  [[nodiscard]] std::int64_t shard_bytes(int ranks) const {
    return round_up(ceil_div(stack_parts.empty() ? bytes : largest_part, ranks), alignment);
  }
  /// What is in the `index`-th shard of that size of the rank's part. The rest of the shard is padding.
  [[nodiscard]] ByteRange shard_of(int rank, int index, std::int64_t size) const;
  /// The shards of all `ranks` of a job, in the order of their bytes.
  [[nodiscard]] std::vector<RankShard> shards(int ranks) const;
  /// `unit` is the part of `rank`.
  [[nodiscard]] UnitTensors tensors_in(std::byte* unit, std::byte* dequantized = nullptr, int rank = 0) const;
};

/// Trained layouts of one list agree element for element whatever their type, shards included. So one index serves
/// bf16 weights and their float32 gradients, masters and moments. A frozen layout holds its norms and the like in
/// float32.
struct ModelLayout {
  /// Linear weights get `lora_columns` spare rows and columns.
  ModelLayout(ParameterList list, DType dense_type, std::int64_t lora_columns = 0, bool trained = false);

  /// By lane, the largest `size(unit)`.
  template <typename Size>
  [[nodiscard]] std::vector<std::int64_t> largest_by_lane(const Size& size) const {
    std::vector<std::int64_t> largest;
    for (const UnitLayout& unit : units) {
      if (unit.lane >= std::ssize(largest)) largest.resize(unit.lane + 1);
      largest[unit.lane] = std::max<std::int64_t>(largest[unit.lane], size(unit));
    }
    return largest;
  }

  DType type;
  bool is_trained;
  std::vector<UnitLayout> units;
};

}  // namespace dpo
