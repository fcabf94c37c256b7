#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/backend.hpp"

namespace dpo {
namespace {

struct PairState {
  CompletionState chosen, rejected;
  ExampleState state{.step_scale = 1};
};
using Pairs = std::vector<PairState>;

constexpr int kGroup = 4;
constexpr int kMostTokens = 6;

PreferenceSettings only(Loss loss) {
  PreferenceSettings settings{.beta = 0.3,
                              .label_smoothing = 0.15,
                              .sigmoid_smoothing = 0.1,
                              .divergence_alpha = 0.4,
                              .discopop_tau = 0.2,
                              .simpo_gamma = 0.5};
  settings.weights[static_cast<int>(loss)] = 1;
  return settings;
}

/// One group of pairs, with answers of different lengths.
Pairs seeded_pairs(double tail_weight) {
  std::mt19937 random(7);
  std::uniform_real_distribution<double> near(-1.5, 1.5);
  Pairs pairs(kGroup);
  int token = 0;
  for (PairState& pair : pairs) {
    for (CompletionState* answer : {&pair.chosen, &pair.rejected}) {
      answer->begin = token;
      answer->end = token += 1 + static_cast<int>(random() % kMostTokens);
      answer->logp = answer->plain_logp = -2.0 * (answer->end - answer->begin) + near(random);
      answer->reference_logp = answer->logp + near(random);
    }
    pair.chosen.head_tokens = pair.rejected.head_tokens =
        std::min(pair.chosen.end - pair.chosen.begin, pair.rejected.end - pair.rejected.begin);
    pair.chosen.tail_weight = pair.rejected.tail_weight = tail_weight;
    pair.state.group_end = kGroup;
    pair.state.group_scale = 0.3;
  }
  return pairs;
}

struct Outcome {
  double loss = 0;  ///< summed over the pairs
  std::vector<float> d_logp;
};

Outcome run(const Pairs& pairs, const PreferenceSettings& settings) {
  static const auto backend = make_portable_backend(1);
  Outcome outcome{.d_logp = std::vector<float>(pairs.back().rejected.end)};
  std::vector<ExampleState> examples;
  std::vector<CompletionState> completions;
  for (const PairState& pair : pairs) {
    examples.emplace_back(pair.state).first_completion = static_cast<std::int32_t>(completions.size());
    completions.insert(completions.end(), {pair.chosen, pair.rejected});
  }
  backend->preference_loss(
      Tensor::dense(examples.data(), DType::uint8, std::ssize(examples), sizeof(ExampleState)),
      Tensor::dense(completions.data(), DType::uint8, std::ssize(completions), sizeof(CompletionState)),
      Tensor::dense(outcome.d_logp.data(), DType::float32, std::ssize(outcome.d_logp)), settings);
  for (const ExampleState& example : examples) outcome.loss += example.loss;
  return outcome;
}

void expect_gradients_of_the_loss(const PreferenceSettings& settings, double tail_weight = 1) {
  constexpr double kStep = 1e-6;
  const Pairs pairs = seeded_pairs(tail_weight);
  const std::vector<float> d_logp = run(pairs, settings).d_logp;
  EXPECT_GT(std::inner_product(d_logp.begin(), d_logp.end(), d_logp.begin(), 0.0), 0);
  for (int index = 0; index < kGroup; ++index) {
    for (const auto side : {&PairState::chosen, &PairState::rejected}) {
      const CompletionState& answer = pairs[index].*side;
      for (int token = answer.begin; token < answer.end; ++token) {
        const auto loss_after = [&](double step) {
          Pairs moved = pairs;
          (moved[index].*side).logp += step * (token - answer.begin < answer.head_tokens ? 1 : tail_weight);
          (moved[index].*side).plain_logp += step;
          return run(moved, settings).loss;
        };
        const double expected = (loss_after(kStep) - loss_after(-kStep)) / (2 * kStep);
        EXPECT_NEAR(d_logp[token], expected, 1e-6 * (1 + std::abs(expected))) << "token " << token;
      }
    }
  }
}

Pairs one_pair(double chosen, int chosen_tokens, double rejected, int rejected_tokens, double reference = 0) {
  return {{.chosen = {0, chosen_tokens, 0, 1, reference, chosen, chosen},
           .rejected = {chosen_tokens, chosen_tokens + rejected_tokens, 0, 1, reference, rejected, rejected}}};
}

double softplus(double x) { return std::log1p(std::exp(x)); }

TEST(Losses, EveryLossAndDivergenceHasTheSlopesOfItsValue) {
  for (int loss = 0; loss < kLosses; ++loss) {
    for (const Divergence divergence :
         {Divergence::reverse_kl, Divergence::forward_kl, Divergence::js_divergence, Divergence::alpha_divergence}) {
      SCOPED_TRACE(testing::Message() << "loss " << loss << ", divergence " << static_cast<int>(divergence));
      PreferenceSettings settings = only(static_cast<Loss>(loss));
      settings.divergence = divergence;
      expect_gradients_of_the_loss(settings);
    }
  }
}

TEST(Losses, AWeightedMixWithADiscountedTailHasTheSlopesOfItsValue) {
  PreferenceSettings settings = only(Loss::sigmoid);
  for (int loss = 0; loss < kLosses; ++loss) settings.weights[loss] = 0.1 * (loss + 1);
  expect_gradients_of_the_loss(settings, 0.25);
}

TEST(Losses, TheAddedLossesFollowTheirFormulas) {
  const Pairs pair = one_pair(-2, 2, -9, 3, -4);  // mean log-probabilities of -1 and -3
  const auto odds = [](double logp) { return std::exp(logp) / (1 - std::exp(logp)); };
  const auto smoothed = [](double margin, double flipped) {
    return (1 - flipped) * softplus(-margin) + flipped * softplus(margin);
  };
  EXPECT_NEAR(run(pair, only(Loss::sigmoid)).loss, smoothed(0.3 * 7, 0.1), 1e-12);
  EXPECT_NEAR(run(pair, only(Loss::sigmoid_norm)).loss, smoothed(0.3 * (1 + 5.0 / 3), 0.1), 1e-12);
  EXPECT_NEAR(run(pair, only(Loss::simpo)).loss, smoothed(0.3 * 2 - 0.5, 0.15), 1e-12);
  EXPECT_NEAR(run(pair, only(Loss::orpo)).loss, 1 + 0.3 * std::log1p(odds(-3) / odds(-1)), 1e-12);
  EXPECT_NEAR(run(pair, only(Loss::pair_sft)).loss, 1, 1e-12);
}

TEST(Losses, HugeMarginsGiveAFiniteLossAndGradient) {
  PreferenceSettings settings = only(Loss::sigmoid);
  settings.beta = 1;
  settings.sigmoid_smoothing = 0;
  const Outcome right = run(one_pair(-1, 1, -10'001, 1), settings);
  EXPECT_EQ(right.loss, 0);
  EXPECT_EQ(right.d_logp, (std::vector<float>{0, 0}));
  const Outcome wrong = run(one_pair(-10'001, 1, -1, 1), settings);
  EXPECT_EQ(wrong.loss, 10'000);
  EXPECT_EQ(wrong.d_logp, (std::vector<float>{-1, 1}));
}

TEST(Losses, OrpoIsFiniteForACertainAnswer) {
  for (const Pairs& pair : {one_pair(0, 1, -3, 1), one_pair(-3, 1, 0, 1), one_pair(-10'000, 1, -10'000, 1)}) {
    const Outcome outcome = run(pair, only(Loss::orpo));
    EXPECT_TRUE(std::isfinite(outcome.loss + outcome.d_logp[0] + outcome.d_logp[1]));
  }
}

}  // namespace
}  // namespace dpo
