// The embedding and the head in slices of the vocabulary, through the real program.

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "tests/support/runs.hpp"

namespace dpo::test {
namespace {

/// The golden models' 563 ids make five slices of 128 rows, of which the last has 51.
const Words kSliced = {"--zero_stage", "3", "--vocabulary_slices", "5"};

/// Untied and tied; copies of either table and of both; a following and a separate reference; capped and scaled logits;
/// no norm after the embedding; a per-layer embedding.
std::vector<std::string> cases() {
  if (std::getenv("DPO_HPC_ALL_RANK_COUNTS") != nullptr) return golden_names("cases");
  return {"full-llama",
          "full-gemma3",
          "lora-copies",
          "lora-copies-head",
          "lora-copies-tied",
          "sync-ref",
          "ref-separate",
          "weighting",
          "full-olmo2",
          "families/full-gemma2",
          "families/full-granite",
          "families/full-gemma4_e",
          "families/lora-gemma4_e"};
}

class GoldenInSlices : public Runs, public testing::WithParamInterface<std::tuple<std::string, Mode>> {};

TEST_P(GoldenInSlices, MatchesTrl) {
  const auto& [name, mode] = GetParam();
  if (const std::string reason = why_not(mode); !reason.empty()) GTEST_SKIP() << reason;
  if (has_experts(name) && mode == Mode::gpu_bf16) GTEST_SKIP() << "in bf16, a rounding may choose another expert";
  const Words where = options_for(mode) + kSliced;
  ASSERT_TRUE(ended(train(name, where, 2), 0, " slices"));
  Expectations expectations(name, mode);
  expectations.take_side_of(run_);
  expectations.check_steps(run_);
  expectations.check_pairs(run_case(name, where + Words{"--json", "--model_name_or_path", run_}, 1, "eval"),
                           "final_logps");
}

auto trials(Mode mode) { return testing::Combine(testing::ValuesIn(cases()), testing::Values(mode)); }
std::string label(const testing::TestParamInfo<GoldenInSlices::ParamType>& info) {
  return label_of(std::get<0>(info.param));
}
INSTANTIATE_TEST_SUITE_P(Cpu, GoldenInSlices, trials(Mode::cpu), label);
INSTANTIATE_TEST_SUITE_P(GpuFloat32, GoldenInSlices, trials(Mode::gpu_float32), label);
INSTANTIATE_TEST_SUITE_P(GpuBf16, GoldenInSlices, trials(Mode::gpu_bf16), label);

using Slices = Runs;

TEST_F(Slices, ACheckpointResumesUnderAnyOthers) {
  const auto version_of = [&](const char* checkpoint) {
    return read_json_object(run_ / checkpoint / "manifest.json").at("format_version");
  };
  ASSERT_TRUE(ended(train("sync-ref", stop_after(1), 2), 75));
  EXPECT_EQ(version_of("checkpoint-1"), 2);
  ASSERT_TRUE(ended(train("sync-ref", stop_after(1) + kSliced, 3), 75, "resumed after step 1"));
  EXPECT_EQ(version_of("checkpoint-2"), 3);
  ASSERT_TRUE(
      ended(train("sync-ref", stop_after(1) + Words{"--vocabulary_slices", "2"}, 2), 75, "resumed after step 2"));
  ASSERT_TRUE(ended(train("sync-ref", stop_after(1) + kSliced), 75, "resumed after step 3"));
  EXPECT_EQ(version_of("checkpoint-4"), 2);  // one shard has each tensor whole
  ASSERT_TRUE(ended(train("sync-ref", {}), 0, "resumed after step 4"));
  Expectations("sync-ref", Mode::cpu).check_steps(run_);
}

TEST_F(Slices, ACheckpointExportsAsTheResultThatItBecame) {
  ASSERT_TRUE(ended(train("full-llama", kSliced + Words{"--max_steps", "2", "--save_steps", "1"}, 3), 0));
  ASSERT_TRUE(ended(export_from(run_ / "checkpoint-2", {"--export_dtype", "float32"}), 0));
  expect_same_weights(run_, exported_);
}

TEST_F(Slices, OfRandomWeightsEqualTheWhole) {
  const Words random = {"--model_name_or_path", golden_path("models", "families/gemma4_e"), "--random_weights",
                        "--max_steps", "2"};
  ASSERT_TRUE(ended(train_other("full-gemma3", random), 0));
  ASSERT_TRUE(
      ended(train("full-gemma3",
                  random + kSliced + Words{"--offload_param", "--offload_optimizer", "--gradient_checkpointing"}, 2),
            0));
  expect_same_steps(run_, other_);
  expect_same_weights(run_, other_);
}

}  // namespace
}  // namespace dpo::test
