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

/// A unit is one flat buffer. Ranks cut it into equal runs of bytes, wherever those fall.
struct UnitLayout {
  std::vector<StoredParameter> parameters;
  int lane = 0;  ///< its place among its layer's units. Those of one lane take turns in the same buffers
  std::int64_t bytes = 0;
  std::int64_t matrix_bytes = 0;  ///< before the first vector
  std::int64_t decaying_bytes = 0;
  std::int64_t dequantized_bytes = 0;
  std::int64_t experts_bytes = 0;  ///< that its quantized experts would take beside those
  std::int64_t alignment = 0;

  [[nodiscard]] std::int64_t shard_bytes(int ranks) const { return round_up(ceil_div(bytes, ranks), alignment); }
  [[nodiscard]] UnitTensors tensors_in(std::byte* unit, std::byte* dequantized = nullptr) const;
};

/// Trained layouts of one list agree element for element whatever their type, shards included. So one index serves
/// bf16 weights and their float32 gradients, masters and moments. A frozen layout holds its norms and the like in
/// float32.
struct ModelLayout {
  /// Linear weights get `lora_columns` spare rows and columns.
  ModelLayout(const ParameterList& list, DType dense_type, std::int64_t lora_columns = 0, bool trained = false);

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
