#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/attention.hpp"
#include "kernels/sampling.hpp"

namespace dpo {

/// How much of each kind of row some examples take.
struct Extent {
  std::int64_t tokens = 0;  ///< a shared prefix once
  std::int64_t scored = 0;
  std::int64_t examples = 0;
  std::int64_t completions = 0;
  std::int64_t pieces = 0;

  Extent operator+(const Extent& other) const {
    return {tokens + other.tokens, scored + other.scored, examples + other.examples, completions + other.completions,
            pieces + other.pieces};
  }
  Extent operator*(std::int64_t times) const {
    return {tokens * times, scored * times, examples * times, completions * times, pieces * times};
  }
  [[nodiscard]] Extent at_least(const Extent& other) const {
    return {std::max(tokens, other.tokens), std::max(scored, other.scored), std::max(examples, other.examples),
            std::max(completions, other.completions), std::max(pieces, other.pieces)};
  }
  [[nodiscard]] bool fits(const Extent& limit) const { return limit.at_least(*this) == limit; }
  [[nodiscard]] std::int64_t segments() const { return examples + completions; }
  bool operator==(const Extent&) const = default;
};

class ExpertPeers;

struct RowRange {
  std::int64_t first = 0, count = 0;

  [[nodiscard]] Tensor of(const Tensor& tensor) const { return tensor.row_range(first, count); }
};

/// Where a chunk that is a piece of a segment lies among the rows of its wave's whole examples. The members of a
/// context group work on a round of consecutive pieces at once, and each has a turn in it. A piece may have no rows.
struct SequencePiece {
  std::int64_t index = 0;                             ///< among the wave's chunks
  std::vector<RowRange> round;                        ///< by turn
  int turn = 0;                                       ///< this rank's
  bool is_reversed = false;                           ///< the last member has the first turn
  bool starts_segment = false, ends_segment = false;  ///< the round does
  bool has_prefix = false;
  RowRange scored;
  std::vector<Segment> reach;  ///< for attention: its queries in the chunk's rows, and all the keys that they see
  Tensor device_reach;

  [[nodiscard]] bool is_shared() const { return round.size() > 1; }
  [[nodiscard]] RowRange own() const { return round[turn]; }
  [[nodiscard]] RowRange all() const {
    return {round.front().first, round.back().first + round.back().count - round.front().first};
  }
  /// And the other way round.
  [[nodiscard]] int member_at(int of_turn) const {
    return is_reversed ? static_cast<int>(round.size()) - 1 - of_turn : of_turn;
  }
};

/// What goes through a layer together: whole examples, or a piece of one. All completions come first, and the prefixes
/// after them: a prefix predicts nothing, so past the model's last mixer only the first rows go on.
struct Chunk {
  std::int64_t first_token = 0;  ///< in the wave
  std::int64_t tokens = 0;
  std::int64_t completion_tokens = 0;
  std::vector<Segment> segments;      ///< in the chunk's rows: each prefix, and then its completions
  Tensor device_segments;             ///< the same, on the device
  std::vector<std::int64_t> lengths;  ///< by segment: the tokens of its example's longest sequence
  // In sampling, a segment's queries are the chunk's rows, and its keys are rows of what the blocks keep.
  Tensor kept_rows;                    ///< int32 [tokens]: where each token's keys and values go
  Tensor kept_slots;                   ///< as KeptStates::slots
  bool is_fed_whole = false;           ///< as its examples are, for the routers' loss: then all rows go on
  std::optional<SequencePiece> piece;  ///< its segment then has the chunk's rows alone
  // Where ranks share out the experts:
  ExpertPeers* expert_peers = nullptr;
  std::int64_t most_tokens = 0;  ///< of the chunks that the ranks run at this time

  [[nodiscard]] Tensor tokens_of(const Tensor& tensor) const { return tensor.row_range(first_token, tokens); }
};

/// The int32 tables that describe packed examples. -1 is no row.
struct WaveTables {
  Tensor examples;      ///< bytes [examples, sizeof(ExampleState)]
  Tensor completions;   ///< bytes [completions, sizeof(CompletionState)]
  Tensor ids;           ///< [tokens]
  Tensor rows_by_id;    ///< [tokens]: each chunk's own rows, sorted by id
  Tensor positions;     ///< [tokens]
  Tensor dropout_keys;  ///< [tokens], the same in any layout
  Tensor owners;        ///< [tokens]: its example
  Tensor repeats;       ///< [tokens]: how often the routers' loss counts it
  Tensor predicted;     ///< [tokens]: the scored row that it predicts
  Tensor predictors;    ///< [scored]: the token before
  Tensor targets;       ///< [scored]: the id that is scored
  Tensor segments;      ///< [segments, 5]: every chunk's, and the pieces' reach
  std::int64_t bytes = 0;

  /// Lays the tables end to end from `block`, in the order above, so that one copy moves them all.
  static WaveTables in(std::byte* block, const Extent& size);
};

class ContextGroup;

/// Examples for which each unit of weights is fetched once. It may be empty.
struct Wave {
  Extent size;  ///< of this rank's rows
  std::vector<Chunk> chunks;
  WaveTables tables;
  bool starts_step = false;  ///< no gradient of its step has been summed yet
  /// In sampling, the head draws the `targets` before it scores them. Row i of `dropout_keys` seeds that of target i.
  std::optional<TokenDraw> draw;
  bool repeats_weights = false;  ///< this decoder has just made the same passes with them
  // If its examples are cut into pieces. Those are its first chunks, and any others are empty.
  Extent whole;  ///< the tables of examples and completions count these scored rows
  int context_ranks = 1;
  ContextGroup* context_group = nullptr;

  [[nodiscard]] bool is_shared() const { return context_ranks > 1; }
};

}  // namespace dpo
