#include "src/plan/sampling.hpp"

#include <algorithm>

namespace dpo {

SamplingLoad::SamplingLoad(std::span<const TokenIds> all_prompts, const SamplingOptions& options,
                           bool samples_reference)
    : prompts(std::max<std::int64_t>(1, std::ssize(all_prompts))),
      samples_per_prompt(options.num_samples),
      new_tokens(options.max_new_tokens),
      with_reference(samples_reference) {
  for (const TokenIds& prompt : all_prompts) {
    prompt_tokens += std::ssize(prompt);
    longest_prompt = std::max(longest_prompt, std::ssize(prompt));
  }
}

std::int64_t SamplingLoad::parts_per_prompt(int ranks) const {
  return std::min(samples_per_prompt, ceil_div(ranks, prompts));
}
std::int64_t SamplingLoad::parts_of_rank(int ranks) const { return ceil_div(prompts * parts_per_prompt(ranks), ranks); }
std::int64_t SamplingLoad::samples_of_rank(int ranks) const {
  return parts_of_rank(ranks) * ceil_div(samples_per_prompt, parts_per_prompt(ranks));
}

SamplingRoom::SamplingRoom(const SamplingLoad& load, std::int64_t samples_at_once, int ranks, bool is_gpu)
    : samples(samples_at_once),
      new_tokens(load.new_tokens),
      longest_prompt(load.longest_prompt),
      // A prompt stays until its last sample ends, so more are held than their samples would fill.
      prompts(std::min({samples, load.parts_of_rank(ranks), 2 * ceil_div(samples, load.samples_per_prompt)})),
      prompt_rows(std::min(prompts * longest_prompt,
                           longest_prompt + prompts * ceil_div(load.prompt_tokens, load.prompts) * 9 / 8)),
      entering_rows(std::min<std::int64_t>(is_gpu ? 8192 : 512, prompt_rows)) {}

DecoderShape SamplingRoom::decoder_shape(DecoderShape scoring) const {
  constexpr std::int64_t kMostHeadRows = 512;
  scoring.wave = scoring.chunk = pass();
  scoring.longest = longest_prompt + new_tokens;
  scoring.head_rows = scoring.vocabulary_slices > 1 ? samples : std::min(samples, kMostHeadRows);  // see Head::draw()
  scoring.target.attention = AttentionKernel::builtin;  // it reads kept keys where they lie
  scoring.shares_driver = false;
  scoring.kept_tokens = prompt_rows + samples * new_tokens;
  scoring.kept_sequences = prompts + samples;
  return scoring;
}

SamplingTables::SamplingTables(std::byte* block, const Extent& size)
    : wave(WaveTables::in(block, size)), bytes(wave.bytes) {
  const auto next = [&](std::int64_t rows, std::int64_t columns) {
    const Tensor table = Tensor::dense(block != nullptr ? block + bytes : nullptr, DType::int32, rows, columns);
    bytes += table.bytes();
    return table;
  };
  kept_rows = next(size.tokens, 1);
  kept_slots = next(size.segments(), 2);
}

SamplingBuffers::SamplingBuffers(Arena& arena, const SamplingRoom& sizes, DecoderBuffers of_policy)
    : room(sizes),
      decoder(std::move(of_policy)),
      tables(arena.take(Part::scratch, Memory::device, DType::uint8, SamplingTables(nullptr, room.pass()).bytes)),
      stage(arena.take(Part::scratch, Memory::pinned, DType::uint8, tables.rows)),
      scores(arena.take(Part::scratch, Memory::pinned, DType::float32, room.samples, kTokenScoreFloats)) {}

std::int64_t kept_bytes(const Layers& layers, DType type, std::int64_t tokens) {
  std::int64_t bytes = 0;
  for (std::int64_t layer = 0; layer < layers.size(); ++layer) {
    for (const Sublayer& sublayer : layers[layer].sublayers()) {
      const BlockKeeps keeps = sublayer.block().keeps();
      bytes += tokens * keeps.token_columns * size_of(type) + 2 * keeps.sequence_floats * size_of(DType::float32);
    }
  }
  return bytes;
}

std::vector<std::int64_t> sample_counts(const SamplingLoad& load, const Layers& layers, DType type,
                                        const Hardware& hardware) {
  // Past these a matmul is no faster for each row. A host's memory is not ours alone, as a GPU's is.
  constexpr std::int64_t kMostOnGpu = 1024, kMostOnCpu = 64, kMostKeptOnCpu = from_gib(1);
  std::int64_t most = std::min(load.samples_of_rank(hardware.ranks), hardware.is_gpu ? kMostOnGpu : kMostOnCpu);
  const std::int64_t tokens = load.new_tokens + load.prompt_tokens / load.prompts / load.samples_per_prompt;
  const std::int64_t bytes = kept_bytes(layers, type, tokens);
  if (!hardware.is_gpu) most = std::clamp<std::int64_t>(kMostKeptOnCpu / bytes, 1, most);
  std::vector<std::int64_t> counts;
  for (; most > 0; most = most * 3 / 4) counts.push_back(most);
  return counts;
}

}  // namespace dpo
