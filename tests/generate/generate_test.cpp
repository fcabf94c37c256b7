// `generate` through the real program: against Transformers' greedy tokens, against `eval`, and against itself.

#include <gmock/gmock.h>

#include <numeric>
#include <set>

#include "tests/support/runs.hpp"

namespace dpo::test {
namespace {

using Ids = std::vector<int>;
using Lines = std::vector<Json>;

double tolerance(const char* kind) {
  return read_json_object(golden_dir() / "families/tolerances.json")["float32"][kind];
}

std::string json_lines_of(const Lines& rows) {
  std::string text;
  for (const Json& row : rows) text += row.dump() + "\n";
  return text;
}

Outcome run(const std::string& command, const fs::path& model, const Words& more, int ranks = 1,
            Mode mode = Mode::cpu) {
  return run_program(Words{command, "--json", "--model_name_or_path", model} + options_for(mode) + more, ranks,
                     golden_dir());
}

Lines samples_of(const fs::path& model, const Words& more, int ranks = 1, Mode mode = Mode::cpu) {
  const Outcome outcome = run("generate", model, more, ranks, mode);
  EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  return outcome.json_lines();
}

void expect_same_sample(const Json& got, const Json& ids, const Json& logps) {
  ASSERT_EQ(got["completion_ids"], ids);
  EXPECT_THAT(got["logps"].get<std::vector<double>>(),
              testing::Pointwise(testing::DoubleNear(tolerance("greedy_logps")), logps.get<std::vector<double>>()));
}

void expect_same_samples(const Lines& got, const Lines& wanted) {
  ASSERT_FALSE(wanted.empty());
  ASSERT_EQ(got.size(), wanted.size());
  for (std::size_t i = 0; i < got.size(); ++i)
    expect_same_sample(got[i], wanted[i]["completion_ids"], wanted[i]["logps"]);
}

void expect_scored_alike(const Lines& samples, const fs::path& model, const Words& more = {}, Mode mode = Mode::cpu,
                         double within = tolerance("logps")) {
  const Scratch scratch;
  Lines pairs;
  for (const Json& sample : samples)
    pairs.push_back(
        {{"prompt_ids", sample["prompt_ids"]}, {"chosen_ids", sample["completion_ids"]}, {"rejected_ids", {1}}});
  const Words data = {"--dataset_name", scratch.write("pairs.jsonl", json_lines_of(pairs))};
  const Outcome outcome = run("eval", model, data + more, 1, mode);
  const Lines scores = outcome.json_lines();
  ASSERT_FALSE(scores.empty()) << outcome.err;
  ASSERT_EQ(scores.size(), samples.size());
  for (std::size_t i = 0; i < scores.size(); ++i) {
    const std::vector<double> logps = samples[i]["logps"];
    EXPECT_NEAR(std::accumulate(logps.begin(), logps.end(), 0.0), scores[i]["logp_chosen"], within);
  }
}

using Trial = std::tuple<std::string, Mode>;

auto every_family(Mode mode) {
  std::vector<std::string> names = golden_names("models");
  std::erase_if(names, [](const std::string& name) {
    return !name.starts_with("families/") && name != "llama" && name != "mistral" && name != "qwen3";
  });
  return testing::Combine(testing::ValuesIn(names), testing::Values(mode));
}

class Family : public testing::TestWithParam<Trial> {};

TEST_P(Family, IsGreedyAsTransformersIs) {
  const auto& [name, mode] = GetParam();
  if (const std::string reason = why_not(mode); !reason.empty()) GTEST_SKIP() << reason;
  const Json golden = read_json_object(golden_dir() / "families/generate" / fs::path(name).filename() / "greedy.json");
  Lines prompts;
  for (const Json& sample : golden["samples"]) prompts.push_back({{"prompt_ids", sample["prompt_ids"]}});
  const Scratch scratch;
  // More samples than run at once, so that some start late, and in slots that others have used.
  constexpr std::size_t kEach = 20;
  const Lines got =
      samples_of(golden_path("models", name),
                 {"--dataset_name", scratch.write("prompts.jsonl", json_lines_of(prompts)), "--temperature", "0",
                  "--max_new_tokens", "24", "--ignore_eos", "--num_samples", std::to_string(kEach)},
                 1, mode);
  ASSERT_EQ(got.size(), prompts.size() * kEach);
  for (std::size_t i = 0; i < got.size(); ++i)
    expect_same_sample(got[i], golden["samples"][i / kEach]["token_ids"], golden["samples"][i / kEach]["logps"]);
}

std::string label(const testing::TestParamInfo<Trial>& info) { return label_of(std::get<0>(info.param)); }
INSTANTIATE_TEST_SUITE_P(Cpu, Family, every_family(Mode::cpu), label);
INSTANTIATE_TEST_SUITE_P(GpuFloat32, Family, every_family(Mode::gpu_float32), label);

class Layouts : public testing::TestWithParam<Trial> {};

TEST_P(Layouts, ChangeNoSampleAndEvalAgrees) {
  const auto& [name, mode] = GetParam();
  if (const std::string reason = why_not(mode); !reason.empty()) GTEST_SKIP() << reason;
  // With many stop tokens, samples end at all lengths.
  const Scratch scratch;
  const fs::path model = scratch / "model";
  fs::copy(golden_path("models", name), model);
  Ids stops(40);
  std::iota(stops.begin(), stops.end(), 100);
  scratch.write("model/generation_config.json", Json{{"eos_token_id", stops}}.dump());
  Lines prompts;
  for (int length = 1; length < 80; length += 3) {
    Ids ids(length * 7 % 41 + (length == 1 ? -6 : 1));
    std::iota(ids.begin(), ids.end(), length);
    prompts.push_back({{"prompt_ids", ids}});
  }
  const Words drawing = {"--max_new_tokens", "12",  "--num_samples", "3",   "--temperature", "1.3",
                         "--top_k",          "200", "--top_p",       "0.95"};
  const Words all = drawing + Words{"--dataset_name", scratch.write("all.jsonl", json_lines_of(prompts))};
  const Lines plain = samples_of(model, all, 1, mode);
  ASSERT_EQ(plain.size(), 3 * prompts.size());
  std::set<Json> reasons;
  for (const Json& sample : plain) {
    const Ids ids = sample["completion_ids"];
    const auto stop = std::ranges::find_first_of(ids, stops);
    EXPECT_GE(stop + 1 - ids.begin(), std::ssize(ids));
    EXPECT_TRUE(sample["finish_reason"] == "stop" || (stop == ids.end() && ids.size() == 12));
    reasons.insert(sample["finish_reason"]);
  }
  EXPECT_EQ(reasons.size(), 2U);
  EXPECT_NE(plain[0]["completion_ids"], plain[1]["completion_ids"]);
  expect_scored_alike(plain, model, {}, mode);
  const Words scattered = {"--zero_stage", "3", "--offload_param", "--vocabulary_slices", "3"};
  expect_same_samples(samples_of(model, all + scattered, 3, mode), plain);
  const Words last = drawing + Words{"--dataset_name", scratch.write("last.jsonl", prompts.back().dump())};
  expect_same_samples(samples_of(model, last, 2, mode), {plain.end() - 3, plain.end()});
}

TEST_P(Layouts, TakeAPromptInSeveralPasses) {
  const auto& [name, mode] = GetParam();
  if (const std::string reason = why_not(mode); !reason.empty()) GTEST_SKIP() << reason;
  // The first fills a pass but for a row, so the second enters a row, a whole pass and the rest.
  const int pass = mode == Mode::cpu ? 512 : 8192;
  Lines prompts;
  for (const int length : {pass, pass + 9}) {
    Ids ids(length);
    for (int i = 0; i < length; ++i) ids[i] = 10 + (i * 37 + length) % 89;
    prompts.push_back({{"prompt_ids", ids}});
  }
  const Scratch scratch;
  const fs::path model = golden_path("models", name);
  for (const Lines& some : {prompts, Lines{prompts.back()}}) {
    const Words data = {"--dataset_name", scratch.write("prompts.jsonl", json_lines_of(some))};
    expect_scored_alike(samples_of(model, data + Words{"--max_new_tokens", "3", "--num_samples", "2"}, 1, mode), model,
                        {"--max_length", "10000"}, mode);
  }
}

auto with_state_and_shared_keys(Mode mode) {
  return testing::Combine(testing::Values("families/qwen3_5", "families/gemma4_e"), testing::Values(mode));
}
INSTANTIATE_TEST_SUITE_P(Cpu, Layouts, with_state_and_shared_keys(Mode::cpu), label);
INSTANTIATE_TEST_SUITE_P(GpuFloat32, Layouts, with_state_and_shared_keys(Mode::gpu_float32), label);

// In bf16, sampling has its own attention.
TEST(GpuBf16Samples, AreScoredAlike) {
  if (const std::string reason = why_not(Mode::gpu_bf16); !reason.empty()) GTEST_SKIP() << reason;
  const Scratch scratch;
  Ids ids(300);
  for (int i = 0; i < std::ssize(ids); ++i) ids[i] = 10 + i * 37 % 89;
  const Lines prompts = {{{"prompt_ids", ids}}, {{"prompt_ids", {5, 6, 7}}}};
  const Words drawing = {"--dataset_name",   scratch.write("prompts.jsonl", json_lines_of(prompts)),
                         "--max_new_tokens", "6",
                         "--num_samples",    "3"};
  const Json tolerances = read_json_object(golden_dir() / "families/tolerances.json")["bf16_vs_bf16"];
  for (const std::string name : {"gemma2", "qwen3_5"}) {
    const fs::path model = golden_path("models", "families/" + name);
    expect_scored_alike(samples_of(model, drawing, 1, Mode::gpu_bf16), model, {}, Mode::gpu_bf16,
                        tolerances["full-" + name]["logps"]);
  }
}

TEST(GpuFp8Samples, RoundTheWeightsOnce) {
  if (const std::string reason = why_not(Mode::gpu_bf16); !reason.empty()) GTEST_SKIP() << reason;
  const Words drawing = {
      "--adapter_name_or_path", "cases/dora-all/adapter", "--fp8", "--prompt", "Why?", "--max_new_tokens", "6"};
  const Outcome once = run("generate", "models/qwen2", drawing, 1, Mode::gpu_bf16);
  if (ended(once, 2, "Hopper")) GTEST_SKIP() << once.err;
  ASSERT_TRUE(ended(once, 0, "weights converted once"));
  expect_same_samples(once.json_lines(),
                      samples_of("models/qwen2", drawing + Words{"--offload_param"}, 1, Mode::gpu_bf16));
}

class Generate : public Runs {
 protected:
  const Words few_ = {"--prompt", "Is it raining?", "Why?", "--max_new_tokens", "10", "--num_samples", "2"};
};

TEST_F(Generate, TakesARunOrItsCheckpoint) {
  for (const std::string name : {"qlora-nf4", "full-qwen3", "lora-copies"}) {
    SCOPED_TRACE(name);
    const fs::path folder = scratch_ / name;
    ASSERT_TRUE(ended(run_case(name, {"--output_dir", folder, "--max_steps", "2", "--save_steps", "1"}), 0));
    const Lines of_result = samples_of(folder, few_);
    expect_scored_alike(of_result, folder);
    expect_same_samples(samples_of(folder / "checkpoint-2", few_, 2), of_result);
  }
}

TEST_F(Generate, TakesAnAdapterWithItsStopTokens) {
  const Words quantized = {"--adapter_name_or_path", "cases/lora-all/adapter", "--load_in_8bit"};
  const Lines dequantized_once = samples_of("models/llama", few_ + quantized);
  expect_scored_alike(dequantized_once, "models/llama", quantized);
  expect_same_samples(samples_of("models/llama", few_ + quantized + Words{"--offload_param"}), dequantized_once);
  const fs::path adapter = scratch_ / "adapter";
  fs::copy(golden_dir() / "cases/lora-all/adapter", adapter);
  const Words with_adapter = few_ + Words{"--adapter_name_or_path", adapter};
  const Ids whole = samples_of("models/llama", with_adapter).at(0)["completion_ids"];
  scratch_.write("adapter/generation_config.json", Json{{"eos_token_id", whole.at(2)}}.dump());
  const Json cut = samples_of("models/llama", with_adapter).at(0);
  EXPECT_EQ(cut["completion_ids"], Json(Ids(whole.begin(), whole.begin() + 3)));
  EXPECT_EQ(cut["finish_reason"], "stop");
  EXPECT_NE(samples_of("models/llama", with_adapter + Words{"--seed", "1"}).at(0)["completion_ids"],
            cut["completion_ids"]);
}

// Weights that stream from the host are converted anew for each token.
TEST_F(Generate, ConvertsWeightsOnceWhereTheyStay) {
  const std::pair<std::string, Words> cases[] = {
      {"qwen2", {"--adapter_name_or_path", "cases/dora-all/adapter", "--load_in_8bit"}},
      {"families/gpt_oss_mxfp4", {}},
      {"families/qwen3_moe", {"--load_in_4bit"}}};
  const Words prompts = {"--dataset_name",   scratch_.write("prompts.jsonl", R"({"prompt_ids": [5, 6, 7]})"),
                         "--max_new_tokens", "6",
                         "--num_samples",    "2"};
  for (const auto& [name, more] : cases) {
    SCOPED_TRACE(name);
    const Outcome once = run("generate", golden_path("models", name), prompts + more);
    ASSERT_TRUE(ended(once, 0, "weights converted once"));
    expect_same_samples(once.json_lines(),
                        samples_of(golden_path("models", name), prompts + more + Words{"--offload_param"}));
  }
}

TEST_F(Generate, FindsThePromptOfEachLayout) {
  const Json wanted = samples_of("models/llama", {"--prompt", "Why?", "--max_new_tokens", "1"}).at(0)["prompt_ids"];
  const Json question = {{"role", "user"}, {"content", "Why?"}}, answer = {{"role", "assistant"}, {"content", "So."}};
  const Lines rows = {
      {{"prompt", {question}}},
      {{"prompt", {question}}, {"completion", {answer}}, {"label", true}},
      {{"prompt", "Why?"}, {"messages", {question, answer}}},
      {{"chosen", {question, answer}}, {"rejected", {question, {{"role", "assistant"}, {"content", "No."}}}}},
      {{"conversations", {{{"from", "human"}, {"value", "Why?"}}, {{"from", "gpt"}, {"value", "So."}}}}},
      {{"instruction", "Why?"}, {"input", ""}, {"output", "So."}},
      {{"prompt_ids", wanted}}};
  Lines got = samples_of(
      "models/llama", {"--dataset_name", scratch_.write("rows.jsonl", json_lines_of(rows)), "--max_new_tokens", "1"});
  got.push_back(samples_of("models/llama", {"--dataset_name", scratch_.write("rows.csv", "id,prompt\n1,Why?\n"),
                                            "--apply_chat_template", "--max_new_tokens", "1"})
                    .at(0));
  ASSERT_EQ(got.size(), rows.size() + 1);
  for (const Json& sample : got) EXPECT_EQ(sample["prompt_ids"], wanted);
}

TEST_F(Generate, RefusesWithARemedy) {
  const auto with_row = [&](const char* row) {
    return run("generate", "models/llama", {"--dataset_name", scratch_.write("bad.jsonl", row)});
  };
  EXPECT_TRUE(ended(with_row(R"({"title": "a"})"), 2, "bad.jsonl:1: the row has no prompt"));
  EXPECT_TRUE(ended(with_row(R"({"prompt_ids": [99999]})"), 2, "bad.jsonl:1: the prompt has the token id 99999"));
  EXPECT_TRUE(ended(with_row(R"({"prompt_ids": []})"), 2, "the prompt has no token"));
  EXPECT_TRUE(ended(run("generate", "models/llama", {}), 2, "generate needs prompt"));
  EXPECT_TRUE(ended(
      run("generate", "models/llama", {"--prompt", "a", "--max_new_tokens", "1000000", "--gpu_memory_gib", "0.1"}), 2,
      "lower max_new_tokens"));
}

TEST_F(Generate, BenchCountsGeneratedTokens) {
  const Outcome outcome = run("bench", "models/llama",
                              {"--generate", "--lengths", scratch_.write("lengths.csv", "9,1,1\n4,1,1\n"),
                               "--num_samples", "4", "--max_new_tokens", "5", "--load_in_4bit"});
  ASSERT_TRUE(ended(outcome, 0));
  EXPECT_EQ(outcome.json_lines().at(0)["tokens"], 2 * 4 * 5);
  EXPECT_GT(outcome.json_lines().at(0)["tokens_per_s"], 0);
}

}  // namespace
}  // namespace dpo::test
