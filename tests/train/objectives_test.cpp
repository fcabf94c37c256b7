// SFT, KTO, reward models and udpo, through the real program, against what TRL computed.

#include <gmock/gmock.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "io/hdf5/file.hpp"
#include "tests/support/runs.hpp"

namespace dpo::test {
namespace {

using ::testing::HasSubstr;

fs::path set_dir() { return golden_dir() / "objectives"; }

/// Runs the cases from a folder in which their paths hold.
class Objectives : public testing::Test {
 protected:
  Objectives() {
    fs::create_directory(home_);
    fs::create_directory_symlink(golden_dir(), scratch_ / "golden");
    for (const char* folder : {"cases", "data", "models"})
      fs::create_directory_symlink(set_dir() / folder, home_ / folder);
  }

  [[nodiscard]] Outcome run(const std::string& command, const std::string& name, const Words& more,
                            int ranks = 1) const {
    return run_program(case_arguments(name, more + Words{"--token_boundary", "lossless"}, command), ranks, home_);
  }
  [[nodiscard]] Outcome plainly(const Words& arguments) const { return run_program(arguments, 1, home_); }

  Scratch scratch_;
  fs::path home_ = scratch_ / "objectives", run_ = home_ / "run", other_ = home_ / "other";
};

class Expected {
 public:
  explicit Expected(const std::string& name)
      : record_(read_json_object(set_dir() / "cases" / name / "expected.json")),
        objective_(name.starts_with("udpo") ? "dpo" : name.substr(0, name.find('-'))) {}

  void check_steps(const fs::path& run) const {
    const Json& steps = record_["steps"];
    ASSERT_EQ(series(run, "step").size(), steps.size());
    std::set<std::string> names;
    for (const Json& step : steps) {
      for (const auto& item : step.items()) names.insert(item.key());
    }
    for (const std::string& name : names) {
      // DPO's are means over the step, and TRL's over its micro-batches.
      const Json& by_batch = record_["micro_batch_dependent_metrics"];
      if (objective_ == "dpo" && std::find(by_batch.begin(), by_batch.end(), name) != by_batch.end()) continue;
      const std::vector<double> got = series(run, name);
      for (std::size_t step = 0; step < steps.size(); ++step) {
        SCOPED_TRACE(name + " of step " + std::to_string(step + 1));
        if (!steps[step].contains(name)) {
          EXPECT_TRUE(std::isnan(got[step]));
          continue;
        }
        const double wanted = steps[step][name];
        EXPECT_NEAR(got[step], wanted, tolerance_of(name, wanted));
      }
    }
  }

  /// `when` is "initial" or "final".
  void check_rows(const Outcome& evaluation, const std::string& when) const {
    ASSERT_EQ(evaluation.exit_code, 0) << evaluation.err;
    const std::vector<Json> rows = evaluation.json_lines();
    const std::string figure = objective_ == "reward" ? "score" : "logp";
    for (const auto& side : record_.at(when + "_" + figure + "s").items()) {
      if (side.key() == "kl") continue;
      ASSERT_EQ(rows.size(), side.value().size());
      const std::string field = side.key() == "text" ? figure : figure + "_" + side.key();
      for (std::size_t i = 0; i < rows.size(); ++i)
        EXPECT_NEAR(rows[i].at(field).get<double>(), side.value()[i].get<double>(), tolerance("rows")) << when << i;
    }
  }

 private:
  [[nodiscard]] double tolerance(const std::string& kind) const { return tolerances_["float32"][objective_].at(kind); }
  [[nodiscard]] double tolerance_of(const std::string& metric, double wanted) const {
    if (metric == "aux_loss") return tolerance_of("loss", wanted);
    if (metric == "loss" || metric == "grad_norm") return tolerance(metric) * std::max(1.0, std::abs(wanted));
    for (const auto& kind : tolerances_["metrics"].items()) {
      if (std::find(kind.value().begin(), kind.value().end(), metric) != kind.value().end())
        return tolerance(kind.key());
    }
    return metric == "num_tokens" ? 0 : 1e-6 * wanted;
  }

  Json record_, tolerances_ = read_json_object(set_dir() / "tolerances.json");
  std::string objective_;
};

using Trial = std::tuple<std::string, int, Mode>;

auto trials(Mode mode) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(set_dir() / "cases")) names.insert(entry.path().filename());
  return testing::Combine(testing::ValuesIn(names), testing::Values(1, 3), testing::Values(mode));
}

std::string trial_label(const testing::TestParamInfo<Trial>& info) {
  return label_of(std::get<0>(info.param) + "_on_" + std::to_string(std::get<1>(info.param)));
}

class GoldenObjective : public Objectives, public testing::WithParamInterface<Trial> {};

TEST_P(GoldenObjective, MatchesTrl) {
  const auto& [name, ranks, mode] = GetParam();
  if (const std::string reason = why_not(mode); !reason.empty()) GTEST_SKIP() << reason;
  const Words where = options_for(mode);
  ASSERT_TRUE(ended(run("train", name, where + Words{"--output_dir", "run"}, ranks), 0));
  const Expected expected(name);
  expected.check_steps(run_);
  expected.check_rows(run("eval", name, where + Words{"--json", "--model_name_or_path", "run"}), "final");
  if (ranks == 1) expected.check_rows(run("eval", name, where + Words{"--json"}), "initial");
}

INSTANTIATE_TEST_SUITE_P(Cpu, GoldenObjective, trials(Mode::cpu), trial_label);
INSTANTIATE_TEST_SUITE_P(GpuFloat32, GoldenObjective, trials(Mode::gpu_float32), trial_label);

class SharedSequences : public Objectives, public testing::WithParamInterface<Trial> {};

TEST_P(SharedSequences, MatchTrl) {
  const auto& [name, ranks, mode] = GetParam();
  if (const std::string reason = why_not(mode); !reason.empty()) GTEST_SKIP() << reason;
  const Words layout = {"--context_parallel", std::to_string(ranks), "--zero_stage", ranks == 3 ? "3" : "1"};
  ASSERT_TRUE(
      ended(run("train", name, options_for(mode) + layout + Words{"--output_dir", "run"}, ranks), 0, "shared by"));
  Expected(name).check_steps(run_);
}

auto shared_trials(Mode mode) {
  return testing::Values(Trial{"sft-assistant", 3, mode}, Trial{"kto-chat", 2, mode},
                         Trial{"reward-margin-center", 3, mode}, Trial{"udpo-high", 2, mode});
}

INSTANTIATE_TEST_SUITE_P(Cpu, SharedSequences, shared_trials(Mode::cpu), trial_label);
INSTANTIATE_TEST_SUITE_P(GpuFloat32, SharedSequences, shared_trials(Mode::gpu_float32), trial_label);

class EachObjective : public Objectives, public testing::WithParamInterface<std::string> {};

TEST_P(EachObjective, ResumesOnOtherRanksUnderZero3AndOffload) {
  ASSERT_TRUE(
      ended(run("train", GetParam(), Words{"--output_dir", "run", "--wave_tokens", "600"} + stop_after(3)), 75));
  const Words layout = {"--zero_stage",
                        "3",
                        "--offload_optimizer",
                        "--offload_param",
                        "--gradient_checkpointing",
                        "--precompute_ref_log_probs",
                        "--vocabulary_slices=4"};
  ASSERT_TRUE(ended(run("train", GetParam(), Words{"--output_dir", "run"} + layout, 2), 0, "resumed after step 3"));
  Expected(GetParam()).check_steps(run_);
  const Outcome report = plainly({"report", "run", "--json"});
  ASSERT_TRUE(ended(report, 0));
  EXPECT_TRUE(GetParam().starts_with(Json::parse(report.out)["summary"]["objective"].get<std::string>()));
}

TEST_P(EachObjective, TrainsAnAdapterOnFourBitsAndMergesIt) {
  ASSERT_TRUE(ended(run("train", GetParam(),
                        {"--output_dir", "run", "--use_peft", "--load_in_4bit", "--lora_dropout", "0", "--max_steps",
                         "2", "--learning_rate", "0.01"}),
                    0));
  ASSERT_TRUE(ended(plainly({"export", "run", "--merge", "--to", "other"}), 0));
  const auto scores = [&](const char* model) {
    return run("eval", GetParam(), {"--json", "--model_name_or_path", model}).json_lines();
  };
  const std::vector<Json> trained = scores("run"), merged = scores("other");
  ASSERT_EQ(trained.size(), 24);
  ASSERT_EQ(merged.size(), 24);
  for (std::size_t i = 0; i < merged.size(); ++i) EXPECT_NEAR(merged[i].front(), trained[i].front(), 2e-3) << i;
}

INSTANTIATE_TEST_SUITE_P(Cpu, EachObjective, testing::Values("sft-assistant", "kto-weights", "reward-margin"),
                         [](const auto& named) { return label_of(named.param); });

TEST_F(Objectives, AnAdapterGoesFromSftToDpoAndToARewardModel) {
  const auto train = [&](const char* objective, const char* model, const char* to, const Words& more) {
    return plainly(Words{"--objective", objective, "--model_name_or_path", model, "--output_dir", to, "--dataset_name",
                         "data/pairs-chat.jsonl", "--max_steps", "2", "--learning_rate", "0.001", "--device", "cpu"} +
                   more);
  };
  const auto score = [&](const char* model, const Words& more) {
    return plainly(Words{"eval", "--json", "--model_name_or_path", model, "--device", "cpu"} + more).json_lines().at(0);
  };
  ASSERT_TRUE(
      ended(train("sft", "../golden/models/qwen2", "sft", {"--use_peft", "--lora_modules_to_save", "lm_head"}), 0));
  ASSERT_TRUE(ended(train("dpo", "sft", "dpo", {"--use_peft"}), 0));
  EXPECT_NEAR(score("dpo", {})["ref_logp_chosen"], score("sft", {})["logp"], 1e-3);

  ASSERT_TRUE(ended(train("reward", "sft", "reward", {"--use_peft"}), 0, "a new score head is drawn from the seed"));
  EXPECT_EQ(read_json_object(home_ / "reward/adapter_config.json")["task_type"], "SEQ_CLS");
  ASSERT_TRUE(ended(train("reward", "reward", "again", {"--learning_rate", "0", "--export_dtype", "float32"}), 0));
  const double trained = score("reward", {})["score_chosen"];
  EXPECT_NEAR(score("again", {})["score_chosen"], trained, 1e-4);
  EXPECT_THAT(read_text(home_ / "again/README.md"), HasSubstr("trained as a reward model on 24 pairs"));

  for (const char* model : {"sft", "reward"}) {
    const Outcome sampled = plainly(
        {"generate", "--model_name_or_path", model, "--prompt", "Hi", "--max_new_tokens", "2", "--device", "cpu"});
    EXPECT_TRUE(model[0] == 's' ? ended(sampled, 0) : ended(sampled, 2, "writes none"));
  }
  const Words singles = {"--dataset_name", "data/completion-chat.jsonl"};
  EXPECT_NEAR(score("reward", singles)["score"], trained, 1e-4);
  EXPECT_TRUE(ended(train("reward", "reward", "run", singles), 2, "a reward model is trained on pairs"));
  for (const char* model : {"reward", "again"})
    EXPECT_TRUE(ended(train("dpo", model, "run", {}), 2, "Set objective: reward"));
}

TEST_F(Objectives, DftWeighsEachTokenByItsProbability) {
  std::string rows;
  const Words tails = {"", " It is so.", " Look at the door."};
  for (int row = 0; row < 8; ++row)
    rows += Json{{"prompt", "Q" + std::to_string(row) + ":"}, {"completion", " I am glad to help." + tails[row % 3]}}
                .dump() +
            "\n";
  ASSERT_TRUE(ended(run("train", "sft-text",
                        {"--dataset_name", scratch_.write("rows.jsonl", rows), "--loss_type", "dft", "--max_steps", "1",
                         "--output_dir", "run"}),
                    0));
  // TRL's formula on Transformers' logits, differentiated by PyTorch.
  EXPECT_NEAR(series(run_, "loss")[0], 0.01726573, 1e-6);
  EXPECT_NEAR(series(run_, "grad_norm")[0], 0.3867669, 1e-5);
}

TEST_F(Objectives, ANewHeadIsTheSameOnAnyRanks) {
  const Words more = {"--model_name_or_path", "../golden/models/gemma3", "--max_steps", "2", "--zero_stage", "3",
                      "--output_dir"};
  ASSERT_TRUE(ended(run("train", "reward-chat", more + Words{"run"}), 0));
  ASSERT_TRUE(ended(run("train", "reward-chat", more + Words{"other"}, 2), 0));
  EXPECT_THAT(series(run_, "loss"), testing::Pointwise(testing::DoubleNear(1e-5), series(other_, "loss")));
  EXPECT_GT(series(run_, "max_reward")[0], series(run_, "min_reward")[0]);
}

TEST_F(Objectives, WarnsWhereTheEndOfATurnCannotBeLearned) {
  const fs::path base = scratch_.copy_model("qwen2");
  scratch_.write(fs::relative(base / "generation_config.json", scratch_.path()).string(), "{}");
  for (const char* name : {"config.json", "tokenizer_config.json"}) {
    Json config = read_json_object(base / name);
    config.erase("eos_token_id");
    config["eos_token"] = "<|endoftext|>";
    write_atomically(base / name, config.dump());
  }
  const Words lora = {"--model_name_or_path", base, "--use_peft", "--max_steps", "1", "--output_dir"};
  EXPECT_TRUE(ended(run("train", "sft-assistant", lora + Words{"run"}), 0,
                    "Set lora_modules_to_save: [embed_tokens, lm_head]"));
  const fs::path instruct = golden_dir() / "models/qwen2";
  for (const char* command : {"inspect", "plan", "train"}) {
    SCOPED_TRACE(command);
    const Words borrowing = {"borrowed", "--tokenizer_name_or_path", instruct};
    EXPECT_TRUE(ended(run(command, "sft-assistant", lora + borrowing), 0, "cannot learn to end"));
    for (const Words& sound : {Words{"other", "--lora_modules_to_save", "embed_tokens", "lm_head"},
                               Words{"instruct", "--model_name_or_path", instruct}}) {
      const Outcome outcome = run(command, "sft-assistant", lora + sound);
      EXPECT_TRUE(ended(outcome, 0));
      EXPECT_THAT(outcome.err, testing::Not(HasSubstr("cannot learn to end")));
    }
  }
}

TEST_F(Objectives, RefusesOptionsOfAnotherObjective) {
  EXPECT_TRUE(ended(run("train", "sft-text", {"--loss_type", "ipo"}), 2, "or loss_type: nll"));
  EXPECT_TRUE(ended(run("train", "kto-chat", {"--per_device_train_batch_size", "1"}), 2, "apo_zero_unpaired"));
  EXPECT_TRUE(ended(run("reference", "reward-chat", {}), 2, "has no reference to score"));
  EXPECT_TRUE(ended(run("train", "udpo-low", {"--label_smoothing", "0.5"}), 2, "below 0.5"));
  EXPECT_TRUE(ended(run("inspect", "sft-text", {"--packing", "true"}), 0, "as many rows as fill its sequences"));
  EXPECT_TRUE(ended(run("inspect", "sft-text", {"--packing_strategy", "wrapped"}), 2, "no row is split"));
}

}  // namespace
}  // namespace dpo::test
