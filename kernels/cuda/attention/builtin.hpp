#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/attention.hpp"

namespace dpo::cuda {

/// A block's work: some rows of a segment, for each key head.
struct Tile {
  std::int32_t index;      ///< of the segment
  std::int32_t first_row;  ///< among its keys, or among its queries x the heads of a group
  Segment segment;
  Segment prefix;  ///< without keys, if there is none or they are left to cuDNN
};

constexpr std::int64_t kFewestTileRows = 32;

/// Decoding cuts its work into about so many blocks, if it has fewer. Each has so many rows of queries.
constexpr int kDecodeBlocks = 1024, kDecodeRows = 16;

/// For each row of each block that has only some of its keys: the sums, their scale and the weights' total.
constexpr std::int64_t decode_bytes(const AttentionShape& shape) {
  return shape.decodes ? (shape.spec.value_size + 2) * 2 * kDecodeBlocks * kDecodeRows * size_of(DType::float32) : 0;
}

/// The workspace has float32 [rows, heads], and then the tiles or decoding's partial results.
constexpr std::int64_t deltas_bytes(const AttentionShape& shape) {
  return round_up(shape.rows * shape.spec.heads * size_of(DType::float32), 256);
}

constexpr std::int64_t builtin_bytes(const AttentionShape& shape) {
  // A piece's keys may be more than its rows.
  const std::int64_t rows = std::max(shape.rows * (shape.spec.heads / shape.spec.kv_heads), shape.longest);
  const std::int64_t tiles = rows / kFewestTileRows + shape.segments;
  return deltas_bytes(shape) + round_up(std::max(tiles * std::int64_t{sizeof(Tile)}, decode_bytes(shape)), 256);
}

}  // namespace dpo::cuda
