#include "src/data/waves.hpp"

#include <algorithm>
#include <numeric>
#include <span>

#include "kernels/math/hash.hpp"

namespace dpo {
namespace {

std::int64_t inputs_of(const Branch& branch) { return branch.scored.empty() ? 0 : branch.scored.back().end - 1; }

std::int32_t* cells(const Tensor& table, std::int64_t row) { return table.row<std::int32_t>(row); }

/// Appends pairs to the tables.
class Packer {
 public:
  explicit Packer(const WaveTables& tables) : tables_(tables) {}

  [[nodiscard]] const Extent& written() const { return at_; }
  [[nodiscard]] std::int64_t starts_written() const { return starts_; }
  void begin_chunk() {
    chunk_ = at_;
    end_sequence();
  }

  void add(const PairInWave& entry) {
    const Pair& pair = *entry.pair;
    PairState state = entry.state;
    state.group_begin += static_cast<std::int32_t>(at_.pairs);
    state.group_end += static_cast<std::int32_t>(at_.pairs);
    const std::int64_t prefix = at_.tokens;
    pair_start_ = prefix;
    pair_index_ = entry.index;
    add_tokens(pair.prefix, std::ssize(pair.prefix), 0);
    const std::int64_t prefix_end = at_.tokens;
    const auto lengths = sequence_lengths(pair);
    for (int side = 0; side < 2; ++side) {
      const Branch& branch = side == 0 ? pair.chosen : pair.rejected;
      const std::int64_t first = at_.tokens;
      add_tokens(branch.tokens, inputs_of(branch), std::ssize(pair.prefix));
      if (lengths[side] > 0) {
        attend(prefix, prefix_end);
        attend(first, at_.tokens);
        end_sequence();
      }
      score(branch, prefix_end - 1, first, side == 0 ? state.chosen : state.rejected);
    }
    tables_.pairs.row<PairState>()[at_.pairs++] = state;
  }

 private:
  void add_tokens(TokenSpan ids, std::int64_t count, std::int64_t first_position) {
    for (std::int64_t i = 0; i < count; ++i, ++at_.tokens) {
      *cells(tables_.ids, at_.tokens) = ids[i];
      *cells(tables_.positions, at_.tokens) = static_cast<std::int32_t>(first_position + i);
      *cells(tables_.dropout_keys, at_.tokens) =
          static_cast<std::int32_t>(math::hash(pair_index_, at_.tokens - pair_start_));
      std::fill_n(cells(tables_.copies, at_.tokens), 2, -1);
      std::fill_n(cells(tables_.uses, at_.tokens), 2, -1);
    }
  }

  void attend(std::int64_t begin, std::int64_t end) {
    for (std::int64_t token = begin; token < end; ++token, ++at_.attention_rows) {
      std::int32_t* copies = cells(tables_.copies, token);
      const bool is_first = copies[0] < 0;
      copies[is_first ? 0 : 1] = static_cast<std::int32_t>(at_.attention_rows - chunk_.attention_rows);
      *cells(tables_.owners, at_.attention_rows) = is_first ? static_cast<std::int32_t>(token - chunk_.tokens) : -1;
    }
  }

  void end_sequence() {
    *cells(tables_.sequence_starts, starts_++) = static_cast<std::int32_t>(at_.attention_rows - chunk_.attention_rows);
  }

  void score(const Branch& branch, std::int64_t last_of_prefix, std::int64_t first, AnswerState& answer) {
    answer.begin = static_cast<std::int32_t>(at_.scored);
    for (const Branch::Range& range : branch.scored) {
      for (std::int64_t i = range.begin; i < range.end; ++i, ++at_.scored) {
        const std::int64_t predictor = i == 0 ? last_of_prefix : first + i - 1;
        *cells(tables_.predictors, at_.scored) = static_cast<std::int32_t>(predictor);
        *cells(tables_.targets, at_.scored) = branch.tokens[i];
        std::int32_t* uses = cells(tables_.uses, predictor);
        uses[uses[0] < 0 ? 0 : 1] = static_cast<std::int32_t>(at_.scored);
      }
    }
    answer.end = static_cast<std::int32_t>(at_.scored);
  }

  const WaveTables& tables_;
  Extent at_, chunk_;
  std::int64_t starts_ = 0, pair_start_ = 0, pair_index_ = 0;
};

}  // namespace

std::int64_t scored_tokens(const Branch& branch) {
  std::int64_t count = 0;
  for (const Branch::Range& range : branch.scored) count += range.end - range.begin;
  return count;
}

std::array<std::int64_t, 2> sequence_lengths(const Pair& pair) {
  const std::int64_t chosen = inputs_of(pair.chosen);
  const std::int64_t rejected = inputs_of(pair.rejected);
  return {chosen > 0 || rejected == 0 ? std::ssize(pair.prefix) + chosen : 0,
          rejected > 0 ? std::ssize(pair.prefix) + rejected : 0};
}

Extent extent_of(const Pair& pair) {
  const auto lengths = sequence_lengths(pair);
  return {std::ssize(pair.prefix) + inputs_of(pair.chosen) + inputs_of(pair.rejected), lengths[0] + lengths[1],
          scored_tokens(pair.chosen) + scored_tokens(pair.rejected), 1};
}

Wave pack_wave(const WavePlan& plan, std::byte* host, std::byte* device) {
  Wave wave;
  for (const auto& chunk : plan) {
    for (const PairInWave& entry : chunk) wave.size = wave.size + extent_of(*entry.pair);
  }
  wave.tables = WaveTables::in(device, wave.size);
  const WaveTables tables = WaveTables::in(host, wave.size);
  Packer packer(tables);
  for (const auto& pairs : plan) {
    Chunk chunk{packer.written()};
    const std::int64_t first_start = packer.starts_written();
    packer.begin_chunk();
    for (const PairInWave& entry : pairs) {
      packer.add(entry);
      const Extent extent = extent_of(*entry.pair);
      chunk.pairs.push_back({chunk.size.tokens, extent.tokens, std::ranges::max(sequence_lengths(*entry.pair)) + 1});
      chunk.size = chunk.size + extent;
    }
    chunk.sequence_starts = wave.tables.sequence_starts.row_range(first_start, packer.starts_written() - first_start);
    if (chunk.size.tokens > 0) wave.chunks.push_back(chunk);
  }
  const std::span rows(cells(tables.rows_by_id, 0), wave.size.tokens);
  std::iota(rows.begin(), rows.end(), 0);
  std::ranges::stable_sort(rows, {}, [&](std::int32_t row) { return *cells(tables.ids, row); });
  return wave;
}

}  // namespace dpo
