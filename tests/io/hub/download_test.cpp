#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "tests/io/hub/loopback_server.hpp"
#include "tests/support/files.hpp"
#include "tests/support/program.hpp"

namespace dpo::test {
namespace {
namespace fs = std::filesystem;

/// Serves golden models and pairs, to the real program, as the repositories of "owner".
class Download : public testing::Test {
 protected:
  Download() {
    const std::map<std::string, std::string> folders{{"policy", "models/llama"},
                                                     {"reference", "models/llama-ref"},
                                                     {"tokenizer", "models/llama-ref"},
                                                     {"adapter", "cases/lora-all/adapter"}};
    for (const auto& [name, folder] : folders) serve_model("owner/" + name, golden_dir() / folder);
    const std::string pair = R"({"prompt": "Sky:", "chosen": " blue", "rejected": " green"})";
    for (const std::string name : {"train", "test", "validation"}) serve_data("owner/pairs", name + ".jsonl", pair);
    setenv("no_proxy", "127.0.0.1", 1);
    setenv("HF_ENDPOINT", server.url().c_str(), 1);
    setenv("HF_TOKEN", "made-up-secret", 1);
    for (const char* name : {"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}) unsetenv(name);
  }

  void serve_model(const std::string& name, const fs::path& folder) {
    for (const fs::path& file : fs::directory_iterator(folder)) {
      files[fmt::format("/{}/resolve/{}", name, file.filename().string())] = read_text(file);
    }
  }

  void serve_data(const std::string& name, const std::string& path, const std::string& bytes) {
    files[fmt::format("/datasets/{}/resolve/{}", name, path)] = bytes;
    std::string& tree = trees["/api/datasets/" + name];
    tree += fmt::format(R"({}{{"type": "file", "path": "{}"}})", tree.empty() ? "[" : ",", path);
  }

  Reply answer(std::string path) const {
    const std::string commit(40, 'a');
    for (const auto& [api, tree] : trees) {
      if (path == api + "/revision/main") return {.body = R"({"sha": ")" + commit + "\"}"};
      if (path.starts_with(api + "/tree/")) return {.body = tree + "]"};
    }
    for (const std::string& revision : {commit, std::string("main")}) {
      if (const std::size_t at = path.find("/" + revision + "/"); at != path.npos) path.erase(at, revision.size() + 1);
    }
    const auto file = files.find(path);
    if (file == files.end()) return {404, {"X-Error-Code: EntryNotFound"}};
    return {200,
            {"X-Repo-Commit: " + commit, fmt::format("ETag: {}", std::hash<std::string>()(file->second))},
            file->second};
  }

  Outcome run(const std::string& command, const std::string& more_options, int ranks) const {
    scratch.write("run.yaml",
                  "model_name_or_path: owner/policy\ndataset_name: owner/pairs\ncache_dir: cache\n"
                  "output_dir: out\ndevice: cpu\nmax_steps: 1\n" +
                      more_options);
    return run_program({command, "--config", "run.yaml"}, ranks, scratch.path());
  }

  std::vector<std::string> downloads() {
    std::vector<std::string> paths;
    for (const Request& asked : server.take_requests()) {
      if (asked.method == "GET" && !asked.path.starts_with("/api/")) paths.push_back(asked.path);
    }
    return paths;
  }

  std::map<std::string, std::string> files;
  std::map<std::string, std::string> trees;
  bool reachable = true;
  Scratch scratch;
  LoopbackServer server{[this](const Request& asked) { return reachable ? answer(asked.path) : Reply{0}; }};
};

TEST_F(Download, LeavesARunThatNeedsNoNetwork) {
  const std::string options =
      "ref_model_name_or_path: owner/reference\ntokenizer_name_or_path: owner/tokenizer\n"
      "adapter_name_or_path: owner/adapter\neval_strategy: steps\neval_steps: 1\n";
  const Outcome fetched = run("download", options, 2);
  ASSERT_EQ(fetched.exit_code, 0) << fetched.err;
  for (const char* name : {"policy", "reference", "tokenizer", "adapter"}) {
    EXPECT_NE(fetched.out.find(fmt::format("models--owner--{}", name)), std::string::npos) << fetched.out;
  }
  const std::vector<std::string> paths = downloads();
  for (const std::string& path : paths) {
    EXPECT_EQ(std::count(paths.begin(), paths.end(), path), 1) << path;
    EXPECT_FALSE(path.ends_with("validation.jsonl"));
    EXPECT_FALSE(path.starts_with("/owner/tokenizer/") && path.ends_with(".safetensors"));
  }

  reachable = false;
  const Outcome trained = run("train", options, 1);
  ASSERT_EQ(trained.exit_code, 0) << trained.err;
  EXPECT_EQ((trained.err + trained.out + read_text(scratch / "out/run.yaml")).find("made-up-secret"),
            std::string::npos);
}

TEST_F(Download, RefusesAWrongSplitBeforeAnyWeights) {
  const Outcome outcome = run("download", "dataset_train_split: train_prefs\n", 1);
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_NE(outcome.err.find("train, validation, test"), std::string::npos) << outcome.err;
  for (const std::string& path : downloads()) EXPECT_FALSE(path.ends_with(".safetensors")) << path;
}

/// The scenario files beside the public ones, unchanged, with tiny models under the names that they ask for.
class HubScenarios : public Download {
 protected:
  void SetUp() override {
    const fs::path scenarios = public_dir() / "../scenarios";
    if (!fs::exists(scenarios)) GTEST_SKIP() << scenarios << " is absent";
    fs::create_directory_symlink(fs::canonical(public_dir()), scratch / "public");
    fs::create_directory(scratch / "scenarios");
    for (const fs::path& file : fs::directory_iterator(fs::canonical(scenarios)))
      fs::create_symlink(file, scratch / "scenarios" / file.filename());

    for (const char* name : {"meta-llama/Llama-2-7b-hf", "meta-llama/Llama-2-7b-chat-hf"})
      serve_model(name, golden_dir() / "models/llama2");
    serve_model("meta-llama/Llama-3.1-70B-Instruct", golden_dir() / "models/llama");
    serve_model("Qwen/Qwen-14B-Chat", golden_dir() / "models/qwen1");
    // A file's first bytes tell its format, so these need no Arrow.
    for (const std::string split : {"train", "test"}) {
      serve_data("trl-lib/ultrafeedback_binarized", "data/" + split + "-00000-of-00001.parquet",
                 read_text(golden_dir() / "data/chat.jsonl"));
    }
    for (const std::string part : {"finetune", "rl"}) {
      serve_data("lvwerra/stack-exchange-paired", "data/" + part + "/train-00000-of-00020.parquet",
                 R"({"question": "Why?", "response_j": "Because.", "response_k": "No."})");
    }
  }

  Outcome train(const std::string& file, const Words& flags, int ranks) const {
    return run_program(Words{"--config", file, "--device", "cpu", "--json"} + flags, ranks, scratch / "scenarios");
  }
};

TEST_F(HubScenarios, TheYamlFilesTrain) {
  for (const std::string name :
       {"a-quantized-reference", "b-int8-zero3", "c-qlora-sharded", "d-small-gpus", "f-70b-cluster"}) {
    const Outcome run = train(name + ".yaml", {"--max_steps", "1", "--output_dir", name}, 1);
    ASSERT_EQ(run.exit_code, 0) << name << run.err;
    const double loss = run.json_lines().back()["loss"];
    const bool has_other_reference = name[0] == 'd' || name[0] == 'f';
    EXPECT_EQ(std::abs(loss - std::log(2)) > 1e-5, has_other_reference) << name << ' ' << loss;
  }
  for (const std::string& path : downloads()) {
    EXPECT_FALSE(path.find("/finetune/") != path.npos || path.find("/test-") != path.npos) << path;
  }
}

TEST_F(HubScenarios, TheLlamaFactoryRecipeTrainsQwen1OnEightRanksThroughTwoStops) {
  const std::string recipe = "e-full-offload.json";
  const Words varied = {"--max_samples",
                        "24",
                        "--cutoff_len",
                        "64",
                        "--gradient_accumulation_steps",
                        "1",
                        "--ref_model",
                        "Qwen/Qwen-14B-Chat",
                        "--ref_model_quantization_bit",
                        "4",
                        "--dpo_ftx",
                        "0.5",
                        "--bf16",
                        "false",
                        "--fp16",
                        "true",
                        "--export_dtype",
                        "float32"};
  for (const int exit_code : {75, 75, 0}) {
    const Outcome run = train(recipe, varied + Words{"--stop_after_steps", "1"}, 8);
    ASSERT_EQ(run.exit_code, exit_code) << run.err;
  }
  const Outcome straight = train(recipe, varied + Words{"--output_dir", "straight"}, 8);
  ASSERT_EQ(straight.exit_code, 0) << straight.err;
  EXPECT_TRUE(read_text(scratch / "scenarios/straight/model.safetensors") ==
              read_text(scratch / "scenarios/runs/qwen-14b-dpo/model.safetensors"));
}

}  // namespace
}  // namespace dpo::test
