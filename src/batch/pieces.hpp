#pragma once

#include <cstdint>

#include "src/model/wave.hpp"

namespace dpo {

/// How examples that fit in no chunk are cut. Each of their segments is a number of rounds, and each round has a piece
/// for every rank of a context group.
struct Cutting {
  std::int64_t piece_tokens = 1;  ///< at most
  int ranks = 1;
  int member = 0;  ///< this rank, among those

  [[nodiscard]] std::int64_t rounds_of(std::int64_t segment_rows) const;
  /// The most that a rank gets of examples that fit in `whole`.
  [[nodiscard]] Extent share_of(const Extent& whole) const;
};

/// This rank's pieces of a wave of one chunk. The tables of both are on the host; the result's are written to `host`.
Wave take_pieces(const Wave& whole, const Cutting& cutting, std::byte* host);

}  // namespace dpo
