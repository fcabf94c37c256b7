#include "src/batch/waves.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include "kernels/math/hash.hpp"

namespace dpo {
namespace {

// A prefix's last token is fed to the model as the first of each completion. So every row predicts at most one scored
// token, and the shared rows predict none. What follows a completion's last scored token is left out.

std::int64_t rows_of(const Example& example, const Completion& completion) {
  const std::int64_t end = completion.scored.empty() ? 0 : completion.scored.back().end;
  const std::int64_t lead = example.prefix.empty() ? 0 : 1;
  if (example.is_fed_whole()) return std::max(end, std::ssize(completion.tokens)) + lead;  // a forecast's has no tokens
  return end == 0 ? 0 : end + lead - 1;
}

std::int64_t shared_rows(const Example& example) {
  const auto is_scored = [](const Completion& completion) { return !completion.scored.empty(); };
  const bool is_read = example.is_fed_whole() || std::ranges::any_of(example.completions, is_scored);
  return !example.prefix.empty() && is_read ? std::ssize(example.prefix) - 1 : 0;
}

std::int32_t narrow(std::int64_t value) { return static_cast<std::int32_t>(value); }
std::int32_t& cell(const Tensor& table, std::int64_t row) { return *table.row<std::int32_t>(row); }

/// Appends examples to the tables.
class Packer {
 public:
  explicit Packer(const WaveTables& tables) : tables_(tables) {}

  Chunk add_chunk(const std::vector<ExampleInWave>& entries) {
    chunk_ = {at_.tokens};
    for (const ExampleInWave& entry : entries) {
      const std::int64_t tokens = extent_of(*entry.example).tokens;
      chunk_.tokens += tokens;
      chunk_.completion_tokens += tokens - shared_rows(*entry.example);
    }
    next_completion_row_ = 0;
    next_prefix_row_ = chunk_.completion_tokens;
    for (const ExampleInWave& entry : entries) add(entry);
    chunk_.is_fed_whole = !entries.empty() && entries.front().example->is_fed_whole();
    at_.tokens += chunk_.tokens;
    return chunk_;
  }

 private:
  void add(const ExampleInWave& entry) {
    const Example& example = *entry.example;
    ExampleState state = entry.state;
    state.first_completion = narrow(at_.completions);
    state.completions = narrow(std::ssize(example.completions));
    state.is_desirable = example.is_desirable;
    state.group_begin += narrow(at_.examples);
    state.group_end += narrow(at_.examples);
    tables_.examples.row<ExampleState>()[at_.examples++] = state;

    const std::int64_t shared = shared_rows(example);
    const std::uint64_t key = math::hash(0, entry.index);
    const std::int32_t prefix = shared > 0 ? narrow(std::ssize(chunk_.segments)) : -1;
    std::int64_t row = add_segment(example, next_prefix_row_, shared, -1, example.counted_completions);
    for (std::int64_t i = 0; i < shared; ++i) add_token(row++, example.prefix[i], i, key);

    for (std::size_t k = 0; k < example.completions.size(); ++k) {
      const Completion& completion = example.completions[k];
      const std::int64_t rows = rows_of(example, completion);
      const std::int64_t first =
          add_segment(example, next_completion_row_, rows, prefix, narrow(k) < example.counted_completions ? 1 : 0);
      const std::int64_t lead = example.prefix.empty() ? 0 : 1;
      for (std::int64_t i = 0; i < rows; ++i) {
        add_token(first + i, i < lead ? example.prefix.back() : completion.tokens[i - lead], shared + i,
                  math::hash(key, k));
      }
      tables_.completions.row<CompletionState>()[at_.completions++] =
          score(completion, first + lead, entry.completions[k]);
    }
  }

  /// Takes `rows` of the chunk from `next` on, and returns the first as a row of the wave.
  std::int64_t add_segment(const Example& example, std::int64_t& next, std::int64_t rows, std::int32_t prefix,
                           std::int32_t repeats) {
    if (rows > 0) {
      chunk_.segments.push_back({narrow(next), narrow(rows), narrow(next), narrow(rows), prefix});
      chunk_.lengths.push_back(longest_sequence(example) + (example.is_fed_whole() ? 0 : 1));
      std::fill_n(&cell(tables_.owners, chunk_.first_token + next), rows, narrow(at_.examples - 1));
      std::fill_n(&cell(tables_.repeats, chunk_.first_token + next), rows, repeats);
    }
    return chunk_.first_token + std::exchange(next, next + rows);
  }

  void add_token(std::int64_t row, std::int32_t id, std::int64_t position, std::uint64_t dropout_key) {
    cell(tables_.ids, row) = id;
    cell(tables_.positions, row) = narrow(position);
    cell(tables_.dropout_keys, row) = static_cast<std::int32_t>(math::hash(dropout_key, position));
    cell(tables_.predicted, row) = -1;
  }

  /// `first_row` is that of the completion's first token.
  CompletionState score(const Completion& completion, std::int64_t first_row, CompletionState state) {
    state.begin = narrow(at_.scored);
    for (const Completion::Range& range : completion.scored) {
      for (std::int64_t i = range.begin; i < range.end; ++i, ++at_.scored) {
        cell(tables_.predictors, at_.scored) = narrow(first_row + i - 1);
        cell(tables_.targets, at_.scored) = i < std::ssize(completion.tokens) ? completion.tokens[i] : 0;
        cell(tables_.predicted, first_row + i - 1) = narrow(at_.scored);
      }
    }
    state.end = narrow(at_.scored);
    return state;
  }

  const WaveTables& tables_;
  Extent at_;
  Chunk chunk_;
  std::int64_t next_completion_row_ = 0, next_prefix_row_ = 0;  ///< in the chunk
};

}  // namespace

std::int64_t scored_tokens(const Completion& completion) {
  std::int64_t count = 0;
  for (const Completion::Range& range : completion.scored) count += range.end - range.begin;
  return count;
}

Extent extent_of(const Example& example) {
  Extent size{.tokens = shared_rows(example), .examples = 1};
  for (const Completion& completion : example.completions)
    size = size + Extent{rows_of(example, completion), scored_tokens(completion), 0, 1};
  return size;
}

std::int64_t longest_sequence(const Example& example) {
  std::int64_t longest = 0;
  for (const Completion& completion : example.completions) longest = std::max(longest, rows_of(example, completion));
  return shared_rows(example) + longest;
}

ForwardWork work_of(const Example& example, const ModelCost& cost) {
  const std::int64_t shared = shared_rows(example);
  ForwardWork work = cost.work(0, shared, 0);
  for (const Completion& completion : example.completions)
    work += cost.work(shared, shared + rows_of(example, completion), scored_tokens(completion));
  return work;
}

void keep_in_groups(std::span<ExampleInWave> step, std::int64_t size) {
  for (std::int64_t index = 0; index < std::ssize(step); ++index) {
    step[index].state.group_begin = narrow(-(index % size));
    step[index].state.group_end = narrow(std::min(size - index % size, std::ssize(step) - index));
  }
}

std::int64_t WavePlan::chunk_count() const {
  if (!cutting) return std::ssize(chunks);
  std::int64_t count = std::ssize(chunks) - 1;
  for (const ExampleInWave& entry : chunks.front()) {
    count += cutting->rounds_of(shared_rows(*entry.example));
    for (const Completion& completion : entry.example->completions)
      count += cutting->rounds_of(rows_of(*entry.example, completion));
  }
  return count;
}

Wave pack_wave(const WavePlan& plan, std::byte* host, std::byte* device) {
  Wave wave;
  for (const auto& chunk : plan.chunks) {
    for (const ExampleInWave& entry : chunk) wave.size = wave.size + extent_of(*entry.example);
  }
  std::vector<std::byte> uncut(plan.cutting ? WaveTables::in(nullptr, wave.size).bytes : 0);
  wave.tables = WaveTables::in(plan.cutting ? uncut.data() : host, wave.size);
  Packer packer(wave.tables);
  for (const auto& entries : plan.chunks) wave.chunks.push_back(packer.add_chunk(entries));
  if (plan.cutting) wave = take_pieces(wave, *plan.cutting, host);
  wave.chunks.resize(plan.chunk_count());

  const WaveTables tables = std::exchange(wave.tables, WaveTables::in(device, wave.size));
  std::int64_t placed = 0;
  const auto place = [&](const std::vector<Segment>& segments) {
    std::ranges::copy(segments, tables.segments.row<Segment>() + placed);
    return wave.tables.segments.row_range(std::exchange(placed, placed + std::ssize(segments)), std::ssize(segments));
  };
  for (Chunk& chunk : wave.chunks) {
    chunk.device_segments = place(chunk.segments);
    if (chunk.piece) chunk.piece->device_reach = place(chunk.piece->reach);
    const std::span rows(tables.rows_by_id.row<std::int32_t>(chunk.first_token), chunk.tokens);
    std::iota(rows.begin(), rows.end(), 0);
    std::ranges::stable_sort(rows, {}, [&](std::int32_t row) { return cell(tables.ids, chunk.first_token + row); });
  }
  return wave;
}

}  // namespace dpo
