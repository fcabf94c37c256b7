#pragma once

#include <array>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace dpo {

/// Sums over an answer's scored tokens. All doubles, so that ranks can add results up.
struct AnswerResult {
  double logp = 0;  ///< as the loss sees it, weighted by `ld_alpha`
  double reference_logp = 0;
  double plain_logp = 0;
  double tokens = 0;
  double entropy = 0;
  double mean_logit = 0;
  double likeliest = 0;
  double reward_tokens = 0;  ///< without a reference, the reward is the mean over this many tokens

  [[nodiscard]] double log_ratio() const { return logp - reference_logp; }
  [[nodiscard]] double reward() const { return reward_tokens > 0 ? logp / reward_tokens : log_ratio(); }
};

struct PairResult {
  AnswerResult chosen, rejected;
  double loss = 0;

  [[nodiscard]] double margin(double beta) const { return beta * (chosen.reward() - rejected.reward()); }
};

/// The reference's logp of the chosen and the rejected answer, by pair.
using ReferenceScores = std::vector<std::array<double, 2>>;

using Metrics = std::vector<std::pair<std::string, double>>;

/// Means over the pairs, under TRL's names.
Metrics summarize(std::span<const PairResult> results, double beta);
double value_of(const Metrics& metrics, std::string_view name);

}  // namespace dpo
