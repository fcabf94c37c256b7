// Whole tokenizers, against ids that Hugging Face's libraries wrote.

#include <gtest/gtest.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "io/json.hpp"
#include "io/tokenizer/tokenizer.hpp"
#include "kernels/handle.hpp"
#include "tests/support/files.hpp"
#include "tests/support/refusal.hpp"

namespace dpo {
namespace {
namespace fs = std::filesystem;
using Ids = std::vector<std::int32_t>;

std::vector<Json> read_lines(const fs::path& path) {
  std::vector<Json> rows;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) rows.push_back(Json::parse(line));
  return rows;
}

std::string gunzip(const fs::path& path) {
  const Handle<gzFile, gzclose> file(gzopen(path.c_str(), "rb"));
  std::string bytes;
  std::array<char, 1 << 16> block{};
  for (int count = 0; (count = gzread(file.get(), block.data(), block.size())) > 0;) bytes.append(block.data(), count);
  return bytes;
}

std::string test_name(const testing::TestParamInfo<std::string>& info) {
  std::string name = info.param;
  std::ranges::replace_if(
      name, [](char letter) { return letter == '-' || letter == '.'; }, '_');
  return name;
}

Tokenizer golden(const std::string& model) { return Tokenizer(test::golden_dir() / "models" / model); }

class PublicTokenizer : public testing::TestWithParam<std::string> {};

TEST_P(PublicTokenizer, GivesTheIdsOfTheFileAloneAndOfTheFolder) {
  const fs::path source = test::public_dir() / "tokenizers" / GetParam();
  if (!fs::exists(source)) GTEST_SKIP() << source << " is absent";
  const std::vector<Json> cases = read_lines(source / "expected.jsonl");
  ASSERT_FALSE(cases.empty());
  const test::Scratch folder;
  folder.write("tokenizer.json", gunzip(source / "tokenizer.json.gz"));

  const Tokenizer alone(folder.path());
  for (const Json& expected : cases) {
    const std::string text = expected["text"];
    EXPECT_EQ(alone.encode(text, false), expected["ids"].get<Ids>()) << text;
    EXPECT_EQ(alone.encode(text, true), expected["ids_with_special_tokens"].get<Ids>()) << text;
    EXPECT_EQ(alone.decode(expected["ids"].get<Ids>()), expected["decoded"].get<std::string>()) << text;
  }

  if (!fs::exists(source / "tokenizer_config.json")) return;
  fs::copy(source / "tokenizer_config.json", folder.path());
  const Tokenizer whole(folder.path());
  for (const Json& expected : cases) {
    const std::string text = expected["text"];
    EXPECT_EQ(whole.encode(text, false), expected.value("autotokenizer_ids", expected["ids"]).get<Ids>()) << text;
  }
}

INSTANTIATE_TEST_SUITE_P(All, PublicTokenizer,
                         testing::Values("gpt2", "llama-2", "llama-2-resaved", "llama-3.2", "mistral-7b-instruct-v0.2",
                                         "olmo-2-dolma2", "phi-3-mini", "qwen2.5", "smollm2"),
                         test_name);

class GoldenTokenizer : public testing::TestWithParam<std::string> {};

TEST_P(GoldenTokenizer, GivesTrlsIdsForPlainPairs) {
  const Tokenizer tokenizer = golden(GetParam());
  const std::string eos = tokenizer.special_tokens().at("eos_token");
  const auto pairs = read_lines(test::golden_dir() / "data/standard.jsonl");
  const auto expected = read_lines(test::golden_dir() / "tokens" / GetParam() / "standard.jsonl");
  ASSERT_EQ(pairs.size(), 24U);
  ASSERT_EQ(expected.size(), pairs.size());
  for (std::size_t row = 0; row < pairs.size(); ++row) {
    const std::string prompt = pairs[row]["prompt"];
    const Ids prompt_ids = tokenizer.encode(prompt, true);
    EXPECT_EQ(prompt_ids, expected[row]["prompt_ids"].get<Ids>()) << prompt;
    for (const std::string side : {"chosen", "rejected"}) {
      const std::string text = prompt + pairs[row][side].get<std::string>();
      const Ids ids = tokenizer.encode(text.ends_with(eos) ? text : text + eos, true);
      EXPECT_EQ(Ids(ids.begin() + std::ssize(prompt_ids), ids.end()), expected[row][side + "_ids"].get<Ids>()) << text;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, GoldenTokenizer,
                         testing::Values("llama", "llama-bnb-nf4", "llama-ref", "llama2", "mistral", "qwen1", "qwen2",
                                         "qwen3"),
                         test_name);

TEST(Tokenizer, ReadsOrRefusesQwensRanks) {
  const std::string ranks = read_text(test::golden_dir() / "models/qwen1/qwen.tiktoken");
  const test::Scratch folder;
  folder.write("qwen.tiktoken", "\xEF\xBB\xBF" + ranks + "\r\nenp6 538 \r\n");
  const Tokenizer tokenizer(folder.path());
  EXPECT_EQ(tokenizer.encode("zzz<|im_end|><|extra_204|>", true), (Ids{538, 541, 746}));
  EXPECT_EQ(tokenizer.special_tokens().at("eos_token"), "<|endoftext|>");

  const std::vector<std::pair<std::string, std::string>> cases{
      {ranks + "enp6", "qwen.tiktoken:539: is not a token"},
      {ranks + "e!p6 538", "is not a token"},
      {ranks + "IQ== 538", "repeats a token"},
      {ranks + "enp6 7", "each once"},
      {ranks + std::string(800, 'e') + " 538", "over 512 bytes"},
      {"IQ== 0", "no token for the byte 0"}};
  for (const auto& [text, words] : cases) {
    folder.write("qwen.tiktoken", text);
    EXPECT_NE(test::refusal([&] { return Tokenizer(folder.path()); }).find(words), std::string::npos) << words;
  }
}

TEST(Tokenizer, ThreadsGetTheIdsThatOneThreadGets) {
  const Tokenizer tokenizer = golden("qwen2");
  const auto rows = read_lines(test::golden_dir() / "data/chat.jsonl");
  const auto encode_all = [&] {
    std::vector<Ids> all;
    for (const Json& row : rows) all.push_back(tokenizer.encode(row.dump() + "<|im_end|>", true));
    return all;
  };
  std::array<std::future<std::vector<Ids>>, 4> results;
  for (auto& result : results) result = std::async(std::launch::async, encode_all);
  const std::vector<Ids> expected = encode_all();
  for (auto& result : results) EXPECT_EQ(result.get(), expected);
}

TEST(Tokenizer, AMegabyteWordIsNotQuadratic) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"llama2", "the"}, {"qwen2", "the"}, {"qwen2", " "}, {"qwen2", "<|im_"}, {"qwen2", "\u0301\u0323"}};
  for (const auto& [model, unit] : cases) {
    std::string word;
    while (word.size() < 1'000'000) word += unit;
    const Tokenizer tokenizer = golden(model);
    const std::clock_t start = std::clock();  // processor time, which a busy machine does not stretch
    const Ids ids = tokenizer.encode(word, false);
    EXPECT_LT(std::clock() - start, 10 * CLOCKS_PER_SEC) << unit;
    EXPECT_EQ(tokenizer.decode(ids).size(), word.size()) << unit;
  }
}

}  // namespace
}  // namespace dpo
