// One rule at a time, on a tokenizer that is small enough to follow by eye.

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "io/json.hpp"
#include "io/tokenizer/tokenizer.hpp"
#include "tests/support/files.hpp"
#include "tests/support/refusal.hpp"

namespace dpo {
namespace {
using Ids = std::vector<std::int32_t>;

constexpr const char* kTiny = R"({
  "added_tokens": [{"id": 1, "content": "<s>", "special": true}],
  "normalizer": {"type": "Sequence", "normalizers": [
    {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
  "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [1]}},
                     "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
  "model": {"type": "BPE", "unk_token": "<unk>", "byte_fallback": true, "merges": ["▁ a", ["a", "b"], "1 1"],
            "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "b": 5, "▁a": 6, "ab": 7, "ba": 8, "1": 9,
                      "11": 10, "<0x0A>": 11, "Ġ": 12, "é": 13}}
})";

/// `files` maps names, less ".json", to contents; "tokenizer" is a merge patch to kTiny.
Tokenizer load(const std::string& files) {
  Json contents = Json::parse("{" + files + "}");
  Json file = Json::parse(kTiny);
  file.merge_patch(contents.value("tokenizer", Json::object()));
  contents["tokenizer"] = file;
  const test::Scratch folder;
  for (const auto& item : contents.items()) folder.write(item.key() + ".json", item.value().dump());
  return Tokenizer(folder.path());
}

struct Case {
  std::string files;
  std::string text;
  Ids ids;
};

void expect_ids(const std::vector<Case>& cases) {
  for (const Case& rule : cases) EXPECT_EQ(load(rule.files).encode(rule.text, false), rule.ids) << rule.files;
}

std::string settings(const std::string& keys) { return R"("tokenizer_config": {)" + keys + "}"; }
std::string llama(const std::string& keys = "") {
  return settings(R"("tokenizer_class": "LlamaTokenizerFast")" + keys);
}
std::string model_type(const std::string& name) { return R"("config": {"model_type": ")" + name + R"("},)"; }
/// Without the normalizer, so that no word mark is added.
std::string bare(const std::string& keys) { return R"("tokenizer": {"normalizer": null, )" + keys + "}"; }

TEST(TokenizerRules, TheSizeCoversAnIdThatOnlyThePostProcessorNames) {
  EXPECT_EQ(load(R"("tokenizer": {"post_processor": {"special_tokens": {"<s>": {"ids": [99]}}}})").size(), 100);
}

TEST(TokenizerRules, TheClassDependsOnTheModelTypeAndTheSettings) {
  const std::string text = " a<s>a";
  const Ids as_in_file{3, 6, 1, 6};
  expect_ids({
      {"", text, as_in_file},
      {llama(), text, {6, 1, 4}},
      {llama(R"(, "legacy": true)"), text, {6, 1, 6}},
      {llama(R"(, "add_prefix_space": false)"), "a", {4}},
      {model_type("llama") + llama(), text, {6, 1, 4}},
      {model_type("mistral") + llama(), text, as_in_file},
      {model_type("phi3") + llama(), text, as_in_file},
      {model_type("qwen2") + llama(), " 11", {12, 9, 9}},
      {model_type("qwen3") + settings(R"("tokenizer_class": "PreTrainedTokenizerFast")"), text, as_in_file},
      {model_type("gemma3_text") + settings(""), "a a??", {4, 6, 0}},
      {settings(R"("tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true)"), "11", {12, 10}},
      {R"("tokenizer": {"decoder": {"type": "ByteLevel"}},)" + llama(), text, as_in_file},
  });
}

TEST(TokenizerRules, ThePostProcessorAloneDecidesAboutBos) {
  EXPECT_EQ(load(llama(R"(, "add_bos_token": false, "add_eos_token": true)")).encode("a", true), Ids({1, 6}));
  const std::string no_processor = R"("tokenizer": {"post_processor": null},)";
  EXPECT_EQ(load(no_processor + llama(R"(, "add_bos_token": true)")).encode("a", true), Ids({6}));
}

TEST(TokenizerRules, AddedTokensObeyTheirFlags) {
  const auto token = [](const std::string& keys) {
    return settings(R"("added_tokens_decoder": {"99": {"content": "<x>", )" + keys + "}}");
  };
  expect_ids({
      {token(R"("normalized": false)"), "a <x> a", {6, 3, 14, 3, 6}},
      {token(R"("normalized": false, "lstrip": true)"), "a \u3000<x> a", {6, 14, 3, 6}},
      {token(R"("normalized": false, "rstrip": true)"), "a <x>\n a", {6, 3, 14, 6}},
      {token(R"("normalized": false, "single_word": true)"), "é<x> <x>", {3, 13, 0, 0, 0, 3, 14}},
      {token(R"("normalized": true)"), "a <x>a<x>", {6, 14, 4, 0, 0, 0}},
      {R"("added_tokens": {"<x>b": 15, "<x>": 14}, "tokenizer": {"normalizer": null})", "<x>b<x>a", {15, 14, 4}},
      {R"("special_tokens_map": {"eos_token": {"content": "</s>", "rstrip": true}})", "</s> a", {2, 6}},
      {settings(R"("split_special_tokens": true)"), "<s>", {3, 0, 0, 0}},
  });
}

TEST(TokenizerRules, BpeObeysItsOptions) {
  expect_ids({
      {bare(R"("model": {})"), "ba111\n??", {5, 4, 10, 9, 11, 0, 0}},
      {bare(R"("model": {"ignore_merges": true})"), "ba", {8}},
      {bare(R"("model": {"byte_fallback": false, "fuse_unk": true})"), "a\n?a", {4, 0, 4}},
      {bare(R"("model": {"unk_token": null})"), "a?b", {7}},
  });
}

TEST(TokenizerRules, StagesCutAndChangeText) {
  const auto split = [](const std::string& behavior) {
    return bare(R"("pre_tokenizer": {"type": "Split", "pattern": {"Regex": "[a1]"}, "behavior": ")" + behavior + "\"}");
  };
  expect_ids({
      {split("Isolated"), "ab11", {4, 5, 9, 9}},
      {split("Removed"), "ab11", {5}},
      {split("Contiguous"), "ab11", {4, 5, 10}},
      {split("MergedWithNext"), "ab11", {7, 9, 9}},
      {split("MergedWithPrevious"), "ab11", {4, 5, 9, 9}},
      {bare(R"("pre_tokenizer": {"type": "Digits", "individual_digits": true})"), "ab11", {7, 9, 9}},
      {bare(R"("pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "add_prefix_space": true})"),
       "b a",
       {3, 5, 6}},
      {R"("tokenizer": {"normalizer": {"type": "NFC"}})", "ae\u0301\uAC00\u11A7", {4, 13, 0, 0}},
      {R"("tokenizer": {"normalizer": {"type": "NFKC"}})", "\u246A", {10}},
  });
}

TEST(TokenizerRules, SpecialTokensHaveNamesAndIds) {
  const Tokenizer tokenizer = load(llama(R"(, "bos_token": null, "pad_token": {"content": "<pad>"},
      "image_token": "<image>", "add_bos_token": true, "additional_special_tokens": ["<tool>"])"));
  const std::map<std::string, std::string> expected{
      {"eos_token", "</s>"}, {"unk_token", "<unk>"}, {"pad_token", "<pad>"}, {"image_token", "<image>"}};
  EXPECT_EQ(tokenizer.special_tokens(), expected);
  EXPECT_EQ(tokenizer.encode("<pad><image><tool></s>", false), Ids({14, 15, 16, 2}));
  EXPECT_EQ(tokenizer.size(), 17);
  EXPECT_EQ(tokenizer.id_of("ab"), 7);
  EXPECT_EQ(tokenizer.id_of("abc"), std::nullopt);
}

TEST(TokenizerRules, DecodingSkipsUnknownIdsAndMarksBrokenCharacters) {
  EXPECT_EQ(load(llama()).decode(Ids{6, -1, 11, 999, 6, 2}), "a\n a</s>");
  EXPECT_EQ(load(settings(R"("tokenizer_class": "GPT2Tokenizer")")).decode(Ids{12, 13, 4}), " \uFFFDa");
}

TEST(TokenizerRules, VocabulariesAreTheSameUnlessAnIdDiffers) {
  const Tokenizer padded = load(settings(R"("pad_token": "<pad>")"));
  EXPECT_TRUE(padded.same_vocabulary(load("")));
  EXPECT_FALSE(padded.same_vocabulary(load(settings(R"("eos_token": "<end>", "pad_token": "<pad>")"))));
  EXPECT_FALSE(padded.same_vocabulary(load(R"("tokenizer": {"model": {"vocab": {"a": 5, "b": 4}}})")));
}

void expect_mention(const std::string& message, const std::string& part) {
  EXPECT_NE(message.find(part), std::string::npos) << "'" << part << "' is not in: " << message;
}

TEST(TokenizerRefusals, NameTheFileAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {bare(R"("model": {"type": "Unigram", "vocab": [["a", 0.5]]})"), "tokenizer.json: the model 'Unigram'"},
      {R"("tokenizer": {"normalizer": {"type": "Precompiled"}})", "tokenizer.json: the normalizer 'Precompiled'"},
      {bare(R"("pre_tokenizer": {"type": "UnicodeScripts"})"), "the pre-tokenizer 'UnicodeScripts'"},
      {bare(R"("post_processor": {"type": "BertProcessing"})"), "the post-processor 'BertProcessing'"},
      {bare(R"("decoder": {"type": "CTC"})"), "the decoder 'CTC'"},
      {bare(R"("model": {"dropout": 0.1})"), "'dropout'"},
      {bare(R"("model": {"end_of_word_suffix": "</w>"})"), "'end_of_word_suffix'"},
      {bare(R"("model": {"merges": ["b b"]})"), "needs 'bb'"},
      {bare(R"("model": {"merges": ["a b", ["a"]]})"), "merge 2 is not a pair"},
      {bare(R"("model": {"vocab": {"c": 4000000000}})"), "the id of 'c'"},
      {bare(R"("model": null)"), "tokenizer.json: is malformed"},
      {bare(R"("pre_tokenizer": {"type": "Split", "pattern": {"Regex": "("}, "behavior": "Isolated"})"), "pattern '('"},
      {bare(R"("decoder": )" + std::string(99, '[') + std::string(99, ']')), "nests more than 64"},
      {settings(R"("tokenizer_class": "T5Tokenizer")"), "tokenizer_config.json: the tokenizer_class 'T5Tokenizer'"},
      {settings(R"("eos_token": 2)"), "tokenizer_config.json: is malformed"},
      {R"("special_tokens_map": {"eos_token": 2})", "special_tokens_map.json: is malformed"},
      {R"("added_tokens": {"<x>": "14"})", "added_tokens.json: is malformed"},
  };
  for (const auto& entry : cases) expect_mention(test::refusal([&] { load(entry.first); }), entry.second);
}

TEST(TokenizerRefusals, AFolderWithoutAUsableFileIsPointedElsewhere) {
  const test::Scratch folder;
  const auto refusal = [&] { return test::refusal([&] { const Tokenizer tokenizer(folder.path()); }); };
  expect_mention(refusal(), "has no tokenizer.json");
  folder.write("tokenizer.model", "");
  expect_mention(refusal(), "SentencePiece");
  expect_mention(refusal(), "tokenizer_name_or_path");
  folder.write("tokenizer.json", "{\n\"model\": {");
  expect_mention(refusal(), "line 2");
  folder.write("tokenizer.json", std::string("\xEF\xBB\xBF") + kTiny + "\r\n");
  EXPECT_EQ(refusal(), "");
}

TEST(TokenizerRefusals, TextMustBeUtf8) {
  expect_mention(test::refusal([] { static_cast<void>(load("").encode("a\xE4\xB8", false)); }), "not valid UTF-8");
}

}  // namespace
}  // namespace dpo
