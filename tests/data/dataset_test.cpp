// These tests hold on any number of ranks; CTest also runs the suite on three.

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <set>

#include "io/files.hpp"
#include "io/tables/table.hpp"
#include "kernels/handle.hpp"
#include "src/data/example_store.hpp"
#include "src/data/truncation.hpp"
#include "tests/data/reading.hpp"
#include "tests/support/refusal.hpp"

namespace dpo::test {
namespace {

using namespace std::string_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::IsEmpty;
using Range = Completion::Range;

const std::string kRow = R"({"prompt": "1", "chosen": "23", "rejected": "4"})";

std::string repeated(const std::string& text, std::size_t times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

/// What rank 0 prints.
std::string inspected(const DataOptions& data, std::string_view model, const std::string& file, bool json = false,
                      const std::vector<std::string>& rows = {}) {
  Options options = options_with(data);
  options.dataset_name = file;
  const Scratch scratch;
  {
    const Handle<std::FILE*, std::fclose> out(std::fopen((scratch / "out").c_str(), "w"));
    PairSource(options, golden_model(model), 0).inspect(world(), {rows}, json, out.get());
  }
  std::string text = read_text(scratch / "out");
  EXPECT_EQ(text.empty(), !world().leads());
  world().broadcast(text);
  return text;
}

TEST(Data, GivesTrlsTokenIds) {
  for (const char* model : {"llama", "llama2", "mistral", "qwen2", "qwen3"}) {
    for (const char* data : {"standard.jsonl", "chat.jsonl", "implicit.jsonl"}) {
      EXPECT_EQ(inspected({.token_boundary = "trl"}, model, golden_dir() / "data" / data, true),
                read_text(golden_dir() / "tokens" / model / data))
          << model << ' ' << data;
    }
  }
}

TEST(Data, LosslessDiffersFromTrlOnlyWhereItSaysSo) {
  for (const char* model : {"llama", "llama2", "mistral", "qwen2", "qwen3"}) {
    for (const char* data : {"standard.jsonl", "chat.jsonl", "implicit.jsonl"}) {
      const std::string rows = read_text(golden_dir() / "data" / data);
      const Dataset lossless = Reading(golden_model(model), {.apply_chat_template = false}).load(rows);
      const Dataset trl = Reading(golden_model(model), {.token_boundary = "trl"}).load(rows);
      EXPECT_EQ(lossless.fingerprint == trl.fingerprint, lossless.notes.empty()) << model << ' ' << data;
    }
  }
}

TEST(Data, FilesAsPeopleSaveThemReadLikeACleanOne) {
  const Reading reading(golden_model("qwen2"));
  const std::uint64_t clean = reading.load(kRow + "\n" + kRow + "\n").fingerprint;
  const std::vector<std::pair<std::string, int>> cases{
      {kRow + "\n" + kRow, 2},
      {"\xEF\xBB\xBF" + kRow + "\r\n\xEF\xBB\xBF" + kRow + "\r\n", 2},
      {kRow + "\r" + kRow + "\r", 2},
      {"\n \t\r\n  " + kRow + " \t\n\n" + kRow + "\n\n\n", 5},
  };
  for (const auto& [text, last_line] : cases) {
    const Dataset dataset = reading.load(text);
    EXPECT_EQ(dataset.fingerprint, clean) << text;
    EXPECT_EQ(dataset.pairs.at(1).line, last_line) << text;
  }
  EXPECT_NE(reading.load(kRow).fingerprint, clean);
}

TEST(Data, ABrokenLineIsRefusedWithItsPlaceAndCause) {
  const std::string answers =
      R"("chosen": [{"role": "assistant", "content": "a"}], "rejected": [{"role": "assistant", "content": "b"}])";
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"prompt": "1", "chosen": "2)", "ends before its JSON does"},
      {kRow + ",", "not valid JSON (byte 49"},
      {kRow + "\0x"s, "NUL byte"},
      {"{'prompt': 1}", "not valid JSON"},
      {"[1]", "a JSON array, not an object"},
      {"{\"prompt\": \"caf\xE9\"}", "not UTF-8"},
      {R"({"prompt": "\ud83d"})", "surrogate"},
      {R"({"score": 1e999})", "too large"},
      {R"({"a": )" + repeated("[", 100000), "64 levels"},
      {"{" + repeated(R"("a": 1,)", 2000), "1024 keys"},
      {repeated("x", kLargestRow + 1), "longer than 16 MiB"},
      {R"({"prompt": "1", "Chosen\u001b": "2"})", R"(no `chosen` (its columns: 'prompt', 'Chosen\u001b'))"},
      {R"({"prompt": "1", "chosen": "2", "rejected": null})", "`rejected` is a JSON null"},
      {R"({"prompt": 1, "chosen": "2", "rejected": "3"})", "`prompt` is a JSON number"},
      {R"({"prompt": "1", "chosen": "2", "rejected": []})", "the same way"},
      {R"({"prompt": "1", "chosen": [], "rejected": []})", "empty list"},
      {R"({"task": "Add 1 and 1", "chosen": "2", "rejected": "3"})", "'task' may be it"},
      {R"({"question": "1", "query": "4", "chosen": "2", "rejected": "3"})", "may be 'question' or 'query'"},
      {R"({"Prompt": "1", "PROMPT": "4", "chosen": "2", "rejected": "3"})", "both 'Prompt' and 'PROMPT'"},
      {R"({"chosen": "2", "rejected": "3", "response_j": "4", "response_k": "5"})", "or `response_j` and"},
      {R"({"data": [{"chosen": "2", "rejected": "3"}]})", "inside 'data'"},
      {R"({"prompt": "1", "chosen": "2", "rejected": "3", "images": ["a.png"]})", "only text is trained"},
      {R"({"prompt": "1", "chosen": "2", "rejected": "3", "history": ["a"]})", "not a list of earlier turns"},
      {R"({"prompt_ids": [1], "chosen_ids": [-100], "rejected_ids": [2]})", "-100, which is no token id"},
      {R"({"prompt_ids": [1], "chosen_ids": [1], "rejected_ids": [2], "chosen_scored": [[0, 2]]})", "within the"},
      {"{" + answers + "}", "has no prompt"},
      {R"({"prompt": ["1"], )" + answers + "}", "message 1 of `prompt` is a JSON string"},
      {R"({"prompt": [{"from": "human"}], )" + answers + "}", "a turn of 'human' has no `value`"},
      {R"({"prompt": [{"by": "me"}], )" + answers + "}", "no string `role` (its keys: 'by')"},
      {R"({"chosen": {"0": "a"}, "rejected": {"0": "b"}})", "column by column"},
      {"```", "Markdown fence"},
      {"// the rest", "a comment"},
      {R"({"prompt": ["1",]})", "a comma before a closing bracket"},
      {R"({"prompt": [{"role": "user"}], )" + answers + "}", "no `content`"},
      {R"({"prompt": [{"role": "user", "content": 1}], )" + answers + "}", "a JSON number as its `content`"},
      {R"({"prompt": [{"role": "user", "content": [{"type": "image"}]}], )" + answers + "}", "not text"},
      {R"({"prompt": [)" + repeated("0,", 600) + "0], " + answers + "}", "512 messages"},
      {R"({"prompt": [{"role": "user", "content": "", "tool_calls": 5}], )" + answers + "}", "as its `tool_calls`"},
      {R"({"prompt": "1", "tools": "[", )" + answers + "}", "`tools` is a string"},
      {R"({"prompt": "1", "tools": 1, )" + answers + "}", "`tools` is a JSON number"},
      {R"({"prompt": "1", "chat_template_kwargs": [], )" + answers + "}", "Make it an object"},
      {R"({"prompt": "1", "chat_template_kwargs": {"messages": 1}, )" + answers + "}", "sets `messages`"},
      {R"({"prompt": [{"role": "assistant", "content": "1"}], )" + answers + "}", "must take turns"},
  };
  const Reading reading(golden_model("llama2"));
  for (const auto& broken : cases) {
    const std::string rows = fmt::format("{0}\n\n{1}\n{0}\n", kRow, broken.first);
    EXPECT_THAT(refusal([&] { (void)reading.load(rows); }),
                AllOf(HasSubstr("rows.jsonl:3: "), HasSubstr(broken.second)));
  }
}

TEST(Data, NoRowsAreRefused) {
  const Reading reading(golden_model("qwen2"));
  for (const char* text : {"", "\n\n", "[]", "prompt,chosen,rejected\n"}) {
    EXPECT_THAT(refusal([&] { (void)reading.load(text); }), HasSubstr("rows.jsonl: holds no pair"));
  }
  const PairSource source(Options(), golden_model("qwen2"), 0);
  EXPECT_THAT(refusal([&] { (void)source.load("absent.jsonl", world()); }), HasSubstr("absent.jsonl: cannot be read"));
}

TEST(Data, ManyBatchesKeepTheFilesOrderAndReportItsFirstBrokenLine) {
  constexpr int kRows = 3000;
  const std::string padding(3000, ' ');
  const auto rows = [&](int first_broken) {
    std::string text;
    for (int line = 1; line <= kRows; ++line) {
      const bool broken = line >= first_broken && (line - first_broken) % 7 == 0;
      text += fmt::format(R"({{"prompt": "{}", "chosen": {}, "rejected": "b"}}{}{})", line, broken ? "0" : R"("a")",
                          padding, '\n');
    }
    return text;
  };
  const Reading reading(golden_model("qwen2"));
  const Dataset dataset = reading.load(rows(kRows + 1));
  ASSERT_EQ(std::ssize(dataset.pairs), kRows);
  for (int line = 1; line <= kRows; ++line) {
    ASSERT_EQ(dataset.pairs.at(line - 1).line, line);
    ASSERT_EQ(reading.tokenizer().decode(dataset.pairs.at(line - 1).prefix), std::to_string(line));
  }
  const std::string too_long(kLargestRow + 1, 'x');
  for (const int line : {1, 500, 2222, kRows}) {
    EXPECT_THAT(refusal([&] { (void)reading.load(rows(line) + too_long); }),
                HasSubstr(fmt::format(".jsonl:{}: ", line)));
  }
}

TEST(Data, TokensBeyondTheModelAreRefused) {
  const Reading reading(golden_model("qwen2"));
  const std::string file = reading.write(kRow);
  const std::int32_t eos = reading.tokenizer().id_of("<|im_end|>").value_or(0);
  EXPECT_THAT(refusal([&] { (void)PairSource(Options(), golden_model("qwen2"), eos).load(file, world()); }),
              HasSubstr(":1: the token '<|im_end|>'"));
  EXPECT_EQ(PairSource(Options(), golden_model("qwen2"), eos + 1).load(file, world()).pairs.size(), 1U);
}

TEST(Data, WhatMaxLengthDropsOrCutsIsCounted) {
  const std::string full = R"({"prompt": "1234", "chosen": "5", "rejected": "6"})"
                           "\n";
  const Reading reading(golden_model("qwen2"), {.apply_chat_template = false, .max_length = 4});  // a digit is a token
  const Dataset dataset =
      reading.load(kRow + "\n" + repeated(full, 6) + R"({"prompt": "12", "chosen": "345", "rejected": "346"})");
  EXPECT_EQ(dataset.pairs.size(), 2U);
  EXPECT_THAT(dataset.notes, ElementsAre(HasSubstr("dropped 6 of 8 pairs (lines 2, 3, 4, 5, 6, ...): the prompt alone"),
                                         HasSubstr("cut 1 of 8 pairs (line 8)"),
                                         HasSubstr("(line 8) the two answers are identical once cut")));
  EXPECT_THAT(refusal([&] { (void)reading.load(full); }), AllOf(HasSubstr("No pair is left"), HasSubstr("max_length")));
}

TEST(Data, InspectShowsWhatIsScored) {
  const Reading reading(golden_model("qwen2"));
  const std::string file = reading.write(R"({"prompt": "1\n\u001b\u009b", "chosen": "23", "rejected": "4"})"
                                         "\n"
                                         R"({"prompt": "123456789", "chosen": "1", "rejected": "2"})");
  EXPECT_THAT(inspected({.max_length = 7}, "qwen2", file),
              AllOf(HasSubstr("1 of 2 pairs kept"), HasSubstr("  shared    1\\n\\u001b\\u009b\n"),
                    HasSubstr("  chosen    ⟦23⟧\n"), HasSubstr("  rejected  ⟦4<|im_end|>⟧\n"),
                    HasSubstr("prompt + longer answer  " + repeated("        8", 5) + "      8.0\n"),
                    HasSubstr("computes 9 tokens and scores 4"), HasSubstr("dropped 1 of 2 pairs (line 2)")));
  EXPECT_EQ(std::ranges::count(inspected({.max_length = 7}, "qwen2", file, true), '\n'), 1);
}

TEST(Data, InspectShowsAnyRowThatIsNamed) {
  const Reading reading(golden_model("qwen2"));
  const std::string text = repeated("7", 500);
  const std::string file =
      reading.write(repeated(kRow + "\n", 4) + R"({"prompt": "55", "chosen": "6", "rejected": "6"})" +
                    fmt::format("\n"
                                R"({{"prompt": "{}", "chosen": "8", "rejected": "9"}})",
                                text));
  const auto shown = [&](const std::vector<std::string>& rows) {
    return inspected({.max_length = 9}, "qwen2", file, false, rows);
  };
  EXPECT_THAT(shown({"5", "rows.jsonl:6"}),
              AllOf(HasSubstr("rows.jsonl:5\n  shared    55\n"), HasSubstr("(line 5) the two answers are identical"),
                    HasSubstr("rows.jsonl:6 (dropped)\n  shared    " + text + "\n"), testing::Not(HasSubstr("⟦23"))));
  for (const char* name : {"7", "other.jsonl:5", "five"})
    EXPECT_THAT(refusal([&] { shown({name}); }), HasSubstr("as a note gives it"));
}

TEST(Data, TheDemosPairsAreCleanAndDistinct) {
  const Reading reading(golden_model("qwen2"));
  const std::filesystem::path demo = source_dir() / "configs/demo";
  const Dataset dataset = reading.load(read_text(demo / "train.jsonl") + read_text(demo / "eval.jsonl"));
  EXPECT_THAT(dataset.notes, IsEmpty());
  std::set<TokenIds> prompts;
  for (const Example& pair : dataset.pairs) prompts.insert(joined(pair.prefix, {}));
  EXPECT_EQ(prompts.size(), dataset.pairs.size());
}

TEST(Data, ExamplesAreTheSameInMemoryAndInTheNodesFile) {
  const auto made = [](std::int32_t n) {
    CutExample example{TokenIds(n % 3, n), {{TokenIds(n, 1), {{0, n}}}}, n, n % 2};
    for (std::int32_t more = 0; more < n % 4; ++more) example.completions.push_back({{n, more, 3}, {{0, 1}, {2, 3}}});
    return example;
  };
  for (const std::size_t most_held : {std::size_t{0}, std::size_t{1000}, ExampleStore::kMostHeld}) {
    ExampleStore store(&world(), most_held);
    for (std::int32_t n = 1; n <= 100; ++n) store.add(made(n));
    const Examples pairs = std::move(store).finish();
    std::set<std::uint64_t> hashes;
    for (std::int32_t n = 1; n <= 100; ++n) {
      const Example& pair = pairs.at(n - 1);
      const CutExample want = made(n);
      EXPECT_THAT(pair.prefix, ElementsAreArray(want.prefix));
      ASSERT_EQ(pair.completions.size(), want.completions.size());
      for (std::size_t index = 0; index < want.completions.size(); ++index) {
        EXPECT_THAT(pair.completions[index].tokens, ElementsAreArray(want.completions[index].tokens));
        EXPECT_THAT(pair.completions[index].scored, ElementsAreArray(want.completions[index].scored));
      }
      EXPECT_EQ(std::pair(pair.line, pair.file), std::pair(want.line, want.file));
      hashes.insert(pair.hash);
    }
    EXPECT_EQ(hashes.size(), pairs.size());
    const std::string maps = read_text("/proc/self/maps");
    const std::size_t file = maps.find("dpo_hpc-tokens-");
    ASSERT_EQ(file != std::string::npos, most_held != ExampleStore::kMostHeld);
    if (file == std::string::npos) continue;
    const std::string name = maps.substr(file, maps.find('\n', file) - file);
    EXPECT_THAT(name, HasSubstr("(deleted)"));
    EXPECT_THAT(world().all_gather(name), testing::Each(name));
  }
}

TEST(Truncation, CutsEachSideAndSharesWhatIsCommonAndUnscored) {
  struct Case {
    std::optional<std::int64_t> max_length;
    std::string mode;
    TokenIds prompt;
    TokenIds prefix;
    CutCompletion chosen;
    CutCompletion rejected;
  };
  const std::vector<Case> cases{
      {std::nullopt, "keep_start", {1, 2, 3}, {1, 2, 3}, {{7, 8, 9}, {{0, 3}}}, {{7, 6}, {{0, 2}}}},
      {5, "keep_start", {1, 2, 3}, {1, 2, 3}, {{7, 8}, {{0, 2}}}, {{7, 6}, {{0, 2}}}},
      {6, "keep_end", {1, 2, 3}, {1, 2, 3}, {{7, 8, 9}, {{0, 3}}}, {{7, 6}, {{0, 2}}}},
      {5, "keep_end", {1, 2, 3}, {}, {{2, 3, 7, 8, 9}, {{2, 5}}}, {{1, 2, 3, 7, 6}, {{3, 5}}}},
      {5, "keep_end", {1, 1, 1}, {1, 1}, {{7, 8, 9}, {{0, 3}}}, {{1, 7, 6}, {{1, 3}}}},
      {2, "keep_end", {1, 2, 3}, {}, {{8, 9}, {{1, 2}}}, {{7, 6}, {{1, 2}}}},
      {9, "keep_start", {}, {7}, {{8, 9}, {{0, 2}}}, {{6}, {{0, 1}}}},
  };
  for (const Case& want : cases) {
    SCOPED_TRACE(&want - cases.data());
    Remarks remarks;
    const CutExample pair = truncate({want.prompt, {7, 8, 9}, {7, 6}, 1, {{0, 3}}, {{0, 2}}},
                                     {.max_length = want.max_length, .truncation_mode = want.mode}, remarks);
    EXPECT_EQ(pair.prefix, want.prefix);
    EXPECT_EQ(pair.completions[0].tokens, want.chosen.tokens);
    EXPECT_EQ(pair.completions[0].scored, want.chosen.scored);
    EXPECT_EQ(pair.completions[1].tokens, want.rejected.tokens);
    EXPECT_EQ(pair.completions[1].scored, want.rejected.scored);
  }
}

TEST(Truncation, DropKeepsWholePairsOnly) {
  for (const std::int64_t limit : {5, 6}) {
    Remarks remarks;
    truncate({{1, 2}, {6, 7, 8, 9}, {5}, 1, {{0, 4}}, {{0, 1}}}, {.max_length = limit, .truncation_mode = "drop"},
             remarks);
    EXPECT_EQ(remarks.drop_pair(), limit == 5);
    EXPECT_FALSE(remarks.has(Remark::kCut));
  }
}

TEST(Truncation, LimitsThePromptAndTheAnswersOnTheirOwn) {
  struct Case {
    DataOptions options;
    TokenIds prompt;
    TokenIds prefix;
    TokenIds chosen;
  };
  const std::vector<Case> cases{
      {{.max_prompt_length = 2}, {1, 2, 3}, {2, 3}, {6, 7, 8, 9}},
      {{.max_completion_length = 2}, {1, 2, 3}, {1, 2, 3}, {6, 7}},
      {{.max_length = 3, .max_prompt_length = 2}, {1, 2, 3}, {2, 3}, {6}},
      {{.max_length = 9, .truncation_mode = "proportional"}, {1, 2, 3, 4, 5, 6}, {1, 2, 3, 4, 5}, {6, 7, 8, 9}},
      {{.max_length = 5, .truncation_mode = "proportional"}, {1, 2}, {1, 2}, {6, 7, 8}},
      {{.max_length = 6, .truncation_mode = "proportional"}, {1, 2, 3, 4, 5}, {1, 2, 3, 4}, {6, 7}},
  };
  for (const Case& want : cases) {
    SCOPED_TRACE(&want - cases.data());
    Remarks remarks;
    const CutExample pair = truncate({want.prompt, {6, 7, 8, 9}, {5}, 1, {{0, 4}}, {{0, 1}}}, want.options, remarks);
    EXPECT_EQ(pair.prefix, want.prefix);
    EXPECT_EQ(pair.completions[0].tokens, want.chosen);
    EXPECT_THAT(pair.completions[0].scored, ElementsAre(Range{0, static_cast<std::int32_t>(want.chosen.size())}));
    EXPECT_TRUE(remarks.has(Remark::kCut) || remarks.has(Remark::kPartCut));
  }
}

TEST(Truncation, ClipsScoredRangesAndDropsASideWithNone) {
  const TokenizedPair whole{{1}, {2, 3, 4, 5, 6}, {2, 7, 8}, 1, {{1, 2}, {3, 5}}, {{2, 3}}};
  Remarks remarks;
  const CutExample pair = truncate(whole, {.max_length = 5}, remarks);
  EXPECT_THAT(pair.prefix, ElementsAre(1, 2));
  EXPECT_THAT(pair.completions[0].scored, ElementsAre(Range{0, 1}, Range{2, 3}));
  EXPECT_FALSE(remarks.drop_pair());
  truncate(whole, {.max_length = 3}, remarks);
  EXPECT_TRUE(remarks.has(Remark::kNothingScored));
}

}  // namespace
}  // namespace dpo::test
