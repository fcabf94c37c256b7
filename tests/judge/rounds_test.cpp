#include "tests/judge/judging.hpp"

namespace dpo::test {
namespace {

class Rounds : public Judging, public testing::WithParamInterface<bool> {
 protected:
  [[nodiscard]] Outcome rounds(const std::string& folder, const Words& more = {}, int ranks = 1) const {
    const Words options = {"--judge_command", kByLength, "--rounds", "2", "--use_peft", GetParam() ? "true" : "false"};
    return run({}, options + Words{"--output_dir", folder, "--cache_dir", "cache"} + more, ranks);
  }
  [[nodiscard]] std::uint64_t weights_in(const std::string& folder) const {
    return checksum_of(scratch_ / folder / (GetParam() ? "adapter_model.safetensors" : "model.safetensors"));
  }
};

TEST_P(Rounds, StopAnywhereAndEndTheSame) {
  ASSERT_TRUE(ended(rounds("whole"), 0, "saved the result of round 2"));
  EXPECT_EQ(weights_in("whole"), weights_in("whole/round-2"));
  EXPECT_THAT(read_text(scratch_ / "whole/round-2/run.yaml"), testing::HasSubstr("_name_or_path: whole/round-1"));
  EXPECT_NEAR(series(scratch_ / "whole/round-2", "loss").at(0), std::log(2), 1e-5);
  EXPECT_TRUE(ended(rounds("whole"), 0, "already finished"));
  EXPECT_TRUE(ended(rounds("whole", {"--temperature", "0.5"}), 2, "holds another run (temperature"));

  EXPECT_TRUE(ended(rounds("parts", {"--judge_command", "false"}), 1, "exit code 1"));
  EXPECT_TRUE(ended(rounds("parts", stop_after(1)), 75, "24 of 24 are in"));
  EXPECT_TRUE(ended(rounds("parts", {"--max_time", "0.001"}), 75, "resumed after step 1"));
  ASSERT_TRUE(ended(rounds("parts"), 0, "4 of 24 are in"));
  EXPECT_EQ(weights_in("parts"), weights_in("whole"));
}

TEST_P(Rounds, CompareSetsTheirResultAgainstTheFirstModel) {
  const Words evaluated = {"--test_split_size", "2", "--eval_samples", "1", "--export_dtype", "float32"};
  ASSERT_TRUE(ended(rounds("run", evaluated, 2), 0, "round 2, held out"));
  EXPECT_EQ(rows_in(scratch_ / "run/round-1.jsonl").size(), 4U);
  // The policy's six samples come first: three wins, two ties and a loss.
  const std::string judge = "printf '%s\\n' 2 2 2 1 1 0 1 1 1 1 1 1";
  const Outcome outcome = run({"compare", "run"}, {"--judge_command", judge, "--json"}, 2);
  ASSERT_TRUE(ended(outcome, 0));
  const Json figures = outcome.json_lines().at(0);
  EXPECT_EQ(figures, read_json_object(scratch_ / "run/compare.json"));
  EXPECT_NEAR(figures["win_rate"].get<double>(), 4.0 / 6, 1e-12);
  EXPECT_NEAR(figures["interval"][0].get<double>(), 0.3301, 1e-4);
  EXPECT_NEAR(figures["interval"][1].get<double>(), 0.8731, 1e-4);

  const std::vector<Json> samples = rows_in(figures["samples_file"].get<std::string>());
  const std::vector<Json> before = run({"generate"}, {"--json"}).json_lines();
  const std::vector<Json> after = run({"generate"}, {"--json", "--model_name_or_path", "run"}).json_lines();
  std::string rows;
  double kl = 0;
  for (std::size_t i = 0; i < 6; ++i) {
    EXPECT_EQ(samples.at(i)["completion_ids"], after.at(i)["completion_ids"]);
    EXPECT_EQ(samples.at(6 + i)["completion_ids"], before.at(i)["completion_ids"]);
    rows += Json{{"prompt_ids", after[i]["prompt_ids"]}, {"completion_ids", after[i]["completion_ids"]}}.dump() + "\n";
    for (const double logp : after[i]["logps"]) kl += logp / 6;
  }
  scratch_.write("said.jsonl", rows);
  for (const Json& line : run({"eval"}, {"--objective", "sft", "--dataset_name", "said.jsonl", "--json"}).json_lines())
    kl -= line["logp"].get<double>() / 6;
  EXPECT_GT(std::abs(kl), 0.01);
  EXPECT_NEAR(figures["kl"].get<double>(), kl, 1e-4);
}

TEST_P(Rounds, TheCardNamesTheFirstModelAndKeepsTheCommandPrivate) {
  using testing::HasSubstr, testing::Not;
  ASSERT_TRUE(ended(rounds("run", {"--judge_command", "KEY=hunter2 " + kByLength}), 0));
  ASSERT_TRUE(ended(run_program({"export", "run", "--to", "exported"}, 1, scratch_.path()), 0));
  for (const char* folder : {"run", "exported"}) {
    EXPECT_THAT(read_text(scratch_ / folder / "README.md"),
                testing::AllOf(HasSubstr("models/qwen2"), HasSubstr("its own answers"), HasSubstr("\nrounds: 2\n"),
                               HasSubstr("| `loss` | 0."), Not(HasSubstr("round-")), Not(HasSubstr("hunter2"))));
  }
}

INSTANTIATE_TEST_SUITE_P(Lora, Rounds, testing::Bool());

TEST_F(Judging, AModelTiesWithItself) {
  const std::string model = golden_dir() / "models/qwen2";
  const Outcome outcome =
      run({"compare", model}, {"--ref_model_name_or_path", model, "--to", "same.json", "--judge_command", kByLength});
  ASSERT_TRUE(ended(outcome, 0));
  EXPECT_THAT(outcome.out, testing::HasSubstr("0 wins, 6 ties and 0 losses"));
  EXPECT_THAT(outcome.out, testing::HasSubstr("not told apart"));
  EXPECT_EQ(read_json_object(scratch_ / "same.json")["kl"], 0);
}

}  // namespace
}  // namespace dpo::test
