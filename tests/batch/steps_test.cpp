#include "src/batch/steps.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "src/batch/balance.hpp"
#include "src/config/options.hpp"
#include "src/data/example_store.hpp"
#include "src/data/lengths.hpp"
#include "tests/support/files.hpp"

namespace dpo::test {
namespace {

std::vector<ExampleInWave> step_of(const Examples& examples) {
  std::vector<ExampleInWave> step;
  for (const Example& example : examples) step.push_back({&example, std::ssize(step)});
  return step;
}

/// With a prefix and one completion of `length` tokens each.
Examples examples_of(const std::vector<std::int32_t>& lengths) {
  ExampleStore store;
  for (const std::int32_t length : lengths) store.add({TokenIds(length), {{TokenIds(length), {{0, length}}}}});
  return std::move(store).finish();
}

TEST(Steps, RanksInLockstepGetEquallyManyChunks) {
  const Examples examples = examples_of({50, 30, 30, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9});
  const ModelCost cost(read_architecture(golden_dir() / "models/llama"));
  const auto chunks_by_rank = [&](int ranks_in_lockstep) {
    std::vector<std::size_t> counts;
    for (const auto& waves : balance(step_of(examples), cost, {4, {100, 100, 2, 2}, 8, false, ranks_in_lockstep}))
      counts.push_back(waves.at(0).chunks.size());
    return counts;
  };
  const auto apart = chunks_by_rank(1), paired = chunks_by_rank(2);
  ASSERT_NE(apart[0], apart[1]);
  const std::size_t first = std::max(apart[0], apart[1]), second = std::max(apart[2], apart[3]);
  EXPECT_EQ(paired, (std::vector{first, first, second, second}));
}

TEST(Steps, RanksThatShareASequenceSeeEquallyManyKeys) {
  constexpr int kRanks = 3;
  const Examples examples = examples_of({4001, 20, 20, 20});
  const ModelCost cost(read_architecture(golden_dir() / "models/llama"));
  std::vector<ExampleInWave> step = step_of(examples);
  for (ExampleInWave& entry : step) entry.completions.resize(1);
  const Extent whole = extent_of(examples.at(0));
  Extent taken;
  std::vector<double> keys_seen;
  for (const auto& waves : balance(step, cost, {.ranks = kRanks, .chunk = {300, 300, 2, 2}, .context_ranks = kRanks})) {
    ASSERT_EQ(waves.size(), 2);
    EXPECT_EQ(waves[1].chunks.at(0).size(), 1);  // the short ones stay whole
    const Extent room = waves[0].cutting.value().share_of(whole);
    std::vector<std::byte> tables(WaveTables::in(nullptr, room).bytes);
    const Wave wave = pack_wave(waves[0], tables.data(), tables.data());
    EXPECT_TRUE(wave.size.fits(room));
    EXPECT_LE(std::ranges::max(wave.chunks, {}, &Chunk::tokens).tokens, 300);
    taken = taken + wave.size;
    const std::span positions(wave.tables.positions.row<std::int32_t>(), wave.size.tokens);
    keys_seen.push_back(std::accumulate(positions.begin(), positions.end(), 0.0));
  }
  EXPECT_EQ(taken.tokens, whole.tokens);
  EXPECT_EQ(taken.scored, whole.scored);
  EXPECT_LT(std::ranges::max(keys_seen), 1.01 * std::ranges::min(keys_seen));
}

TEST(Steps, AWindowBoundsTheWorkOfAttention) {
  const Architecture model = read_architecture(golden_dir() / "models/mistral");
  const AttentionSpec heads = blocks_of<SelfAttentionSpec>(model).at(0).attention;
  const double at_most = 4.0 * static_cast<double>(heads.heads * heads.key_size * heads.window * model.depth()) * 9999;
  EXPECT_NEAR(work_of(examples_of({5000}).at(0), ModelCost(model)).mixers / at_most, 1, 0.01);
}

TEST(Steps, EachEpochIsASeededPermutation) {
  StepOrder order(10, 4, 42);
  std::vector<std::vector<std::int64_t>> epochs(2);
  for (int step = 0; step < 6; ++step) {
    for (const std::int64_t index : order.pairs_of(step)) epochs[step / 3].push_back(index);
  }
  const std::vector<std::int64_t> all = StepOrder(10, 10, std::nullopt).pairs_of(0);
  EXPECT_TRUE(std::ranges::is_permutation(epochs[0], all) && std::ranges::is_permutation(epochs[1], all));
  EXPECT_NE(epochs[0], all);
  EXPECT_NE(epochs[0], epochs[1]);
  EXPECT_EQ(StepOrder(10, 4, 42).pairs_of(4), order.pairs_of(4));
  EXPECT_NE(StepOrder(10, 4, 43).pairs_of(4), order.pairs_of(4));
}

TEST(Steps, SixteenRanksAreBalancedOnChatLengths) {
  Options options;
  options.lengths = source_dir() / "tests/bench/lengths/chat.csv";
  const std::filesystem::path folder = public_dir() / "model-configs/Llama-3.1-8B";
  if (!exists(folder)) GTEST_SKIP() << folder << " is absent";
  const Architecture model = read_architecture(folder);
  const Examples pairs = pairs_of_lengths(options, model.vocabulary);
  const ModelCost model_cost(model);
  std::vector<double> costs;
  for (const auto& waves : balance(step_of(pairs), model_cost, {16, {4224, 4224, 32, 64}})) {
    double& cost = costs.emplace_back();
    for (const WavePlan& wave : waves) {
      for (const ExampleInWave& entry : wave.chunks.empty() ? std::vector<ExampleInWave>{} : wave.chunks.front())
        cost += work_of(*entry.example, model_cost).total();
    }
  }
  EXPECT_LT(std::ranges::max(costs), 1.03 * std::accumulate(costs.begin(), costs.end(), 0.0) / 16);
}

}  // namespace
}  // namespace dpo::test
