// AdamW with its state on the host, through the real program.

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "tests/support/expectations.hpp"
#include "tests/support/files.hpp"

namespace dpo::test {
namespace {

class HostUpdates : public testing::TestWithParam<Mode> {};

/// The embedding takes two slices, too large to be sent ahead; the layers' are sent.
TEST_P(HostUpdates, InSlicesEqualOneOnTheDevice) {
  if (const std::string reason = why_not(GetParam()); !reason.empty()) GTEST_SKIP() << reason;
  const Scratch scratch;
  Json config = read_json_object(golden_dir() / "models/gemma3/config.json");
  config["vocab_size"] = 90001;
  const Words common = options_for(GetParam()) +
                       Words{"--model_name_or_path", scratch.write("config.json", config.dump()).parent_path()} +
                       Words{"--random_weights", "--tokenizer_name_or_path", "models/gemma3", "--max_steps", "3"} +
                       Words{"--global_batch_size", "2", "--weight_decay", "0.1", "--save_strategy", "no"};
  ASSERT_TRUE(ended(run_case("full-gemma3", common + Words{"--output_dir", scratch / "device"}), 0));
  ASSERT_TRUE(
      ended(run_case("full-gemma3", common + Words{"--offload_optimizer", "--output_dir", scratch / "host"}), 0));
  expect_same_steps(scratch / "host", scratch / "device");
  const auto weights = [&](const char* run) { return read_text(scratch / run / "model.safetensors"); };
  EXPECT_TRUE(weights("host") == weights("device"));
}

INSTANTIATE_TEST_SUITE_P(Cpu, HostUpdates, testing::Values(Mode::cpu));
INSTANTIATE_TEST_SUITE_P(GpuFloat32, HostUpdates, testing::Values(Mode::gpu_float32));

}  // namespace
}  // namespace dpo::test
