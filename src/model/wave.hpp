#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/tensor.hpp"

namespace dpo {

/// How much of each kind of row some pairs take.
struct Extent {
  std::int64_t tokens = 0;          ///< a shared prefix once
  std::int64_t attention_rows = 0;  ///< a shared prefix twice
  std::int64_t scored = 0;
  std::int64_t pairs = 0;

  Extent operator+(const Extent& other) const {
    return {tokens + other.tokens, attention_rows + other.attention_rows, scored + other.scored, pairs + other.pairs};
  }
  Extent operator*(std::int64_t times) const {
    return {tokens * times, attention_rows * times, scored * times, pairs * times};
  }
  [[nodiscard]] Extent at_least(const Extent& other) const {
    return {std::max(tokens, other.tokens), std::max(attention_rows, other.attention_rows),
            std::max(scored, other.scored), std::max(pairs, other.pairs)};
  }
  [[nodiscard]] bool fits(const Extent& limit) const { return limit.at_least(*this) == limit; }
  bool operator==(const Extent&) const = default;
};

/// A run of a pair's tokens in its chunk.
struct PairRows {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t length = 0;  ///< of its longer sequence, with the last token, which is no input
};

/// Whole pairs that go through a layer together. Only attention relates tokens, and it has rows of its own, so the
/// tokens that may predict a scored one come first, and the rest of all prefixes after them.
struct Chunk {
  Extent start;  ///< in the wave
  Extent size;
  std::int64_t predicting = 0;  ///< tokens
  Tensor sequence_starts;       ///< int32 [sequences + 1], attention rows of the chunk
  std::vector<PairRows> pairs;

  [[nodiscard]] Tensor tokens_of(const Tensor& tensor) const { return tensor.row_range(start.tokens, size.tokens); }
  [[nodiscard]] Tensor attention_rows_of(const Tensor& tensor) const {
    return tensor.row_range(start.attention_rows, size.attention_rows);
  }
};

/// The int32 tables that describe packed pairs. -1 is no row.
struct WaveTables {
  Tensor ids;              ///< [tokens]
  Tensor rows_by_id;       ///< [tokens]
  Tensor positions;        ///< [tokens]
  Tensor dropout_keys;     ///< [tokens], the same in any layout
  Tensor copies;           ///< [tokens, 2]: its attention rows, in its chunk
  Tensor uses;             ///< [tokens, 2]: the scored rows that it predicts
  Tensor owners;           ///< [attention rows]: the token of its chunk that takes this row's result
  Tensor predictors;       ///< [scored]: the token before
  Tensor targets;          ///< [scored]: the id that is scored
  Tensor sequence_starts;  ///< every chunk's
  Tensor pairs;            ///< bytes [pairs, sizeof(PairState)]
  std::int64_t bytes = 0;

  /// Lays the tables end to end from `block`, so that one copy moves them all.
  static WaveTables in(std::byte* block, const Extent& size);
};

/// Pairs for which each unit of weights is fetched once. It may be empty.
struct Wave {
  Extent size;
  std::vector<Chunk> chunks;
  WaveTables tables;
  bool starts_step = false;  ///< no gradient of its step has been summed yet
};

}  // namespace dpo
