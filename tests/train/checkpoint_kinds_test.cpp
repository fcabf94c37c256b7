// An adapter's folder as the model, and Qwen-1 written as Qwen2, through the real program.

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "tests/support/files.hpp"
#include "tests/train/expectations.hpp"

namespace dpo::test {
namespace {

/// An adapter whose B is not 0, on the pairs of its golden case.
const Words kFromAdapter = {
    "--model_name_or_path", "cases/lora-continue/adapter", "--dataset_name", "data/implicit.jsonl", "--device", "cpu"};
const Words kWithLora = {"--use_peft", "--lora_r",        "4",    "--lora_target_modules", "q_proj",
                         "down_proj",  "--learning_rate", "0.01", "--max_steps",           "2"};

Outcome scores(const Words& model) {
  return run_case("full-llama", model + Words{"--dataset_name", "data/implicit.jsonl", "--device", "cpu", "--json"}, 1,
                  "eval");
}

void expect_same_scores(const Outcome& got, const Outcome& wanted) {
  const std::vector<Json> pairs = got.json_lines(), others = wanted.json_lines();
  ASSERT_EQ(pairs.size(), 24) << got.err;
  ASSERT_EQ(others.size(), 24) << wanted.err;
  for (std::size_t i = 0; i < pairs.size(); ++i) EXPECT_NEAR(pairs[i]["logp_chosen"], others[i]["logp_chosen"], 3e-3);
}

TEST(AdapterAsModel, ScoresAsPeftDoes) {
  Expectations("lora-continue", Mode::cpu)
      .check_pairs(scores({"--model_name_or_path", "cases/lora-continue/adapter"}), "initial_logps");
}

TEST(AdapterAsModel, TheResultHoldsBothUpdates) {
  const Scratch scratch;
  const Outcome training = run_case("full-llama", kFromAdapter + kWithLora + Words{"--output_dir", scratch / "run"});
  ASSERT_EQ(training.exit_code, 0) << training.err;
  const Json config = read_json_object(scratch / "run/adapter_config.json");
  EXPECT_EQ(config["r"], 12);
  EXPECT_EQ(config["base_model_name_or_path"], std::filesystem::canonical(golden_dir() / "models/llama").string());

  const Outcome trained = scores({"--model_name_or_path", scratch / "run"});
  ASSERT_EQ(run_program({"export", scratch / "run", "--to", scratch / "adapter"}, 1, golden_dir()).exit_code, 0);
  EXPECT_TRUE(read_text(scratch / "adapter/adapter_model.safetensors") ==
              read_text(scratch / "run/adapter_model.safetensors"));
  expect_same_scores(scores({"--adapter_name_or_path", scratch / "adapter"}), trained);
}

TEST(AdapterAsModel, IsMergedBeforeQuantizingOnAnyRanks) {
  const Scratch scratch;
  const Words options =
      kFromAdapter + kWithLora + Words{"--load_in_4bit", "--use_bnb_nested_quant", "--zero_stage", "3"};
  for (const int ranks : {1, 3}) {
    const Outcome training =
        run_case("full-llama", options + Words{"--output_dir", scratch / std::to_string(ranks)}, ranks);
    ASSERT_EQ(training.exit_code, 0) << training.err;
  }
  expect_same_steps(scratch / "1", scratch / "3");
  ASSERT_EQ(run_program({"export", scratch / "3", "--to", scratch / "whole", "--merge", "--export_dtype", "float32"}, 1,
                        golden_dir())
                .exit_code,
            0);
  expect_same_scores(scores({"--model_name_or_path", scratch / "whole"}),
                     scores({"--model_name_or_path", scratch / "3"}));
}

TEST(AdapterAsModel, RefusesABaseThatCannotTakeIt) {
  const std::vector<std::pair<Json, std::string>> cases{{nullptr, "base is unknown"},
                                                        {"./gone", "base_model_name_or_path names cannot be used"},
                                                        {"cases/lora-all/adapter", "is an adapter too"},
                                                        {"models/llama-bnb-nf4", "stored quantized"}};
  for (const auto& [base, words] : cases) {
    const Scratch scratch;
    scratch.write("adapter_config.json", Json{{"peft_type", "LORA"}, {"base_model_name_or_path", base}}.dump());
    const Outcome outcome = scores({"--model_name_or_path", scratch.path()});
    EXPECT_EQ(outcome.exit_code, 2);
    EXPECT_NE(outcome.err.find(words), std::string::npos) << outcome.err;
  }
}

TEST(Qwen1, ExportsAsQwen2) {
  const Scratch scratch;
  const Outcome training = run_case("full-qwen1", {"--device", "cpu", "--output_dir", scratch / "run"});
  ASSERT_EQ(training.exit_code, 0) << training.err;
  const Outcome written =
      run_program({"export", scratch / "run", "--to", scratch / "qwen2", "--as_qwen2"}, 1, golden_dir());
  ASSERT_EQ(written.exit_code, 0) << written.err;
  EXPECT_EQ(read_json_object(scratch / "qwen2/config.json")["model_type"], "qwen2");
  EXPECT_FALSE(std::filesystem::exists(scratch / "qwen2/qwen.tiktoken"));
  Expectations("full-qwen1", Mode::cpu)
      .check_pairs(
          run_case("full-qwen1", {"--device", "cpu", "--json", "--model_name_or_path", scratch / "qwen2"}, 1, "eval"),
          "final_logps");
}

}  // namespace
}  // namespace dpo::test
