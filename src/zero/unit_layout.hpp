#pragma once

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
  Format format = Format::dense;
  std::vector<StoredPiece> pieces;
  Tensor matrix;                   ///< the shape that the decoder sees, without data
  std::int64_t matrix_offset = 0;  ///< bytes into the unit if it is dense, else into the buffer that it expands to
};

/// A unit is one flat buffer. Ranks cut it into equal runs of bytes, wherever those fall.
struct UnitLayout {
  std::vector<StoredParameter> parameters;
  std::int64_t bytes = 0;
  std::int64_t decaying_bytes = 0;  ///< before the first vector
  std::int64_t expanded_bytes = 0;
  std::int64_t alignment = 0;

  [[nodiscard]] std::int64_t shard_bytes(int ranks) const { return round_up(ceil_div(bytes, ranks), alignment); }
  [[nodiscard]] UnitTensors tensors_in(std::byte* unit, std::byte* expanded = nullptr) const;
};

/// Trained layouts of one list agree element for element whatever their type, shards included. So one index serves
/// bf16 weights and their float32 gradients, masters and moments. A frozen layout holds its norms in float32.
struct ModelLayout {
  /// `format` and `margin` apply to the layers' linear weights.
  ModelLayout(const ParameterList& list, DType dense_type, Format format = Format::dense, std::int64_t margin = 0,
              bool trained = false);

  DType type;
  bool is_trained;
  std::vector<UnitLayout> units;
};

}  // namespace dpo
