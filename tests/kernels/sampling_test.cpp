#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "tests/kernels/workbench.hpp"

namespace dpo::test {
namespace {

/// Each token's probability, by sorting, as Transformers' logits processors find it.
std::vector<double> by_definition(const std::vector<float>& logits, const TokenDraw& draw) {
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int id) { return logits[id]; });
  if (draw.top_k > 0) order.resize(std::min(draw.top_k, std::ssize(order)));
  const auto weight = [&](int id) { return std::exp(double{logits[id] - logits[order[0]]} / draw.temperature); };
  double all = 0, kept = 0;
  for (const int id : order) all += weight(id);
  std::vector<double> shares(logits.size());
  for (const int id : order) {
    if (kept < draw.top_p * all) kept += shares[id] = weight(id);
  }
  for (double& share : shares) share /= kept;
  return shares;
}

/// With the keys 0, 1, 2 and so on.
std::vector<std::int32_t> drawn(Workbench& bench, std::vector<float> logits, const TokenDraw& draw, int draws) {
  const std::int64_t vocabulary = std::ssize(logits);
  logits.resize(round_up(vocabulary, 8), 1e9);  // padding must not win
  const Tensor rows{bench.upload(DType::float32, logits).data, DType::float32, draws, vocabulary, /*stride=*/0};
  std::vector<std::int32_t> keys(draws);
  std::iota(keys.begin(), keys.end(), 0);
  const Tensor tokens = bench.zeros(DType::int32, draws);
  bench.on.choose_tokens({tokens, rows, 0, bench.upload(DType::int32, keys), draw});
  return bench.download<std::int32_t>(tokens);
}

/// A limit gives the very tokens that the portable draw gives once sorting has struck out the others.
void check_limits(Backend& backend) {
  constexpr int kDraws = 24, kVocabulary = 50021;  // which gives lanes several runs, and one a short run
  const auto cpu = make_portable_backend(1);
  Workbench bench(backend, DType::float32), oracle(*cpu, DType::float32);
  std::vector<float> logits(kVocabulary);
  for (int rank = 0; rank < kVocabulary; ++rank)
    logits[kVocabulary - 1 - rank * 7919 % kVocabulary] = 3 - std::log(1.0F + static_cast<float>(rank));
  for (const TokenDraw draw :
       {TokenDraw{1, 0, 1}, {1, 1, 1}, {2, 50, 1}, {3, 3000, 1}, {1, 0, 0.5F}, {4, 0, 0.01F}, {2, 200, 0.3F}}) {
    const std::vector<double> shares = by_definition(logits, draw);
    std::vector<float> allowed = logits;
    for (int id = 0; id < kVocabulary; ++id) allowed[id] = shares[id] > 0 ? logits[id] : -INFINITY;
    EXPECT_EQ(drawn(bench, logits, draw, kDraws), drawn(oracle, allowed, {draw.temperature}, kDraws))
        << draw.top_k << " " << draw.top_p;
  }
  logits[40000] = logits[9] = 5;
  EXPECT_EQ(drawn(bench, logits, {0}, 1).front(), 9);
  // A model that has blown up still gets tokens, so that its log-probabilities can say so.
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    std::fill(logits.begin() + (bad > 0 ? 40000 : 0), logits.end(), bad);
    EXPECT_LT(static_cast<std::uint32_t>(drawn(bench, logits, {1, 5, 0.5F}, 1).front()), std::uint32_t{kVocabulary});
  }
}

void check_draws(Backend& backend) {
  constexpr int kDraws = 1000, kVocabulary = 2100;
  Workbench bench(backend, DType::float32);
  std::vector<float> logits(kVocabulary);
  for (int rank = 0; rank < kVocabulary; ++rank)
    logits[kVocabulary - 1 - rank * 11 % kVocabulary] = 3 - std::log(1.0F + static_cast<float>(rank)) * 1.5F;
  for (const TokenDraw draw :
       {TokenDraw{1, 0, 1}, {0.6F, 0, 1}, {3, 7, 1}, {1, 0, 0.8F}, {2, 20, 0.6F}, {1, 5000, 0.01F}}) {
    std::vector<int> counts(kVocabulary);
    for (const std::int32_t id : drawn(bench, logits, draw, kDraws)) ++counts.at(id);
    const std::vector<double> shares = by_definition(logits, draw);
    double rare_share = 0, rare_count = 0;
    const auto expect_likely = [&](double count, double share) {
      EXPECT_NEAR(count, kDraws * share, 4 * std::sqrt(kDraws * share * (1 - share)))
          << draw.top_k << " " << draw.top_p;
    };
    for (int id = 0; id < kVocabulary; ++id) {
      if (shares[id] == 0 || shares[id] > 0.02) {
        expect_likely(counts[id], shares[id]);
      } else {
        rare_share += shares[id], rare_count += counts[id];
      }
    }
    expect_likely(rare_count, rare_share);
  }
}

TEST(Sampling, DrawsAsTheDefinitionSays) { check_draws(*make_portable_backend(1)); }

TEST(Sampling, LimitsAsSortingDoes) { check_limits(*make_portable_backend(1)); }

TEST(GpuSampling, DrawsAndLimits) {
  std::string why_none;
  if (visible_gpus(why_none).empty()) GTEST_SKIP() << "needs a GPU: " << why_none;
  make_portable_backend(1);  // it starts Kokkos
  const auto gpu = make_cuda_backend(0);
  check_draws(*gpu);
  check_limits(*gpu);
}

}  // namespace
}  // namespace dpo::test
