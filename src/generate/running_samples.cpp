#include "src/generate/running_samples.hpp"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "kernels/math/hash.hpp"

namespace dpo {
namespace {

std::int32_t narrow(std::int64_t value) { return static_cast<std::int32_t>(value); }
std::int32_t* cells(const Tensor& table, std::int64_t row) { return table.row<std::int32_t>(row); }

std::int32_t take_last(std::vector<std::int32_t>& slots) {
  const std::int32_t slot = slots.back();
  slots.pop_back();
  return slot;
}

}  // namespace

RunningSamples::RunningSamples(const SamplingRoom& room, std::span<const TokenIds> prompts,
                               const SamplingSettings& settings, int rank, int ranks)
    : room_(room),
      prompts_(prompts),
      settings_(settings),
      next_part_(rank),
      ranks_(ranks),
      free_prompt_slots_(room.prompts),
      free_sample_slots_(room.samples) {
  const SamplingLoad load(prompts, settings.options, false);
  if (load.longest_prompt > room.longest_prompt || load.new_tokens > room.new_tokens ||
      std::ranges::any_of(prompts, &TokenIds::empty)) {
    throw std::logic_error("sampling was given an empty prompt, or more than it was planned for");
  }
  parts_per_prompt_ = load.parts_per_prompt(ranks);
  std::iota(free_prompt_slots_.rbegin(), free_prompt_slots_.rend(), 0);
  std::iota(free_sample_slots_.rbegin(), free_sample_slots_.rend(), 0);
}

std::int32_t RunningSamples::first_gap(std::int32_t rows) const {
  std::vector<std::pair<std::int32_t, std::int32_t>> taken;
  for (const Group& group : groups_) taken.emplace_back(group.first_row, group.first_row + group.rows);
  std::ranges::sort(taken);
  std::int32_t first = 0;
  for (const auto& [begin, end] : taken) {
    if (begin - first >= rows) break;
    first = std::max(first, end);
  }
  return first;
}

bool RunningSamples::admit() {
  const std::int64_t index = next_part_ / parts_per_prompt_, part = next_part_ % parts_per_prompt_;
  if (index >= std::ssize(prompts_) || free_prompt_slots_.empty()) return false;
  const TokenIds& prompt = prompts_[index];
  const std::int32_t rows = narrow(std::ssize(prompt) - 1), first_row = first_gap(rows);
  if (first_row + rows > room_.prompt_rows) return false;
  const std::int64_t samples = settings_.options.num_samples;
  groups_.push_back({index, samples * part / parts_per_prompt_, samples * (part + 1) / parts_per_prompt_,
                     std::accumulate(prompt.begin(), prompt.end(), settings_.seed, math::hash), first_row, rows,
                     take_last(free_prompt_slots_)});
  next_part_ += ranks_;
  return true;
}

void RunningSamples::refill() {
  for (std::int32_t spare_rows = narrow(room_.entering_rows); !free_sample_slots_.empty();) {
    const bool has_waiting = !groups_.empty() && groups_.back().next_number < groups_.back().end_number;
    if (!has_waiting && (spare_rows == 0 || !admit())) return;
    Group& group = groups_.back();
    const std::int32_t more = std::min(spare_rows, group.rows - group.kept);
    group.kept += more;
    group.entering += more;
    spare_rows -= more;
    if (group.kept < group.rows) return;
    group.running.push_back({{group.prompt, group.next_number++}, take_last(free_sample_slots_)});
  }
}

Wave RunningSamples::next_pass(std::byte* host, std::byte* device) {
  refill();
  Extent size;
  for (const Group& group : groups_) {
    const std::int64_t samples = std::ssize(group.running);
    size = size + Extent{samples + group.entering, samples, group.rows > 0 ? 1 : 0, samples};
  }
  const SamplingTables tables(host, size), on_device(device, size);
  std::fill_n(host, tables.bytes, std::byte{0});
  // While only a prefix enters, one of its rows goes on, so that no block is left with none.
  Chunk chunk{.tokens = size.tokens,
              .completion_tokens = std::min(size.tokens, std::max<std::int64_t>(size.scored, 1)),
              .device_segments = on_device.wave.segments};
  chunk.kept_rows = on_device.kept_rows;
  chunk.kept_slots = on_device.kept_slots;
  const auto add_token = [&](std::int32_t row, std::int32_t id, std::int32_t position, std::int32_t kept_row) {
    *cells(tables.wave.ids, row) = id;
    *cells(tables.wave.positions, row) = position;
    *cells(tables.kept_rows, row) = kept_row;
  };

  std::int32_t row = 0, prefix_row = narrow(size.scored);
  for (Group& group : groups_) {
    const TokenIds& prompt = prompts_[group.prompt];
    const auto add_segment = [&](const Segment& segment, std::int32_t from_slot, std::int32_t to_slot) {
      std::ranges::copy(std::array{from_slot, to_slot}, cells(tables.kept_slots, std::ssize(chunk.segments)));
      chunk.segments.push_back(segment);
      chunk.lengths.push_back(std::ssize(prompt) + settings_.options.max_new_tokens);
    };
    const std::int32_t prefix = group.rows > 0 ? narrow(std::ssize(chunk.segments)) : -1;
    const std::int32_t entering = std::exchange(group.entering, 0), entered = group.kept - entering;
    if (prefix >= 0)
      add_segment({prefix_row, entering, group.first_row, group.kept}, entered > 0 ? group.slot : -1, group.slot);
    for (std::int32_t i = entered; i < group.kept; ++i) add_token(prefix_row++, prompt[i], i, group.first_row + i);

    for (const auto& [sample, slot] : group.running) {
      const std::int32_t done = narrow(std::ssize(sample.tokens));
      const std::int32_t first_key = narrow(room_.prompt_rows + slot * room_.new_tokens);
      const std::int32_t state = narrow(room_.prompts + slot), first_state = prefix >= 0 ? group.slot : -1;
      add_segment({row, 1, first_key, done + 1, prefix}, done > 0 ? state : first_state, state);
      add_token(row, (done > 0 ? sample.tokens : prompt).back(), group.rows + done, first_key + done);
      *cells(tables.wave.predictors, row) = row;
      *cells(tables.wave.dropout_keys, row++) =
          static_cast<std::int32_t>(math::hash(math::hash(group.key, sample.number), done));
    }
  }
  std::ranges::copy(chunk.segments, tables.wave.segments.row<Segment>());
  const SamplingOptions& options = settings_.options;
  Wave wave{size, {std::move(chunk)}, on_device.wave};
  wave.draw = TokenDraw{static_cast<float>(options.temperature), options.top_k, static_cast<float>(options.top_p)};
  return wave;
}

std::vector<Sample> RunningSamples::take(const std::int32_t* tokens, const TokenScore* scores) {
  const SamplingOptions& options = settings_.options;
  std::vector<Sample> ended;
  for (auto group = groups_.begin(); group != groups_.end();) {
    for (Running& running : std::exchange(group->running, {})) {
      Sample& sample = running.sample;
      sample.tokens.push_back(*tokens++);
      sample.logps.push_back(scores++->logp);
      sample.has_stopped = !options.ignore_eos && std::ranges::count(settings_.stop_tokens, sample.tokens.back()) > 0;
      if (sample.has_stopped || std::ssize(sample.tokens) == options.max_new_tokens) {
        free_sample_slots_.push_back(running.slot);
        ended.push_back(std::move(sample));
      } else {
        group->running.push_back(std::move(running));
      }
    }
    const bool is_done = group->running.empty() && group->next_number == group->end_number;
    if (is_done) free_prompt_slots_.push_back(group->slot);
    group = is_done ? groups_.erase(group) : std::next(group);
  }
  return ended;
}

}  // namespace dpo
