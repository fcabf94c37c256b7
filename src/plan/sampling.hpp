#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "src/config/parts/sampling.hpp"
#include "src/data/example.hpp"
#include "src/model/decoder_buffers.hpp"
#include "src/plan/hardware.hpp"

namespace dpo {

/// What a plan must know of the sampling that a job will do.
struct SamplingLoad {
  SamplingLoad(std::span<const TokenIds> all_prompts, const SamplingOptions& options, bool samples_reference);

  std::int64_t prompts, samples_per_prompt, new_tokens;
  std::int64_t prompt_tokens = 0, longest_prompt = 1;
  bool with_reference;        ///< then its weights stay loaded
  double times_per_step = 1;  ///< in training, how often; it weighs sampling's speed against the steps'

  /// Into how many parts a prompt's samples are cut, so that all ranks have some.
  [[nodiscard]] std::int64_t parts_per_prompt(int ranks) const;
  [[nodiscard]] std::int64_t parts_of_rank(int ranks) const;
  [[nodiscard]] std::int64_t samples_of_rank(int ranks) const;
};

/// What a rank holds at once. The kept rows are the prompts' and then each sample's; so are the slots of states.
struct SamplingRoom {
  SamplingRoom(const SamplingLoad& load, std::int64_t samples_at_once, int ranks, bool is_gpu);

  std::int64_t samples, new_tokens, longest_prompt;
  std::int64_t prompts;
  std::int64_t prompt_rows;
  std::int64_t entering_rows;  ///< of prompts, in one pass

  [[nodiscard]] Extent pass() const { return {samples + entering_rows, samples, prompts, samples}; }
  /// `scoring` is that of a decoder with no backward pass.
  [[nodiscard]] DecoderShape decoder_shape(DecoderShape scoring) const;
};

/// A wave's tables, and after them those of its one chunk that say where things are kept.
struct SamplingTables {
  SamplingTables(std::byte* block, const Extent& size);

  WaveTables wave;
  Tensor kept_rows, kept_slots;
  std::int64_t bytes;
};

struct SamplingBuffers {
  SamplingBuffers(Arena& arena, const SamplingRoom& sizes, DecoderBuffers of_policy);

  SamplingRoom room;
  DecoderBuffers decoder;
  std::optional<DecoderBuffers> reference_decoder;  ///< for a reference of another shape
  Tensor tables;
  Tensor stage;   ///< pinned: the tables
  Tensor scores;  ///< pinned, float32 [samples, kTokenScoreFloats]
};

/// Of a sample's keys and values for `tokens`, and its states twice: its own and its prompt's, or read and written.
std::int64_t kept_bytes(const Layers& layers, DType type, std::int64_t tokens);

/// The numbers of samples at once that a plan tries, the largest first.
std::vector<std::int64_t> sample_counts(const SamplingLoad& load, const Layers& layers, DType type,
                                        const Hardware& hardware);

}  // namespace dpo
