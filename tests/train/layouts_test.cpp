// Layout changes speed, never the result.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "io/files.hpp"
#include "kernels/math/hash.hpp"
#include "tests/support/expectations.hpp"
#include "tests/support/files.hpp"

namespace dpo::test {
namespace {

using Choice = std::vector<std::size_t>;  // a value for each factor
using Factors = std::vector<std::vector<Words>>;

/// The first two change the result, and so name the plain run that a layout must equal.
const Factors kFactors = {
    {{},
     {"--use_peft"},
     {"--use_peft", "--load_in_8bit", "--lora_modules_to_save", "embed_tokens", "lm_head", "norm"},
     {"--use_peft", "--load_in_4bit", "--use_bnb_nested_quant"}},
    {{}, {"--ref_quantization", "nf4"}, {"--ref_model_name_or_path", "models/llama-ref"}},
    {{"--zero_stage", "0"}, {"--zero_stage", "1"}, {"--zero_stage", "2"}, {"--zero_stage", "3"}},
    {{"--offload_optimizer", "false"}, {"--offload_optimizer", "true"}},
    {{"--offload_param", "false"}, {"--offload_param", "true"}},
    {{"--activation_offloading", "false"}, {"--activation_offloading", "true"}},
    {{"--gradient_checkpointing", "false"}, {"--gradient_checkpointing", "true"}},
    {{"--precompute_ref_log_probs", "false"}, {"--precompute_ref_log_probs", "true"}},
    {{}, {"--wave_tokens", "1"}},
    {{}, {"--vocabulary_slices", "3"}},
    {{}, {"--piece_tokens", "20"}},
    {{}, {}},           // with the second, the fewest ranks that divide them share each sequence
    {{}, {}, {}, {}}};  // 1 to 4 ranks

/// Seeded and greedy: each next choice is the best of many draws, until every two values have met.
std::vector<Choice> covering_choices(const Factors& factors) {
  using Meeting = std::array<std::size_t, 4>;
  const auto meetings_of = [](const Choice& choice) {
    std::vector<Meeting> meetings;
    for (std::size_t i = 0; i < choice.size(); ++i) {
      for (std::size_t j = 0; j < i; ++j) meetings.push_back({i, choice[i], j, choice[j]});
    }
    return meetings;
  };
  std::size_t all = 0;
  for (std::size_t i = 0; i < factors.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) all += factors[i].size() * factors[j].size();
  }
  std::set<Meeting> met;
  std::vector<Choice> choices;
  for (std::uint64_t draws = 0; met.size() < all;) {
    Choice best;
    std::ptrdiff_t most = 0;
    for (int attempt = 0; attempt < 60 || most == 0; ++attempt) {
      Choice choice;
      for (const auto& factor : factors) choice.push_back(math::hash(7, draws++) % factor.size());
      const auto news =
          std::ranges::count_if(meetings_of(choice), [&](const Meeting& one) { return !met.contains(one); });
      if (news > most) best = choice, most = news;
    }
    for (const Meeting& meeting : meetings_of(best)) met.insert(meeting);
    choices.push_back(best);
  }
  return choices;
}

/// In float32 the plain run is the CPU's.
void expect_the_plain_result(Mode mode, const Words& work, const Words& layout, int ranks) {
  const Scratch scratch;
  const Words plain = Words{"--max_steps", "3", "--max_grad_norm", "0.5", "--weight_decay", "0.1"} + work;
  SCOPED_TRACE(testing::PrintToString(plain + layout) + " on " + std::to_string(ranks));
  const Words plain_device = options_for(mode == Mode::gpu_bf16 ? mode : Mode::cpu);
  ASSERT_TRUE(ended(run_case("full-llama", plain + plain_device + Words{"--output_dir", scratch / "plain"}), 0));
  ASSERT_TRUE(ended(
      run_case("full-llama", plain + options_for(mode) + layout + Words{"--output_dir", scratch / "laid-out"}, ranks),
      0));
  expect_same_steps(scratch / "laid-out", scratch / "plain", mode);
  expect_same_weights(scratch / "laid-out", scratch / "plain", mode);
}

const auto kModes = testing::Values(Mode::cpu, Mode::gpu_float32, Mode::gpu_bf16);

std::string mode_label(Mode mode) {
  return mode == Mode::cpu ? "Cpu" : mode == Mode::gpu_bf16 ? "GpuBf16" : "GpuFloat32";
}

class Layouts : public testing::TestWithParam<std::tuple<Mode, Choice>> {};

TEST_P(Layouts, EqualThePlainRun) {
  const auto& [mode, choice] = GetParam();
  if (const std::string reason = why_not(mode); !reason.empty()) GTEST_SKIP() << reason;
  Words layout;
  for (std::size_t factor = 2; factor < kFactors.size(); ++factor) layout = layout + kFactors[factor][choice[factor]];
  const int ranks = static_cast<int>(choice.back()) + 1;
  if (choice[choice.size() - 2] == 1)
    layout = layout + Words{"--context_parallel", std::to_string(ranks == 4 ? 2 : ranks)};
  expect_the_plain_result(mode, kFactors[0][choice[0]] + kFactors[1][choice[1]], layout, ranks);
}

INSTANTIATE_TEST_SUITE_P(All, Layouts, testing::Combine(kModes, testing::ValuesIn(covering_choices(kFactors))),
                         [](const auto& trial) {
                           return mode_label(std::get<0>(trial.param)) + "_" + std::to_string(trial.index);
                         });

/// The first names the plain run. No count of ranks divides gpt-oss's 5 experts, which its files have in stacks.
const Factors kExpertFactors = {
    {{"--model_name_or_path", "families/models/gpt_oss", "--router_aux_loss_coef", "0.01"},
     {"--model_name_or_path", "families/models/qwen3_moe", "--sync_ref_model", "--ref_model_sync_steps", "2"},
     {"--model_name_or_path", "families/models/gemma4_moe", "--use_peft", "--load_in_4bit", "--lora_target_parameters",
      "gate_up_proj", "down_proj"}},
    {{"--zero_stage", "0"}, {"--zero_stage", "1"}, {"--zero_stage", "2"}, {"--zero_stage", "3"}},
    {{"--offload_optimizer", "false"}, {"--offload_optimizer", "true"}},
    {{"--offload_param", "false"}, {"--offload_param", "true"}},
    {{"--gradient_checkpointing", "false"}, {"--gradient_checkpointing", "true", "--activation_offloading"}},
    {{}, {"--wave_tokens", "1"}},
    {{}, {"--piece_tokens", "20"}},
    {{}, {"--vocabulary_slices", "3"}},
    {{}, {}},  // with the second, those that share out the experts also share each sequence
    {{"--expert_parallel", "2"}, {"--expert_parallel", "3"}, {"--expert_parallel", "2"}}};  // on 2, 3 and 4 ranks

class ExpertLayouts : public Layouts {};

TEST_P(ExpertLayouts, EqualThePlainRun) {
  const auto& [mode, choice] = GetParam();
  if (const std::string reason = why_not(mode); !reason.empty()) GTEST_SKIP() << reason;
  Words layout;
  for (std::size_t factor = 1; factor < choice.size(); ++factor)
    layout = layout + kExpertFactors[factor][choice[factor]];
  if (choice[choice.size() - 2] == 1) layout = layout + Words{"--context_parallel", layout.back()};
  const Words data = {"--dataset_name",
                      "data/standard.jsonl",
                      "--global_batch_size",
                      "6",
                      "--max_length",
                      "48",
                      "--per_device_train_batch_size",
                      "2"};
  expect_the_plain_result(mode, kExpertFactors[0][choice[0]] + data, layout, static_cast<int>(choice.back()) + 2);
}

INSTANTIATE_TEST_SUITE_P(All, ExpertLayouts,
                         testing::Combine(testing::Values(Mode::cpu, Mode::gpu_float32),
                                          testing::ValuesIn(covering_choices(kExpertFactors))),
                         [](const auto& trial) {
                           return mode_label(std::get<0>(trial.param)) + "_" + std::to_string(trial.index);
                         });

/// A copy of the model in which every token takes every expert, so that no rounding can choose another.
std::filesystem::path with_all_experts_active(const std::filesystem::path& model, const Scratch& scratch) {
  std::filesystem::copy(model, scratch / "model");
  Json whole = read_json_object(model / "config.json");
  Json& config = whole.contains("text_config") ? whole["text_config"] : whole;
  for (const char* chosen : {"num_experts_per_tok", "top_k_experts"}) {
    for (const char* all : {"num_experts", "num_local_experts", "n_routed_experts"}) {
      if (config.contains(chosen) && config.contains(all)) config[chosen] = config[all];
    }
  }
  if (config.contains("n_group")) config["topk_group"] = config["n_group"];
  return scratch.write("model/config.json", whole.dump()).parent_path();
}

class FamilyLayouts : public testing::TestWithParam<std::tuple<Mode, std::string>> {};

TEST_P(FamilyLayouts, EqualThePlainRun) {
  const auto& [mode, family] = GetParam();
  if (const std::string reason = why_not(mode); !reason.empty()) GTEST_SKIP() << reason;
  const Scratch scratch;
  std::filesystem::path folder = golden_path("models", family);
  if (has_experts(family) && mode == Mode::gpu_bf16) folder = with_all_experts_active(folder, scratch);
  const Words model = {"--model_name_or_path", folder, "--dataset_name", "data/standard.jsonl"};
  const Words scattered = {"--zero_stage", "3", "--expert_parallel", "1", "--offload_optimizer", "--wave_tokens", "1"};
  expect_the_plain_result(mode, model, scattered + Words{"--offload_param", "false", "--gradient_checkpointing"}, 3);
  expect_the_plain_result(mode, model + Words{"--use_peft", "--lora_target_modules", "all-linear", "--load_in_4bit"},
                          scattered + Words{"--offload_param", "--activation_offloading", "--piece_tokens", "20"}, 2);
}

INSTANTIATE_TEST_SUITE_P(All, FamilyLayouts, testing::Combine(kModes, testing::ValuesIn(golden_families())),
                         [](const auto& trial) {
                           return mode_label(std::get<0>(trial.param)) + "_" + label_of(std::get<1>(trial.param));
                         });

class SharedState : public testing::TestWithParam<Mode> {};

/// Some pieces are empty, and all are shorter than the convolution. Not in bf16: there one pair's loss moves by 0.03
/// with the pieces' size, on one rank too.
TEST_P(SharedState, CrossesManyLapsOfTinyPieces) {
  if (const std::string reason = why_not(GetParam()); !reason.empty()) GTEST_SKIP() << reason;
  const Words work = {"--model_name_or_path", "families/models/qwen3_5",
                      "--dataset_name",       "data/standard.jsonl",
                      "--global_batch_size",  "1",
                      "--max_length",         "48"};
  for (const char* recomputes : {"true", "false"}) {
    expect_the_plain_result(GetParam(), work,
                            {"--context_parallel", "3", "--piece_tokens", "2", "--gradient_checkpointing", recomputes},
                            3);
  }
}

INSTANTIATE_TEST_SUITE_P(All, SharedState, testing::Values(Mode::cpu, Mode::gpu_float32),
                         [](const auto& trial) { return mode_label(trial.param); });

class Repeats : public testing::TestWithParam<Mode> {};

TEST_P(Repeats, TheSameCommandGivesTheSameBits) {
  if (const std::string reason = why_not(GetParam()); !reason.empty()) GTEST_SKIP() << reason;
  const Scratch scratch;
  for (const char* run : {"a", "b"}) {
    ASSERT_EQ(run_case("full-qwen2", options_for(GetParam()) + Words{"--shuffle", "--output_dir", scratch / run}, 2)
                  .exit_code,
              0);
  }
  EXPECT_TRUE(read_text(scratch / "a/model.safetensors") == read_text(scratch / "b/model.safetensors"));
}

INSTANTIATE_TEST_SUITE_P(Cpu, Repeats, testing::Values(Mode::cpu));
INSTANTIATE_TEST_SUITE_P(GpuBf16, Repeats, testing::Values(Mode::gpu_bf16));

TEST(Layout, DropoutMasksSurviveRanksAndRecomputation) {
  const Scratch scratch;
  const Words lora = {"--use_peft", "--lora_target_modules", "all-linear", "--lora_dropout", "0.3", "--max_steps", "3"};
  const Words dropping = lora + Words{"--disable_dropout", "false"};
  ASSERT_EQ(run_case("full-llama", lora + Words{"--output_dir", scratch / "off"}).exit_code, 0);
  ASSERT_EQ(run_case("full-llama", dropping + Words{"--output_dir", scratch / "on"}).exit_code, 0);
  ASSERT_EQ(
      run_case(
          "full-llama",
          dropping + Words{"--gradient_checkpointing", "--context_parallel", "3", "--output_dir", scratch / "again"}, 3)
          .exit_code,
      0);
  expect_same_steps(scratch / "again", scratch / "on");
  EXPECT_GT(std::abs(series(scratch / "on", "grad_norm")[0] / series(scratch / "off", "grad_norm")[0] - 1), 0.01);
}

TEST(Layout, SeveralChunksInAWaveEqualOne) {
  const Scratch scratch;
  const Words step = {"--global_batch_size", "24", "--max_steps", "2"};
  const Outcome chunked = run_case("full-qwen3", step + Words{"--wave_tokens", "100000", "--activation_offloading",
                                                              "--output_dir", scratch / "chunks"});
  ASSERT_EQ(chunked.exit_code, 0) << chunked.err;
  EXPECT_EQ(chunked.err.find("waves of 1 x"), std::string::npos) << chunked.err;
  ASSERT_EQ(run_case("full-qwen3", step + Words{"--wave_tokens", "1", "--output_dir", scratch / "waves"}).exit_code, 0);
  expect_same_steps(scratch / "chunks", scratch / "waves");
}

/// A golden model's family, wide and deep enough that its gradients outweigh a short pair's activations.
class SavedActivations : public testing::TestWithParam<std::tuple<Mode, std::string>> {
 protected:
  void SetUp() override {
    const auto& [mode, family] = GetParam();
    if (const std::string reason = why_not(mode); !reason.empty()) GTEST_SKIP() << reason;
    Json config = read_json_object(golden_dir() / "models" / family / "config.json");
    config.erase("layer_types");
    config.update({{"num_hidden_layers", 8}, {"intermediate_size", 512}});
    std::filesystem::create_directory(scratch_ / "model");
    scratch_.write("model/config.json", config.dump());
    common_ = options_for(mode) + Words{"--model_name_or_path", scratch_ / "model", "--random_weights"} +
              Words{"--tokenizer_name_or_path", "models/" + family, "--dataset_name", "data/standard.jsonl"} +
              Words{"--max_steps", "3", "--global_batch_size", "6", "--wave_tokens", "1", "--max_length", "48"};
  }

  /// Trains into the folder `name`, and expects `in_plan` in what the run says.
  void train(const std::string& name, const Words& options, const std::string& in_plan, int ranks = 1) {
    ASSERT_TRUE(
        ended(run_case("full-llama", common_ + options + Words{"--output_dir", scratch_ / name}, ranks), 0, in_plan));
  }

  Scratch scratch_;
  Words common_;
};

TEST_P(SavedActivations, InIdleGradientsEqualThoseSavedApart) {
  train("plain", {}, " 0 of 8 layers recomputed, reference");
  train("host", {"--gradient_checkpointing", "--offload_optimizer", "--precompute_ref_log_probs", "false"}, "fewer in");
  train("sharded", {"--gradient_checkpointing", "--zero_stage", "3"}, "fewer in", 2);
  expect_same_steps(scratch_ / "host", scratch_ / "plain");
  expect_same_steps(scratch_ / "sharded", scratch_ / "plain");
}

TEST_P(SavedActivations, UnderSelectiveRecomputeEqualWholeOnes) {
  common_ = common_ + Words{"--use_peft", "--lora_target_modules", "all-linear", "--lora_dropout", "0.3"} +
            Words{"--disable_dropout", "false", "--offload_optimizer", "false", "--offload_param", "false"} +
            Words{"--activation_offloading", "false", "--zero_stage", "0"};
  const auto capped = [](double gib) { return Words{"--gpu_memory_gib", fmt::format("{}", gib)}; };
  double refused = 0, fitting = 2;  // the least memory that fits has no room to save all activations
  while (fitting - refused > 0.0005) {
    const double middle = (refused + fitting) / 2;
    (run_case("full-llama", common_ + capped(middle), 1, "plan").exit_code == 0 ? fitting : refused) = middle;
  }
  train("whole", {}, " 0 of 8 layers recomputed, reference");
  train("selective", capped(fitting), "norms and activations recomputed");
  expect_same_bits(scratch_ / "selective", scratch_ / "whole");
}

const auto kSavingFamilies = testing::Values("qwen3", "gemma3", "olmo2");
INSTANTIATE_TEST_SUITE_P(Cpu, SavedActivations, testing::Combine(testing::Values(Mode::cpu), kSavingFamilies));
INSTANTIATE_TEST_SUITE_P(GpuFloat32, SavedActivations,
                         testing::Combine(testing::Values(Mode::gpu_float32), kSavingFamilies));

TEST(Fp8, IsRefusedWithoutHopper) {
  const Scratch scratch;
  for (const char* flag : {"--fp8", "--fp8=backward"})
    EXPECT_TRUE(ended(run_case("lora-all", {flag, "--device", "cpu", "--output_dir", scratch / "run"}), 2, "Hopper"));
}

TEST(GpuFp8, StartsAtLnTwoAndFollowsBf16) {
  if (const std::string reason = why_not(Mode::gpu_bf16); !reason.empty()) GTEST_SKIP() << reason;
  for (const char* name : {"lora-all", "full-qwen2", "qlora-nf4"}) {
    const Scratch scratch;
    const Words where = options_for(Mode::gpu_bf16);
    const Outcome rounded = run_case(name, where + Words{"--fp8", "--output_dir", scratch / "fp8"});
    if (ended(rounded, 2, "Hopper")) GTEST_SKIP() << rounded.err;
    ASSERT_TRUE(ended(rounded, 0));
    ASSERT_TRUE(ended(run_case(name, where + Words{"--output_dir", scratch / "bf16"}), 0));
    const auto ratio = [&](const char* metric, int step) {
      return series(scratch / "fp8", metric)[step] / series(scratch / "bf16", metric)[step];
    };
    EXPECT_NEAR(series(scratch / "fp8", "loss")[0], std::log(2), 1e-6) << name;
    // Each product is off by 3.8%, and a gradient passes through a dozen or so.
    EXPECT_NEAR(ratio("grad_norm", 0), 1, 0.15) << name;
    EXPECT_NEAR(ratio("loss", 5), 1, 0.15) << name;
  }
}

TEST(GpuFp8, BackwardKeepsTheScoresOfBf16) {
  if (const std::string reason = why_not(Mode::gpu_bf16); !reason.empty()) GTEST_SKIP() << reason;
  for (const char* name : {"lora-all", "full-qwen2"}) {
    const Scratch scratch;
    const Words where = options_for(Mode::gpu_bf16);
    const Outcome rounded = run_case(name, where + Words{"--fp8", "backward", "--output_dir", scratch / "fp8"});
    if (ended(rounded, 2, "Hopper")) GTEST_SKIP() << rounded.err;
    ASSERT_TRUE(ended(rounded, 0));
    ASSERT_TRUE(ended(run_case(name, where + Words{"--output_dir", scratch / "bf16"}), 0));
    const auto ratio = [&](const char* metric, int step) {
      return series(scratch / "fp8", metric)[step] / series(scratch / "bf16", metric)[step];
    };
    for (const char* metric : {"loss", "logps/chosen", "logps/rejected"}) EXPECT_EQ(ratio(metric, 0), 1) << name;
    EXPECT_NE(ratio("grad_norm", 0), 1) << name;
    EXPECT_NEAR(ratio("grad_norm", 0), 1, 0.05) << name;
    EXPECT_NEAR(ratio("loss", 5), 1, 0.05) << name;
  }
}

// Weights that stream from the host are rounded anew for each pass.
TEST(GpuFp8, RoundingTheWeightsOnceAStepChangesNoBit) {
  if (const std::string reason = why_not(Mode::gpu_bf16); !reason.empty()) GTEST_SKIP() << reason;
  const std::pair<const char*, Words> cases[] = {{"lora-all", {"--fp8", "--piece_tokens", "96"}},
                                                 {"lora-all", {"--fp8", "--lora_dropout", "0.1"}},
                                                 {"dora-all", {"--fp8", "--gradient_checkpointing"}},
                                                 {"full-qwen2", {"--fp8"}}};
  for (const auto& [name, more] : cases) {
    const Scratch scratch;
    const Words run =
        options_for(Mode::gpu_bf16) + more + Words{"--wave_tokens", "128", "--precompute_ref_log_probs", "false"};
    const Outcome once = run_case(name, run + Words{"--output_dir", scratch / "once"});
    if (ended(once, 2, "Hopper")) GTEST_SKIP() << once.err;
    ASSERT_TRUE(ended(once, 0, "weights converted once"));
    ASSERT_TRUE(ended(run_case(name, run + Words{"--offload_param", "--output_dir", scratch / "each"}), 0));
    for (const char* metric : {"loss", "logps/chosen"})
      EXPECT_EQ(series(scratch / "once", metric), series(scratch / "each", metric)) << name;
  }
}

TEST(Layout, AMarginOfRoundingAloneIsATie) {
  const Scratch scratch;
  // The reference is scored in other waves than the policy, so their sums round differently.
  const Words run = {"--precompute_ref_log_probs", "--shuffle", "--max_steps", "1", "--output_dir", scratch / "run"};
  ASSERT_TRUE(ended(run_case("full-llama", run, 2), 0));
  EXPECT_EQ(series(scratch / "run", "rewards/accuracies").at(0), 0);
}

}  // namespace
}  // namespace dpo::test
