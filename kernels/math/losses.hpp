#pragma once

// The preference losses: TRL's, then LLaMA-Factory's. docs/losses.md has the formulas.

#include "kernels/math/dual.hpp"
#include "kernels/objective.hpp"

namespace dpo::math {

DPO_HOST_DEVICE int length(const AnswerState& answer) { return answer.end - answer.begin; }
DPO_HOST_DEVICE double divisor(const AnswerState& answer) { return length(answer) > 0 ? length(answer) : 1; }
DPO_HOST_DEVICE double log_ratio(const AnswerState& answer) { return answer.logp - answer.reference_logp; }

/// Where the tokens that only the longer answer has begin.
DPO_HOST_DEVICE int tail_of(const AnswerState& answer, const AnswerState& other) {
  return answer.begin + length(other);
}

/// Called for each answer: chosen and rejected in turn.
struct SumAnswers {
  PairState* pairs;
  const TokenScore* scores;
  double tail_weight;
  bool is_reference;

  DPO_HOST_DEVICE void operator()(std::int64_t index) const {
    PairState& pair = pairs[index / 2];
    AnswerState& answer = index % 2 == 0 ? pair.chosen : pair.rejected;
    const int tail = tail_of(answer, index % 2 == 0 ? pair.rejected : pair.chosen);
    AnswerState sums{answer.begin, answer.end, answer.reference_logp};
    for (int token = sums.begin; token < sums.end; ++token) {
      const TokenScore score = scores[token];
      sums.logp += (token < tail ? 1 : tail_weight) * score.logp;
      sums.plain_logp += score.logp;
      sums.log_collision += score.log_collision;
      sums.entropy += score.entropy;
      sums.mean_logit += score.mean_logit;
      sums.likeliest += score.is_likeliest;
    }
    if (is_reference) {
      answer.reference_logp = sums.logp;
    } else {
      answer = sums;
    }
  }
};

DPO_HOST_DEVICE Dual divergence_score(const Dual& ratio, const Objective& objective) {
  const double power = objective.divergence_alpha - 1;
  switch (objective.divergence) {
    case Divergence::forward_kl: return -exponential(-ratio);
    case Divergence::js_divergence: return log_logistic(ratio);
    case Divergence::alpha_divergence:
      if (fabs(power) < 1e-6) break;
      return exponential(power * ratio.value > 80 ? Dual(80) : power * ratio) / power;
    case Divergence::reverse_kl: break;
  }
  return ratio;
}

/// One pair, as the losses see it.
class PairLosses {
 public:
  DPO_HOST_DEVICE PairLosses(const PairState* pairs, int index, const Objective& objective)
      : pairs_(pairs),
        index_(index),
        pair_(pairs[index]),
        objective_(objective),
        beta_(objective.beta),
        smoothing_(objective.label_smoothing),
        chosen_ratio_(log_ratio(pair_.chosen), 1, 0),
        rejected_ratio_(log_ratio(pair_.rejected), 0, 1),
        chosen_(divergence_score(chosen_ratio_, objective)),
        rejected_(divergence_score(rejected_ratio_, objective)),
        margin_(beta_ * (chosen_ - rejected_)) {}

  /// All but `sft`, which does not go through the weighted log-probabilities.
  [[nodiscard]] DPO_HOST_DEVICE Dual of(Loss loss) const {
    switch (loss) {
      case Loss::sigmoid: return smoothed(margin_, objective_.sigmoid_smoothing);
      case Loss::hinge: return margin_.value >= 1 ? Dual(0) : 1 - margin_;
      case Loss::ipo: return square(per_token_difference() - 0.5 / beta_);
      case Loss::exo_pair: return exo_side(margin_, 1 - smoothing_) + exo_side(-margin_, smoothing_);
      case Loss::nca_pair: return nca();
      case Loss::robust: return robust();
      case Loss::bco_pair: return -log_logistic(beta_ * chosen_) - log_logistic(-beta_ * rejected_);
      case Loss::sppo_hard: return square(chosen_ - 0.5 / beta_) + square(rejected_ + 0.5 / beta_);
      case Loss::aot: return aot();
      case Loss::aot_unpaired: return aot_unpaired();
      case Loss::apo_zero: return 1 - logistic(beta_ * chosen_ratio_) + logistic(beta_ * rejected_ratio_);
      case Loss::apo_down: return logistic(beta_ * chosen_ratio_) + 1 - logistic(margin_);
      case Loss::discopop: return discopop();
      case Loss::sigmoid_norm: return smoothed(beta_ * per_token_difference(), objective_.sigmoid_smoothing);
      case Loss::simpo: return simpo();
      case Loss::orpo: return orpo();
      case Loss::pair_sft: return -chosen_mean();
      case Loss::sft: break;
    }
    return 0;
  }

 private:
  [[nodiscard]] DPO_HOST_DEVICE Dual per_token_difference() const {
    return chosen_ / divisor(pair_.chosen) - rejected_ / divisor(pair_.rejected);
  }
  DPO_HOST_DEVICE static Dual exo_side(const Dual& margin, double target) {
    return logistic(margin) * (log_logistic(margin) - log(target));
  }
  [[nodiscard]] DPO_HOST_DEVICE Dual nca() const {
    return -log_logistic(beta_ * chosen_) - (log_logistic(-beta_ * chosen_) + log_logistic(-beta_ * rejected_)) / 2;
  }
  [[nodiscard]] DPO_HOST_DEVICE Dual robust() const {
    return (smoothing_ * log_logistic(-margin_) - (1 - smoothing_) * log_logistic(margin_)) / (1 - 2 * smoothing_);
  }
  [[nodiscard]] DPO_HOST_DEVICE Dual discopop() const {
    const Dual mix = logistic(margin_ / objective_.discopop_tau);
    return -log_logistic(margin_) * (1 - mix) + exponential(-margin_) * mix;
  }
  DPO_HOST_DEVICE static Dual smoothed(const Dual& margin, double flipped) {
    return -(1 - flipped) * log_logistic(margin) - flipped * log_logistic(-margin);
  }
  [[nodiscard]] DPO_HOST_DEVICE Dual smoothed(const Dual& difference) const {
    return smoothed(beta_ * difference, smoothing_);
  }

  [[nodiscard]] DPO_HOST_DEVICE Dual chosen_mean() const {
    return Dual(pair_.chosen.logp, 1, 0) / divisor(pair_.chosen);
  }
  [[nodiscard]] DPO_HOST_DEVICE Dual rejected_mean() const {
    return Dual(pair_.rejected.logp, 0, 1) / divisor(pair_.rejected);
  }
  [[nodiscard]] DPO_HOST_DEVICE Dual simpo() const {
    return smoothed(beta_ * (chosen_mean() - rejected_mean()) - objective_.simpo_gamma, smoothing_);
  }
  /// An answer that float32 rounds to certain would have infinite odds.
  DPO_HOST_DEVICE static Dual log_odds(const Dual& logp) {
    const double below_zero = fmin(logp.value, -1e-7);
    return logp.through(below_zero - log(-expm1(below_zero)), -1 / expm1(below_zero));
  }
  [[nodiscard]] DPO_HOST_DEVICE Dual orpo() const {
    return -chosen_mean() - beta_ * log_logistic(log_odds(chosen_mean()) - log_odds(rejected_mean()));
  }

  template <typename Key>
  [[nodiscard]] DPO_HOST_DEVICE int rank_in_group(int index, const Key& key) const {
    int rank = 0;
    for (int other = pair_.group_begin; other < pair_.group_end; ++other) {
      const double gap = key(pairs_[other]) - key(pairs_[index]);
      rank += gap < 0 || (gap == 0 && other < index) ? 1 : 0;
    }
    return rank;
  }
  /// The group's `theirs` that has the rank which this pair's `mine` has.
  template <typename Mine, typename Theirs>
  [[nodiscard]] DPO_HOST_DEVICE double partner(const Mine& mine, const Theirs& theirs) const {
    const int rank = rank_in_group(index_, mine);
    for (int other = pair_.group_begin; other < pair_.group_end; ++other) {
      if (rank_in_group(other, theirs) == rank) return theirs(pairs_[other]);
    }
    return NAN;
  }
  [[nodiscard]] DPO_HOST_DEVICE Dual aot() const {
    const auto policy = [](const PairState& pair) { return pair.chosen.logp - pair.rejected.logp; };
    const auto reference = [](const PairState& pair) {
      return pair.chosen.reference_logp - pair.rejected.reference_logp;
    };
    return smoothed(Dual(policy(pair_), 1, -1) - partner(policy, reference));
  }
  [[nodiscard]] DPO_HOST_DEVICE Dual aot_unpaired() const {
    const auto chosen = [](const PairState& pair) { return log_ratio(pair.chosen); };
    const auto rejected = [](const PairState& pair) { return log_ratio(pair.rejected); };
    // Each match's value is counted with its chosen answer; the rejected one takes only its gradient.
    const Dual as_rejected = smoothed(partner(rejected, chosen) - rejected_ratio_);
    return smoothed(chosen_ratio_ - partner(chosen, rejected)) + as_rejected - as_rejected.value;
  }

  const PairState* pairs_;
  int index_;
  const PairState& pair_;
  const Objective& objective_;
  double beta_, smoothing_;
  Dual chosen_ratio_, rejected_ratio_;
  Dual chosen_, rejected_;  ///< the log-ratios, through the f-divergence
  Dual margin_;
};

/// WPO's weight: how likely the policy is to write both answers itself. No gradient flows through it.
DPO_HOST_DEVICE double policy_weight(const PairState& pair) {
  return exp((pair.chosen.plain_logp - pair.chosen.log_collision) / divisor(pair.chosen) +
             (pair.rejected.plain_logp - pair.rejected.log_collision) / divisor(pair.rejected));
}

/// Called for each pair.
struct PreferenceLoss {
  PairState* pairs;
  float* slopes;
  Objective objective;
  double scale;

  DPO_HOST_DEVICE void operator()(std::int64_t index) const {
    PairState& pair = pairs[index];
    const PairLosses losses(pairs, static_cast<int>(index), objective);
    Dual total;
    for (int loss = 0; loss < kLosses; ++loss) {
      if (objective.weights[loss] != 0) total = total + objective.weights[loss] * losses.of(static_cast<Loss>(loss));
    }
    double sft_slope = -objective.weights[static_cast<int>(Loss::sft)] * pair.sft_scale;
    if (objective.use_weighting) {
      total = total * policy_weight(pair);
      double sum = 0;
      for (int other = pair.group_begin; other < pair.group_end; ++other) sum += policy_weight(pairs[other]);
      sft_slope *= sum / (pair.group_end - pair.group_begin);
    }
    pair.loss = total.value + sft_slope * pair.chosen.plain_logp;
    spread(pair.chosen, pair.rejected, total.by_chosen, sft_slope);
    spread(pair.rejected, pair.chosen, total.by_rejected, 0);
  }

  DPO_HOST_DEVICE void spread(const AnswerState& answer, const AnswerState& other, double slope, double plain) const {
    const auto in_head = static_cast<float>(scale * (slope + plain));
    const auto in_tail = static_cast<float>(scale * (slope * objective.tail_weight + plain));
    for (int token = answer.begin, end = answer.end, tail = tail_of(answer, other); token < end; ++token) {
      slopes[token] = token < tail ? in_head : in_tail;
    }
  }
};

}  // namespace dpo::math
