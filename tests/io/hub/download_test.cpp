#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <map>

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
    for (const auto& [name, folder] : folders) {
      for (const fs::path& file : fs::directory_iterator(golden_dir() / folder)) {
        files[fmt::format("/owner/{}/resolve/{}", name, file.filename().string())] = read_text(file);
      }
    }
    const std::string pair = R"({"prompt": "Sky:", "chosen": " blue", "rejected": " green"})";
    for (const char* name : {"train", "test", "validation"}) {
      files[fmt::format("/datasets/owner/pairs/resolve/{}.jsonl", name)] = pair;
      tree += fmt::format(R"({}{{"type": "file", "path": "{}.jsonl"}})", tree.empty() ? "[" : ",", name);
    }
    setenv("no_proxy", "127.0.0.1", 1);
    setenv("HF_ENDPOINT", server.url().c_str(), 1);
    setenv("HF_TOKEN", "made-up-secret", 1);
    for (const char* name : {"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}) unsetenv(name);
  }

  Reply answer(const fs::path& path) const {
    const std::string commit(40, 'a');
    if (path == "/api/datasets/owner/pairs/revision/main") return {.body = R"({"sha": ")" + commit + "\"}"};
    if (path.string().starts_with("/api/datasets/owner/pairs/tree/")) return {.body = tree + "]"};
    const auto file = files.find(path.parent_path().parent_path() / path.filename());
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
  std::string tree;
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

}  // namespace
}  // namespace dpo::test
