#pragma once

#include <cstdint>

namespace dpo {

enum class Loss : std::uint8_t {
  sigmoid,
  hinge,
  ipo,
  exo_pair,
  nca_pair,
  robust,
  bco_pair,
  sppo_hard,
  aot,
  aot_unpaired,
  apo_zero,
  apo_down,
  discopop,
  sft,
  sigmoid_norm,
  simpo,
  orpo,
  pair_sft  ///< `pref_ftx`: the chosen answer's own mean loss, where `sft` takes the mean over a group
};
constexpr int kLosses = 18;

enum class Divergence : std::uint8_t { reverse_kl, forward_kl, js_divergence, alpha_divergence };

struct Objective {
  double weights[kLosses] = {};  ///< by Loss; 0 leaves it out
  double beta = 0;
  double label_smoothing = 0;
  double sigmoid_smoothing = 0;  ///< the label smoothing of `sigmoid` and `sigmoid_norm`
  Divergence divergence = Divergence::reverse_kl;
  double divergence_alpha = 0;
  double discopop_tau = 0;
  double simpo_gamma = 0;
  double tail_weight = 1;  ///< of an answer's tokens past the other answer's length (`ld_alpha`)
  bool use_weighting = false;
};

/// What the head says of one scored token.
struct TokenScore {
  float logp;
  float entropy;
  float log_collision;  ///< log of the sum of squared probabilities
  float mean_logit;
  float is_likeliest;
};
constexpr std::int64_t kTokenScoreFloats = sizeof(TokenScore) / sizeof(float);

/// One answer of a pair. The sums are over its scored tokens.
struct AnswerState {
  std::int32_t begin = 0;  ///< its rows among the wave's scored tokens
  std::int32_t end = 0;
  double reference_logp = 0;
  double logp = 0;  ///< with the tail weighted
  double plain_logp = 0;
  double log_collision = 0;
  double entropy = 0;
  double mean_logit = 0;
  double likeliest = 0;
};

/// A pair on its way through a step: the host fills in where it is, and kernels what it scored.
struct PairState {
  AnswerState chosen;
  AnswerState rejected;
  std::int32_t group_begin = 0;  ///< the wave's pairs that losses over a group compare it with
  std::int32_t group_end = 0;
  double sft_scale = 0;  ///< its group's pairs over its group's chosen tokens
  double loss = 0;
};

}  // namespace dpo
