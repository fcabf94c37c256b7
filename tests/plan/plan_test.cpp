// What `plan` says, through the real program.

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "tests/support/expectations.hpp"
#include "tests/support/files.hpp"

namespace dpo::test {
namespace {

TEST(Plan, ARefusalComesFirstAndItsAdviceFits) {
  const Scratch scratch;
  const Words capped = {"--gpu_memory_gib", "0.012", "--output_dir", scratch / "run", "--max_steps", "1"};
  const Outcome refused =
      run_case("full-llama", capped + Words{"--offload_optimizer", "false", "--gradient_checkpointing", "auto"});
  ASSERT_EQ(refused.exit_code, 2) << refused.err;
  EXPECT_FALSE(std::filesystem::exists(scratch / "run"));
  ASSERT_NE(refused.err.find("It fits with offload_optimizer: true"), std::string::npos) << refused.err;
  const Outcome advised =
      run_case("full-llama", capped + Words{"--offload_optimizer", "true", "--gradient_checkpointing", "auto"});
  EXPECT_EQ(advised.exit_code, 0) << advised.err;
}

TEST(Plan, IsTheSameFromItsResolvedOptions) {
  const Scratch scratch;
  scratch.write("config.json", R"({"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192,
    "num_hidden_layers": 24, "num_attention_heads": 32, "vocab_size": 49152, "tie_word_embeddings": true})");
  for (int gib = 16; gib <= 64; gib += 8) {
    const Words asked =
        Words{"plan", "--model_name_or_path", scratch.path(), "--max_length", "2048"} +
        Words{"--global_batch_size", "64", "--gpus_per_node", "2", "--gpu_memory_gib", std::to_string(gib)};
    const Json options = run_program(asked + Words{"--json"}, 1, scratch.path()).json_lines().at(0).at("options");
    Words fixed = asked;
    for (const std::string name : {"zero_stage", "offload_param", "offload_optimizer", "activation_offloading",
                                   "gradient_checkpointing", "precompute_ref_log_probs"}) {
      if (!options.at(name).is_string()) fixed.push_back("--" + name + "=" + options.at(name).dump());
    }
    EXPECT_EQ(run_program(fixed, 1, scratch.path()).out, run_program(asked, 1, scratch.path()).out);
  }
}

constexpr const char* kLlama70B = R"({"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672,
    "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256,
    "max_position_embeddings": 131072, "dtype": "bfloat16"})";

TEST(Plan, FitsAPairOf128000TokensFor70BOnEightGpus) {
  const Scratch scratch;
  scratch.write("config.json", kLlama70B);
  const Words asked = Words{"plan", "--model_name_or_path", scratch.path(), "--use_peft", "--gpus_per_node", "8"} +
                      Words{"--lora_target_modules",
                            "all-linear",
                            "--global_batch_size",
                            "1",
                            "--max_length",
                            "131072",
                            "--lengths",
                            scratch.write("pair.csv", "prompt,chosen,rejected\n128000,1500,1200\n")};
  const Outcome plan = run_program(asked, 1, scratch.path());
  EXPECT_TRUE(ended(plan, 0));
  EXPECT_NE(plan.out.find("shared by 8 ranks"), std::string::npos) << plan.out;
}

TEST(Plan, AnswersForHardwareThatIsNotHere) {
  const Scratch scratch;
  scratch.write("config.json", kLlama70B);
  const Words model = {"plan", "--json",         "--model_name_or_path", scratch.path(), "--gpu_memory_gib",
                       "80",   "--gpus_per_node"};
  const Outcome alone = run_program(model + Words{"1"}, 1, scratch.path());
  EXPECT_EQ(alone.exit_code, 2);
  EXPECT_EQ(alone.json_lines().at(0).at("fits"), false);

  const Outcome cluster = run_program(model + Words{"8", "--nodes", "2", "--zero_stage", "3"}, 1, scratch.path());
  ASSERT_EQ(cluster.exit_code, 0) << cluster.err;
  const Json plan = cluster.json_lines().at(0);
  constexpr double kShare = 70.554e9 / 16;
  EXPECT_NEAR(plan.at("parts").at("weights").get<double>() / kShare, 2, 0.01);
  EXPECT_NEAR(plan.at("parts").at("optimizer").get<double>() / kShare, 12, 0.06);
  EXPECT_LE(plan.at("gpu_bytes").get<double>(), 80.0 * (1 << 30));
  EXPECT_EQ(plan.at("options").at("zero_stage"), 3);

  const Words saving = {"8",   "--nodes",        "4",      "--max_steps",
                        "100", "--save_steps",   "10",     "--save_total_limit",
                        "2",   "--export_dtype", "float32"};
  const Json disk = run_program(model + saving, 1, scratch.path()).json_lines().at(0).at("disk_bytes");
  EXPECT_NEAR(disk.get<double>() / (16 * kShare), 4 + 3 * 12, 0.1);
}

TEST(Plan, TakesTheVocabularyInSlicesWhereMemoryIsShort) {
  const Scratch scratch;  // the shape of Qwen-14B
  scratch.write("config.json", R"({"model_type": "qwen2", "hidden_size": 5120, "intermediate_size": 13696,
    "num_hidden_layers": 40, "num_attention_heads": 40, "num_key_value_heads": 40, "vocab_size": 152064,
    "tie_word_embeddings": false, "dtype": "bfloat16"})");
  const auto plan = [&](const Words& more) {
    return run_program(
        Words{"plan", "--model_name_or_path", scratch.path(), "--max_length", "4096", "--zero_stage", "3"} +
            Words{"--offload_optimizer", "--gradient_checkpointing", "--global_batch_size", "128", "--gpus_per_node",
                  "8"} +
            more,
        1, scratch.path());
  };
  const Outcome small = plan({"--gpu_memory_gib", "8"}), ample = plan({});
  EXPECT_TRUE(ended(small, 0));
  EXPECT_NE(small.out.find("the vocabulary in 19 slices"), std::string::npos) << small.out;
  EXPECT_TRUE(ended(ample, 0));
  EXPECT_EQ(ample.out.find("slices"), std::string::npos) << ample.out;
  EXPECT_TRUE(ended(plan({"--gpu_memory_gib", "8", "--vocabulary_slices", "1"}), 2, "with vocabulary_slices: auto"));
}

class Estimate : public testing::Test {
 protected:
  /// A folder with the config.json of Mistral 7B, and `changes` to it.
  [[nodiscard]] std::string model(const std::string& name, const Json& changes = Json::object()) const {
    Json config = {{"model_type", "mistral"}, {"dtype", "bfloat16"}};
    config.update(changes);
    std::filesystem::create_directory(scratch_ / name);
    return scratch_.write(name + "/config.json", config.dump()).parent_path();
  }
  [[nodiscard]] Outcome plan(const std::string& folder, const Words& more) const {
    const Words common = {"plan", "--model_name_or_path", folder, "--use_peft", "--global_batch_size", "8"};
    return run_program(common + Words{"--gpus_per_node", "8"} + more, 1, scratch_.path());
  }
  [[nodiscard]] double speed(const std::string& folder, const Words& more) const {
    return plan(folder, more + Words{"--json"}).json_lines().at(0).at("tokens_per_s");
  }

  Scratch scratch_;
};

TEST_F(Estimate, GpusWithNoPairMakeItNoFaster) {
  const std::string folder = model("policy");
  EXPECT_LE(speed(folder, {"--nodes", "16"}), 1.001 * speed(folder, {"--nodes", "1"}));
  EXPECT_NE(plan(folder, {"--nodes", "16"}).out.find("120 of the 128 ranks have none"), std::string::npos);
}

TEST_F(Estimate, AGroupThatStaysTogetherKeepsOneGpuBusy) {
  const std::string folder = model("policy");
  const Words group = {"--objective", "kto", "--per_device_train_batch_size", "8"};
  const Words whole = group + Words{"--context_parallel", "1"};
  EXPECT_LE(speed(folder, whole), 1.01 * speed(folder, whole + Words{"--gpus_per_node", "1"}));
  EXPECT_NE(plan(folder, whole).out.find("so 7 of the 8 ranks have none"), std::string::npos);
  EXPECT_GT(speed(folder, group), 1.5 * speed(folder, whole));
}

TEST_F(Estimate, ASmallerReferenceAndAWindowSaveTheirWork) {
  const std::string policy = model("policy");
  const Words reference = {"--precompute_ref_log_probs", "false", "--ref_model_name_or_path"};
  EXPECT_GT(speed(policy, reference + Words{model("small", {{"num_hidden_layers", 4}})}),
            1.2 * speed(policy, reference + Words{model("same")}));
  const Words long_pairs = {"--max_length", "32768"};
  EXPECT_GT(speed(policy, long_pairs), 1.2 * speed(model("whole", {{"sliding_window", nullptr}}), long_pairs));
}

TEST_F(Estimate, SequencesBeyondTheModelsPositionsAreWarnedOf) {
  const std::string folder = model("policy", {{"max_position_embeddings", 4096}});
  EXPECT_NE(plan(folder, {"--max_length", "6004"}).out.find("max_length: 4096"), std::string::npos);
  EXPECT_EQ(plan(folder, {"--max_length", "4096"}).out.find("warning"), std::string::npos);
}

TEST_F(Estimate, TakesNoMemoryInProportionToMaxLength) {
  const Words arguments = {"plan", "--model_name_or_path", model("policy"), "--max_length", "1000000000"};
  const Words limited = {"bash", "-c", R"(ulimit -d 2000000 && exec "$@")", "limited"};
  EXPECT_TRUE(ended(Running(arguments, 1, scratch_.path(), limited).wait(), 2, "max_length"));
}

TEST_F(Estimate, ALongPairGoesInPiecesOrOnSeveralRanks) {
  const Words pair = {"--max_length", "65536", "--max_steps", "1", "--global_batch_size", "1"};
  const std::string folder = model("policy", {{"sliding_window", nullptr}});
  const Outcome small = plan(folder, pair + Words{"--gpus_per_node", "1", "--gpu_memory_gib", "24", "--load_in_4bit"});
  EXPECT_NE(small.out.find("longer sequences in pieces,"), std::string::npos) << small.out << small.err;
  EXPECT_NE(small.out.find("attention's output saved in 32"), std::string::npos) << small.out;
  const Outcome shared = plan(folder, pair);
  EXPECT_NE(shared.out.find("shared by 8 ranks"), std::string::npos) << shared.out << shared.err;
  EXPECT_EQ(shared.out.find("have none"), std::string::npos) << shared.out;
  EXPECT_TRUE(ended(plan(folder, pair + Words{"--context_parallel", "3"}), 2, "context_parallel: auto"));
}

TEST_F(Estimate, OneLongPairAmongShortOnesIsShared) {
  std::string lengths = "prompt,chosen,rejected\n30000,500,500\n";
  for (int pair = 1; pair < 64; ++pair) lengths += "300,300,300\n";
  const Words mixed = {
      "--lengths", scratch_.write("mixed.csv", lengths), "--max_length", "32768", "--global_batch_size", "64"};
  const std::string folder = model("policy", {{"sliding_window", nullptr}});
  EXPECT_NE(plan(folder, mixed).out.find("shared by"), std::string::npos);
  const auto speed = [&](const Words& more) {
    return plan(folder, mixed + more + Words{"--json"}).json_lines().at(0).at("tokens_per_s").get<double>();
  };
  EXPECT_GT(speed({}), 2 * speed({"--context_parallel", "1"}));
}

TEST(Plan, CountsTheSamplesOfEvaluation) {
  const Words sampling = {"--eval_dataset_name", "data/standard.jsonl",
                          "--eval_strategy",     "epoch",
                          "--max_new_tokens",    "2000",
                          "--eval_samples",      "4"};
  const Outcome planned = run_case("lora-qv", sampling, 1, "plan");
  EXPECT_NE(planned.out.find("samples 4 at a time"), std::string::npos) << planned.out << planned.err;
}

TEST(Plan, TakesEveryPublishedModel) {
  const std::filesystem::path configs = public_dir() / "model-configs";
  if (!exists(configs)) GTEST_SKIP() << "needs published configs in " << configs;
  for (const auto& entry : std::filesystem::directory_iterator(configs)) {
    if (entry.path().filename() == "DeepSeek-V3" || entry.path().filename() == "Qwen3-235B-A22B")
      continue;  // see below
    const Outcome planned =
        run_program({"plan", "--model_name_or_path", entry.path(), "--use_peft", "--gpus_per_node", "8"}, 1, configs);
    EXPECT_TRUE(ended(planned, 0)) << entry.path();
  }
}

TEST(Plan, FitsMixturesOfExperts) {
  const std::filesystem::path configs = public_dir() / "model-configs";
  if (!exists(configs)) GTEST_SKIP() << "needs published configs in " << configs;
  const Words small = {"--config", source_dir() / "configs/qwen3-30b-a3b-qlora.yaml"};
  const std::vector<std::pair<std::string, Words>> cases = {
      {"Qwen3-30B-A3B", small},
      {"Qwen3.5-35B-A3B", small + Words{"--lora_target_parameters", "gate_up_proj", "down_proj"}},
      {"gpt-oss-20b", small + Words{"--load_in_4bit", "false"}},
      {"Qwen3-235B-A22B", small + Words{"--gpu", "h100", "--gpus_per_node", "4"}},
      {"Qwen3-235B-A22B", {"--config", source_dir() / "configs/qwen3-235b-a22b-full.yaml"}},
      {"DeepSeek-V3",
       small + Words{"--load_in_4bit", "false", "--gpu", "h100", "--nodes", "2", "--gpus_per_node", "8"}}};
  for (const auto& [model, options] : cases) {
    const Outcome planned = run_program(Words{"plan"} + options + Words{"--model_name_or_path", model}, 1, configs);
    EXPECT_TRUE(ended(planned, 0)) << model;
  }
}

}  // namespace
}  // namespace dpo::test
