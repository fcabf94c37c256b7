#pragma once

#include <list>
#include <span>
#include <vector>

#include "src/generate/sample.hpp"
#include "src/plan/sampling.hpp"

namespace dpo {

/// The samples that one rank is making, and where their keys, values and states are kept. It touches no device.
///
/// As in training, a prompt's last token is fed as the first of each of its samples, and the rest is their prefix. A
/// prefix may take several passes to enter, so that no prompt decides the size of a pass.
class RunningSamples {
 public:
  /// Takes the share of `rank`. All arguments must outlive this.
  RunningSamples(const SamplingRoom& room, std::span<const TokenIds> prompts, const SamplingSettings& settings,
                 int rank, int ranks);

  /// Starts as many samples as there is room for, and writes the tables of their next pass to `host`. The result, which
  /// may be empty, describes them as they will be once copied to `device`.
  Wave next_pass(std::byte* host, std::byte* device);
  /// Takes what that pass drew and scored, and returns the samples that have ended.
  std::vector<Sample> take(const std::int32_t* tokens, const TokenScore* scores);

 private:
  struct Running {
    Sample sample;
    std::int32_t slot;
  };
  /// A prompt, with some of its samples.
  struct Group {
    std::int64_t prompt;
    std::int64_t next_number, end_number;  ///< of those that have yet to start
    std::uint64_t key;
    std::int32_t first_row, rows, slot;  ///< of its prefix
    std::int32_t kept = 0;               ///< of those rows, so many will have gone through the model after this pass
    std::int32_t entering = 0;           ///< in this pass
    std::vector<Running> running;
  };

  void refill();
  /// False if there is no prompt left, or no room for the next.
  bool admit();
  [[nodiscard]] std::int32_t first_gap(std::int32_t rows) const;

  const SamplingRoom& room_;
  std::span<const TokenIds> prompts_;
  const SamplingSettings& settings_;
  std::int64_t parts_per_prompt_;
  std::int64_t next_part_;
  int ranks_;
  std::list<Group> groups_;
  std::vector<std::int32_t> free_prompt_slots_, free_sample_slots_;
};

}  // namespace dpo
