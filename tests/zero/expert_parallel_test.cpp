// What `expert_parallel` adds to the golden and layout tests.

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "io/hdf5/file.hpp"
#include "io/weights/safetensors.hpp"
#include "tests/support/expectations.hpp"
#include "tests/support/files.hpp"

namespace dpo::test {
namespace {

namespace fs = std::filesystem;

const Words kOnExperts = {"--use_peft", "--lora_r", "3", "--lora_target_parameters", "gate_up_proj", "down_proj"};

Words model(const std::string& name) { return {"--model_name_or_path", golden_path("models", "families/" + name)}; }
Words split(int ranks) { return {"--expert_parallel", std::to_string(ranks)}; }

class ExpertParallel : public testing::TestWithParam<Mode> {
 protected:
  void SetUp() override {
    if (const std::string reason = why_not(GetParam()); !reason.empty()) GTEST_SKIP() << reason;
  }

  Outcome run(const std::string& command, const Words& more, int ranks) const {
    return run_program(Words{command, "--dataset_name", golden_dir() / "families/data/standard.jsonl"} +
                           Words{"--max_samples", "8", "--per_device_train_batch_size", "2"} + options_for(GetParam()) +
                           more,
                       ranks, scratch_.path());
  }
  Outcome train(const std::string& output, const Words& more, int ranks) const {
    return run("train",
               Words{"--output_dir", output, "--max_steps", "3", "--global_batch_size", "4", "--max_length", "48"} +
                   Words{"--learning_rate", "1e-3", "--export_dtype", "float32"} + more,
               ranks);
  }
  /// A golden model with changes to its configuration, and random weights.
  Words random_model(const std::string& name, const Json& changes) const {
    const fs::path golden = model(name).back();
    Json config = read_json_object(golden / "config.json");
    config.update(changes);
    fs::create_directory(scratch_ / name);
    scratch_.write(name + "/config.json", config.dump());
    return {"--model_name_or_path", name, "--random_weights", "--tokenizer_name_or_path", golden};
  }
  void expect_the_plain_result(const std::string& name, const Words& work, int ranks, const Words& layout = {}) const {
    SCOPED_TRACE(name);
    ASSERT_TRUE(ended(train(name + "-plain", work, 1), 0));
    ASSERT_TRUE(ended(train(name + "-split", work + split(ranks) + layout, ranks), 0, "experts split over"));
    for (const char* metric : {"loss", "grad_norm"}) {
      const std::vector<double> wanted = series(scratch_ / (name + "-plain"), metric);
      EXPECT_THAT(series(scratch_ / (name + "-split"), metric),
                  testing::Pointwise(testing::DoubleNear(1e-4 * wanted.at(0)), wanted))
          << metric;
    }
    expect_same_weights(scratch_ / (name + "-split"), scratch_ / (name + "-plain"));
  }

  Scratch scratch_;
};

TEST_P(ExpertParallel, ACheckpointResumesUnderAnyOtherSplit) {
  for (const std::string name : {"qwen3_moe", "gpt_oss"}) {  // a tensor for each expert, and stacks
    SCOPED_TRACE(name);
    const Words work = model(name) + Words{"--save_steps", "1", "--router_aux_loss_coef", "0.01"};
    const auto resume = [&](const std::string& checkpoint) { return Words{"--resume_from_checkpoint", checkpoint}; };
    ASSERT_TRUE(ended(train(name + "-a", work + split(2), 4), 0));
    ASSERT_TRUE(ended(train(name + "-b", work + split(3) + resume(name + "-a/checkpoint-1"), 3), 0));
    ASSERT_TRUE(ended(train(name + "-c", work + resume(name + "-b/checkpoint-2"), 1), 0));
    expect_same_steps(scratch_ / (name + "-c"), scratch_ / (name + "-a"));
    expect_same_weights(scratch_ / (name + "-c"), scratch_ / (name + "-a"));
  }
}

TEST_P(ExpertParallel, QuantizedExpertsHaveTheValuesOfGatheredOnes) {
  // An expert of this stack is a record and a half, so the second rank's first one starts within a record.
  const Words stacked = random_model("granitemoe", {{"intermediate_size", 192}, {"initializer_range", 0.1}});
  expect_the_plain_result("nested", stacked + kOnExperts + Words{"--load_in_4bit", "--use_bnb_nested_quant"}, 2);
  expect_the_plain_result("int8", model("deepseek_v3") + kOnExperts + Words{"--load_in_8bit"}, 2);
  const Json fp8 = {{"initializer_range", 0.2}, {"quantization_config", {{"quant_method", "fp8"}}}};
  expect_the_plain_result("fp8", random_model("qwen3_moe", fp8) + kOnExperts, 3);
}

TEST_P(ExpertParallel, OneRankMayGetEveryTokenAndTheOtherNone) {
  // Among equal scores the first two experts win, which are the first rank's.
  fs::copy(model("mixtral").back(), scratch_ / "model");
  const TensorFiles files = TensorFiles::open_model(model("mixtral").back());
  std::vector<TensorHeader> headers;
  for (const std::string& name : files.names())
    headers.push_back({name, files.find(name)->type, files.find(name)->shape});
  TensorWriter writer(scratch_ / "model", "model", headers, 1 << 30);
  for (const TensorHeader& header : headers) {
    std::vector<std::byte> bytes(header.bytes());
    if (!header.name.ends_with(".gate.weight")) files.read(header.name, 0, bytes);
    writer.append(bytes);
  }
  writer.finish();
  expect_the_plain_result("collapsed", Words{"--model_name_or_path", "model"} + kOnExperts, 2);
  for (const std::string expert : {"000", "001"})
    EXPECT_EQ(read_series(scratch_ / "collapsed-split/metrics.h5", "/expert_load/expert_" + expert).back(), 0.5);
}

TEST_P(ExpertParallel, ServesOtherObjectivesAndReferences) {
  expect_the_plain_result("sft", model("mixtral") + Words{"--objective", "sft"}, 2);
  const Words other = {"--ref_quantization", "nf4"};
  expect_the_plain_result("other", model("mixtral") + other, 2, {"--precompute_ref_log_probs", "true"});
}

TEST_P(ExpertParallel, SamplesWhatOneRankDoes) {
  const Words work = model("qwen3_5_moe") + Words{"--json", "--max_samples", "2", "--max_new_tokens", "6"};
  const std::vector<Json> plain = run("generate", work, 1).json_lines();
  const Outcome outcome = run("generate", work + split(3), 3);  // one rank has no prompt
  ASSERT_TRUE(ended(outcome, 0, "experts split over 3 ranks"));
  const std::vector<Json> shared = outcome.json_lines();
  ASSERT_EQ(plain.size(), 2);
  ASSERT_EQ(shared.size(), 2);
  for (std::size_t i = 0; i < plain.size(); ++i) EXPECT_EQ(shared[i]["completion_ids"], plain[i]["completion_ids"]);
}

INSTANTIATE_TEST_SUITE_P(Cpu, ExpertParallel, testing::Values(Mode::cpu));
INSTANTIATE_TEST_SUITE_P(GpuFloat32, ExpertParallel, testing::Values(Mode::gpu_float32));

class ExpertParallelInAnyType : public ExpertParallel {};

TEST_P(ExpertParallelInAnyType, StartsAtLnTwoAndRepeatsItsBits) {
  for (const char* output : {"a", "b"})
    ASSERT_TRUE(ended(train(output, model("qwen3_moe") + split(2) + Words{"--router_aux_loss_coef", "0"}, 2), 0));
  EXPECT_NEAR(series(scratch_ / "a", "loss").at(0), std::log(2), 1e-6);
  expect_same_bits(scratch_ / "a", scratch_ / "b");
}

INSTANTIATE_TEST_SUITE_P(Cpu, ExpertParallelInAnyType, testing::Values(Mode::cpu));
INSTANTIATE_TEST_SUITE_P(GpuBf16, ExpertParallelInAnyType, testing::Values(Mode::gpu_bf16));

TEST(ExpertParallelOption, IsRefusedWithTheCountsThatWork) {
  const auto plan = [](const Words& more) {
    return run_program(Words{"plan", "--gpus_per_node", "6"} + more, 1, golden_dir());
  };
  EXPECT_TRUE(ended(plan(model("qwen3_moe") + split(4)), 2, "Set it to auto or 1 or 2 or 3 or 6."));
  EXPECT_TRUE(ended(plan(model("mixtral") + split(6)), 2, "5 experts. Set it to auto or 1 or 2 or 3."));
  EXPECT_TRUE(ended(plan(model("granite") + split(2)), 2, "no experts"));
}

}  // namespace
}  // namespace dpo::test
