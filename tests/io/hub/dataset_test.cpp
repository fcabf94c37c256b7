#include "io/hub/dataset.hpp"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <map>
#include <sstream>

#include "io/files.hpp"
#include "tests/io/hub/loopback_server.hpp"
#include "tests/support/files.hpp"
#include "tests/support/refusal.hpp"

namespace dpo {
namespace {
namespace fs = std::filesystem;
using test::Reply;
using test::Request;

constexpr const char* kToken = "made-up-secret";
constexpr const char* kUltraFeedback =
    ".gitattributes create_dataset.py data/test_prefs-00000-of-00001.parquet data/train_prefs-00000-of-00002.parquet "
    "data/train_prefs-00001-of-00002.parquet data/train_sft-00000-of-00001-0a1b2c.parquet";
constexpr const char* kStackExchange =
    "StackExchangeProcessing.ipynb data/evaluation/data_00000.parquet data/reward/data_00000.parquet "
    "data/rl/data_00000.parquet data/rl/data_00001.parquet";
constexpr const char* kHhRlhf =
    "harmless-base/test.jsonl.gz harmless-base/train.jsonl.gz helpful-base/test.jsonl.gz helpful-base/train.jsonl.gz "
    "red-team-attempts/red_team_attempts.jsonl.gz";
constexpr const char* kLanguages = "en/a.json en/b.json en/held.json zh/train.csv zh/dev.csv";
constexpr const char* kLanguagesCard = R"(---
license: mit
configs:
- config_name: en
  data_files:
  - split: prefs
    path: [en/b.*, ./en/a.json, en/none-*]
  - {split: test, path: en/held.json}
- config_name: zh
  data_dir: zh
- config_name: both
  data_files: "*/[at]*"
---
# Languages
)";

/// Gives each test a data set "owner/pairs" on a loopback Hub that lists two entries a page, and an empty cache.
class HubDataset : public testing::Test {
 protected:
  HubDataset() { setenv("no_proxy", "127.0.0.1", 1); }

  /// Each file holds its own name.
  void publish(const std::string& names, const std::string& card = "") {
    files.clear();
    std::istringstream words(names);
    for (std::string name; words >> name;) files[name] = name;
    if (!card.empty()) files["README.md"] = card;
    commit = fmt::format("{:040x}", ++commits);
  }

  Reply tree_page(std::size_t page) const {
    Reply reply{.body = R"([{"type": "directory", "path": "data", "oid": "0"})"};
    std::size_t index = 0;
    for (const auto& [name, content] : files) {
      if (index++ / 2 != page) continue;
      reply.body += fmt::format(R"(, {{"type": "file", "path": "{}", "size": {}, "oid": "1"}})", name, content.size());
    }
    reply.body += "]";
    if (2 * page + 2 < files.size()) {
      reply.headers = {fmt::format(
          R"(Link: <{0}/first>; rel="first", <{0}/api/datasets/owner/pairs/tree/{1}?cursor={2}>; rel="next")",
          server.url(), commit, page + 1)};
    }
    return reply;
  }

  Reply answer_as_hub(const std::string& path) const {
    const std::string tree = "/api/datasets/owner/pairs/tree/" + commit;
    const std::string resolve = "/datasets/owner/pairs/resolve/" + commit + "/";
    if (path == "/api/datasets/owner/pairs/revision/main") return {.body = R"({"sha": ")" + commit + "\"}"};
    if (path.starts_with(tree + "?recursive=true")) return tree_page(0);
    if (path.starts_with(tree + "?cursor=")) return tree_page(std::stoul(path.substr(tree.size() + 8)));
    if (path.starts_with("/api/datasets/owner/pairs/")) return {404, {"X-Error-Code: RevisionNotFound"}};
    if (!path.starts_with(resolve)) return {401, {"X-Error-Code: RepoNotFound"}};
    const auto file = files.find(path.substr(resolve.size()));
    if (file == files.end()) return {404, {"X-Error-Code: EntryNotFound"}};
    const std::size_t tag = std::hash<std::string>()(file->second);
    return {200, {"X-Repo-Commit: " + commit, fmt::format("ETag: \"{}\"", tag)}, file->second};
  }

  /// The contents of the files, or the message.
  std::string outcome() {
    std::string names;
    const std::string message = test::refusal([&] {
      for (const fs::path& file : resolve_dataset(request, settings)) names += read_text(file) + " ";
    });
    EXPECT_EQ(message.find(kToken), std::string::npos);
    return message.empty() ? names.substr(0, names.size() - 1) : message;
  }

  void expect_refused(const std::string& words) {
    const std::string message = outcome();
    EXPECT_NE(message.find(words), std::string::npos) << "'" << words << "' is not in: " << message;
  }

  int downloads() {
    int count = 0;
    for (const Request& asked : server.take_requests())
      count += asked.method == "GET" && !asked.path.starts_with("/api");
    return count;
  }

  int commits = 0;
  std::string commit;
  std::map<std::string, std::string> files;
  std::function<void(const Request&, Reply&)> tamper = [](const Request&, Reply&) {};
  test::Scratch scratch;
  test::LoopbackServer server{[this](const Request& asked) {
    Reply reply = answer_as_hub(asked.path);
    tamper(asked, reply);
    return reply;
  }};
  DatasetRequest request{.name = "owner/pairs"};
  HubSettings settings{.cache = scratch / "hub",
                       .endpoint = server.url(),
                       .token = kToken,
                       .metadata_timeout = std::chrono::seconds(30),
                       .download_timeout = std::chrono::seconds(30),
                       .first_retry = std::chrono::milliseconds(1)};
  fs::path root = scratch / "hub/datasets--owner--pairs";
};

struct Case {
  std::string files;
  std::string card;
  DatasetRequest request;
  std::string outcome;  ///< the files in order, or after "!" a part of the refusal
};

std::vector<Case> cases() {
  const std::string crlf_card = "\xEF\xBB\xBF\r\n--- \r\nconfigs:\r\n- config_name: x\r\n  data_files: b.csv\r\n---";
  const std::string two = "---\nconfigs:\n- {config_name: a, data_files: a.csv}\n- {config_name: b, data_files: b.csv";
  return {
      {kUltraFeedback,
       "",
       {.split = "train_prefs"},
       "data/train_prefs-00000-of-00002.parquet data/train_prefs-00001-of-00002.parquet"},
      {kUltraFeedback, "", {}, "!no split 'train'. Choose one of: test_prefs, train_prefs, train_sft."},
      {kStackExchange, "", {.data_dir = "data/rl/"}, "data/rl/data_00000.parquet data/rl/data_00001.parquet"},
      {kStackExchange, "", {.split = "test"}, "data/evaluation/data_00000.parquet"},
      {kStackExchange,
       "",
       {.data_dir = "data", .data_files = {"r*/*0.parquet"}},
       "data/reward/data_00000.parquet data/rl/data_00000.parquet"},
      {kStackExchange, "", {.data_dir = "data/r"}, "!file in 'data/r'"},
      {kStackExchange, "", {.data_files = {"data/rl/*", "rl/*"}}, "!no data file 'rl/*'"},
      {kHhRlhf, "# No front matter\n---\n", {}, "harmless-base/train.jsonl.gz helpful-base/train.jsonl.gz"},
      {kHhRlhf, "", {.data_dir = "helpful-base", .split = "test"}, "helpful-base/test.jsonl.gz"},
      {kHhRlhf, "", {.config = "helpful-base"}, "!one of: default. For the folder of that name, set data_dir."},
      {kLanguages, kLanguagesCard, {.config = "en", .split = "prefs"}, "en/b.json en/a.json"},
      {kLanguages, kLanguagesCard, {.config = "zh", .split = "validation"}, "zh/dev.csv"},
      {kLanguages, kLanguagesCard, {.config = "both"}, "en/a.json zh/train.csv"},
      {kLanguages, kLanguagesCard, {.data_files = {"en/held.json"}}, "en/held.json"},
      {kLanguages, kLanguagesCard, {.data_dir = "zh"}, "zh/train.csv"},
      {kLanguages, kLanguagesCard, {}, "!dataset_config to one of: en, zh, both."},
      {kLanguages, kLanguagesCard, {.config = "fr"}, "!no configuration 'fr'"},
      {kLanguages, kLanguagesCard, {.config = "en"}, "!Choose one of: prefs, test."},
      {"a.csv b.csv", crlf_card, {}, "b.csv"},
      {"a.csv b.csv", two + ", default: true}\n---\n", {}, "b.csv"},
      {"a.csv", two + "}\n---\n", {.config = "b"}, "!no data file 'b.csv'"},
      {"a.csv", two + "\n---\n", {}, "!the data set's card cannot be read"},
      {"a.csv", "---\nconfigs:\n- en\n---\n", {}, "!README.md:3:"},
      {"a.csv", "---\nconfigs:\n- en\n---\n", {.data_dir = "."}, "a.csv"},
      {"b.jsonl a/c.json contest.jsonl notes.txt config.json .hidden/x.json __old/x.json",
       "",
       {},
       "a/c.json b.jsonl contest.jsonl"},
      {"my_training.csv train1.csv pretrain.csv val.csv", "", {}, "train1.csv my_training.csv"},
      {"train/a.csv test/b.csv train.csv", "", {}, "train/a.csv"},
      {"train_train.csv", "", {}, "train_train.csv"},
      {"pairs.jsonl pairs.parquet", "", {}, "pairs.parquet"},
      {"dataset_dict.json dev_b/data-00000-of-00001.arrow dev_b/state.json dev_b/cache-1.arrow",
       "",
       {.split = "dev_b"},
       "dev_b/data-00000-of-00001.arrow"},
      {"dataset.arrow cache-1.arrow state.json dataset_info.json", "", {}, "dataset.arrow"},
      {"pairs.py raw.json", "", {}, "!built by the script pairs.py"},
      {"notes.txt", "", {}, "!no JSON, CSV, Parquet or Arrow file"},
  };
}

TEST_F(HubDataset, ResolvesAsDatasetsDoesOnTheHubAndInAFolder) {
  for (const Case& row : cases()) {
    SCOPED_TRACE(row.files + " -> " + row.outcome);
    publish(row.files, row.card);
    for (const auto& [name, content] : files) scratch.write(commit + "/pairs/" + name, content);
    request = row.request;
    for (const std::string& name : {std::string("owner/pairs"), (scratch / commit / "pairs").string()}) {
      request.name = name;
      if (row.outcome.starts_with('!')) {
        expect_refused(row.outcome.substr(1));
      } else {
        EXPECT_EQ(outcome(), row.outcome);
      }
    }
  }
}

TEST_F(HubDataset, LocalPatternsMayBeAbsoluteOrLeaveTheFolder) {
  scratch.write("one/a.jsonl", "a");
  const fs::path other = scratch.write("two/b.data", "b");
  request = {.name = scratch / "two", .data_files = {"../one/*", other}};
  EXPECT_EQ(outcome(), "a b");
  request = {.name = "json", .data_files = {scratch / "**/*.jsonl"}};
  EXPECT_EQ(outcome(), "a");
  request = {.name = "absent.jsonl"};
  expect_refused("no such file or folder");
  EXPECT_TRUE(server.take_requests().empty());
}

TEST_F(HubDataset, DownloadsOnlyTheSplitAndThenNeedsNoNetwork) {
  publish(kUltraFeedback, "# Pairs");
  request.split = "test_prefs";
  const std::string file = "data/test_prefs-00000-of-00001.parquet";
  EXPECT_EQ(resolve_dataset(request, settings), std::vector{root / "snapshots" / commit / file});
  EXPECT_EQ(downloads(), 2);
  EXPECT_TRUE(fs::read_symlink(root / "snapshots" / commit / file).string().starts_with("../../../blobs/"));
  EXPECT_EQ(outcome(), file);
  EXPECT_EQ(server.take_requests().size(), 1);  // has the branch moved?

  tamper = [](const Request&, Reply& reply) { reply.status = 0; };
  for (const bool offline : {false, true}) {
    settings.offline = offline;
    request.split = "test_prefs";
    EXPECT_EQ(outcome(), file);
    request.split = "train_prefs";
    expect_refused("dpo_hpc download");
  }
  request.split = "train";
  expect_refused("Choose one of: test_prefs, train_prefs, train_sft");
  fs::remove_all(root / "trees");  // as `datasets` leaves a cache
  request.split = "test_prefs";
  EXPECT_EQ(outcome(), file);
}

TEST_F(HubDataset, AHalfDownloadedCommitLeavesTheOlderOneInUse) {
  publish("train.csv");
  EXPECT_EQ(outcome(), "train.csv");
  publish("train-1.csv train-2.csv test.csv");
  tamper = [](const Request& asked, Reply& reply) {
    if (asked.path.ends_with("train-2.csv")) reply.status = 503;
  };
  EXPECT_EQ(outcome(), "train.csv");
  request.split = "test";
  EXPECT_EQ(outcome(), "test.csv");
  request.split = "train";
  expect_refused("HTTP 503");
}

TEST_F(HubDataset, RetriesPagesThatFailOrStall) {
  publish(kHhRlhf);
  settings.metadata_timeout = std::chrono::seconds(1);
  tamper = [count = 0](const Request& asked, Reply& reply) mutable {
    if (!asked.path.ends_with("cursor=1")) return;
    if (++count == 1) reply.status = 429;
    if (count == 2) reply.cut_after = 20;
    if (count == 3) reply = {.body = reply.body, .cut_after = 0, .stalls = true};
  };
  EXPECT_EQ(outcome(), "harmless-base/train.jsonl.gz helpful-base/train.jsonl.gz");
}

TEST_F(HubDataset, APageElsewhereGetsNoToken) {
  publish("a.csv");
  test::LoopbackServer elsewhere([](const Request&) { return Reply{.body = "[]"}; });
  tamper = [&](const Request& asked, Reply& reply) {
    if (asked.path.find("/tree/") != std::string::npos) reply.headers = {"Link: <" + elsewhere.url() + "/2>; rel=next"};
  };
  EXPECT_EQ(outcome(), "a.csv");
  for (const Request& asked : server.take_requests()) EXPECT_EQ(asked.authorization, std::string("Bearer ") + kToken);
  const std::vector<Request> seen = elsewhere.take_requests();
  ASSERT_EQ(seen.size(), 1);
  EXPECT_EQ(seen[0].authorization, "");
}

TEST_F(HubDataset, ExplainsRefusals) {
  for (const std::string& name : {std::string("../../../outside.csv"), (scratch / "outside.csv").string()}) {
    publish("a.csv " + name);
    expect_refused("name is unsafe");
  }
  EXPECT_TRUE(fs::is_empty(scratch.path()));

  const std::vector<std::tuple<std::string, Reply, std::string>> replies{
      {"/revision/", {401, {"X-Error-Code: RepoNotFound"}}, "no such data set"},
      {"/revision/", {404, {"X-Error-Code: RevisionNotFound"}}, "no such revision as 'main'"},
      {"/revision/", {200, {}, "Sign in to this network"}, "does not answer like a Hub"},
      {"/revision/", {200, {}, R"({"sha": "../outside"})"}, "does not answer like a Hub"},
      {"/tree/", {200, {}, "{}"}, "does not answer like a Hub"},
      {"/tree/", {200, {"Link: </tree/again>; rel=\"next\""}, "[]"}, "has no end"},
      {"/resolve/", {403, {"X-Error-Code: GatedRepo"}}, "the data set is gated"},
      {"/resolve/", {404}, "lists a.csv, and does not give it"},
  };
  for (const auto& row : replies) {
    publish("a.csv");
    tamper = [&](const Request& asked, Reply& reply) {
      if (asked.path.find(std::get<0>(row)) != std::string::npos) reply = std::get<1>(row);
    };
    expect_refused(std::get<2>(row));
  }
}

}  // namespace
}  // namespace dpo
