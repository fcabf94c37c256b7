#include "src/batch/pieces.hpp"

#include <algorithm>

namespace dpo {
namespace {

std::int32_t narrow(std::int64_t value) { return static_cast<std::int32_t>(value); }
std::int32_t& cell(const Tensor& table, std::int64_t row) { return *table.row<std::int32_t>(row); }

/// Later rows see more keys. Every other round goes through the members backwards, so two rounds cost all the same.
SequencePiece piece_of(const Chunk& whole, const Segment& segment, std::int64_t round, const Cutting& cutting) {
  const std::int64_t rounds = cutting.rounds_of(segment.keys);
  SequencePiece piece{.is_reversed = round % 2 == 1,
                      .starts_segment = round == 0,
                      .ends_segment = round + 1 == rounds,
                      .has_prefix = segment.prefix >= 0};
  const auto bound = [&](int turn) {
    return segment.first_key + (round * cutting.ranks + turn) * segment.keys / (rounds * cutting.ranks);
  };
  for (int turn = 0; turn < cutting.ranks; ++turn) piece.round.push_back({bound(turn), bound(turn + 1) - bound(turn)});
  piece.turn = piece.member_at(cutting.member);
  const RowRange own = piece.own();
  if (own.count == 0) return piece;
  if (piece.has_prefix) {
    const Segment& prefix = whole.segments[segment.prefix];
    piece.reach.push_back({0, 0, prefix.first_key, prefix.keys});
  }
  piece.reach.push_back({0, narrow(own.count), segment.first_key, narrow(own.first + own.count - segment.first_key),
                         piece.has_prefix ? 0 : -1});
  return piece;
}

/// Its scored tokens are a run of the whole wave's, as its rows are.
RowRange scored_by(const RowRange& rows, const Tensor& predicted) {
  RowRange scored;
  for (std::int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    if (cell(predicted, row) >= 0 && scored.count++ == 0) scored.first = cell(predicted, row);
  }
  return scored;
}

void copy(const Tensor& to, const Tensor& from) { std::copy_n(from.data, from.bytes(), to.data); }

void fill_tables(const Wave& wave, const WaveTables& whole) {
  const WaveTables& own = wave.tables;
  copy(own.examples, whole.examples);
  copy(own.completions, whole.completions);
  std::int64_t scored = 0;
  for (const Chunk& chunk : wave.chunks) {
    for (const auto table : {&WaveTables::ids, &WaveTables::positions, &WaveTables::dropout_keys, &WaveTables::owners,
                             &WaveTables::repeats, &WaveTables::predicted})
      copy(chunk.tokens_of(own.*table), chunk.piece->own().of(whole.*table));
    for (std::int64_t row = chunk.first_token; row < chunk.first_token + chunk.tokens; ++row) {
      std::int32_t& predicted = cell(own.predicted, row);
      if (predicted < 0) continue;
      cell(own.targets, scored) = cell(whole.targets, predicted);
      cell(own.predictors, scored) = narrow(row);
      predicted = narrow(scored++);
    }
  }
}

}  // namespace

std::int64_t Cutting::rounds_of(std::int64_t segment_rows) const {
  const std::int64_t rounds = ceil_div(segment_rows, ranks * piece_tokens);
  return ranks > 1 && rounds > 1 ? round_up(rounds, 2) : rounds;
}

Extent Cutting::share_of(const Extent& whole) const {
  const std::int64_t pieces = whole.tokens / (ranks * piece_tokens) + 2 * whole.segments();
  const std::int64_t tokens = std::min(whole.tokens, ceil_div(whole.tokens, ranks) + pieces);
  return {tokens, std::min(tokens, whole.scored), whole.examples, whole.completions, pieces};
}

Wave take_pieces(const Wave& whole, const Cutting& cutting, std::byte* host) {
  Wave wave{.size = {.examples = whole.size.examples, .completions = whole.size.completions},
            .whole = whole.size,
            .context_ranks = cutting.ranks};
  const Chunk& all = whole.chunks.front();
  for (std::size_t index = 0; index < all.segments.size(); ++index) {
    const Segment& segment = all.segments[index];
    for (std::int64_t round = 0; round < cutting.rounds_of(segment.keys); ++round) {
      Chunk& chunk = wave.chunks.emplace_back(Chunk{.first_token = wave.size.tokens, .is_fed_whole = all.is_fed_whole});
      SequencePiece& piece = chunk.piece.emplace(piece_of(all, segment, round, cutting));
      piece.index = wave.size.pieces;
      piece.scored = scored_by(piece.own(), whole.tables.predicted);
      chunk.tokens = piece.own().count;
      chunk.completion_tokens = segment.first_key < all.completion_tokens ? chunk.tokens : 0;
      wave.size = wave.size + Extent{.tokens = chunk.tokens, .scored = piece.scored.count, .pieces = 1};
      if (chunk.tokens == 0) continue;
      chunk.segments = {{0, narrow(chunk.tokens), 0, narrow(chunk.tokens)}};
      chunk.lengths = {all.lengths[index]};
    }
  }
  wave.tables = WaveTables::in(host, wave.size);
  fill_tables(wave, whole.tables);
  return wave;
}

}  // namespace dpo
