// Layouts, splits, mixtures and the token cache. These tests hold on any number of ranks.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <boost/algorithm/string/replace.hpp>
#include <map>

#include "io/files.hpp"
#include "src/config/run_yaml.hpp"
#include "src/data/permutation.hpp"
#include "tests/data/reading.hpp"
#include "tests/support/refusal.hpp"

namespace dpo::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

/// A folder of data sets whose prompts are numbers. In options, @ stands for the folder.
class Shelf {
 public:
  Shelf() {
    put("a.jsonl", 0, 10);
    put("b.jsonl", 100, 106);
    put("set/train.jsonl", 20, 24);
    put("set/validation.jsonl", 30, 32);
    put("set/test.jsonl", 40, 43);
    put("parts/x/1.jsonl", 50, 52);
    put("parts/x/y/2.jsonl", 52, 54);
  }

  void put(const std::string& name, int first, int end) const {
    std::string rows;
    for (int row = first; row < end; ++row)
      rows += fmt::format(R"({{"prompt": "{}", "chosen": "a", "rejected": "b"}}{})", row, '\n');
    write(name, rows);
  }

  void write(const std::string& name, std::string_view text) const {
    fs::create_directories((scratch_ / name).parent_path());
    scratch_.write(name, text);
  }

  [[nodiscard]] PairSource source(const std::string& yaml) const {
    const Options options =
        parse_options(boost::replace_all_copy("{" + yaml + "}", "@", scratch_.path().string()), "run.yaml");
    EXPECT_EQ(parse_options(to_yaml(options), "run.yaml"), options);
    return {cached_in(scratch_, options), golden_model("qwen2"), 0};
  }

  /// The prompts to train on, and after a bar those to evaluate on.
  [[nodiscard]] std::string prompts(const std::string& yaml) const {
    const PairSource pairs = source(yaml);
    const auto text_of = [&](const Dataset& dataset) {
      std::vector<std::string> texts;
      for (const Example& pair : dataset.pairs) texts.push_back(pairs.tokenizer().decode(pair.prefix));
      return fmt::to_string(fmt::join(texts, " "));
    };
    const std::string training = text_of(pairs.training(world()));
    const std::optional<Dataset> evaluation = pairs.evaluation(world());
    return evaluation ? training + " | " + text_of(*evaluation) : training;
  }

  [[nodiscard]] const fs::path& path() const { return scratch_.path(); }

 private:
  Scratch scratch_;
};

TEST(Data, OptionsSelectTheRowsThatDatasetsSelects) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"dataset_name: '@/b.jsonl', eval_strategy: steps", "100 101 102 103 104 105"},
      {"dataset_name: '@/a.jsonl', dataset_train_split: 'train[2:4]'", "2 3"},
      {"dataset_name: '@/a.jsonl', dataset_train_split: 'train[:25%]+train[-1:]'", "0 1 9"},
      {"dataset_name: '@/a.jsonl', dataset_train_split: 'train[:35%]', dataset_test_split: 'train[80%:]'",
       "0 1 2 3 | 8 9"},
      {"dataset_name: '@/?.jsonl', dataset_train_split: 'train[8:12]'", "8 9 100 101"},
      {"dataset_name: '@/parts/**/*.jsonl'", "50 51 52 53"},
      {"dataset_name: '@/parts', data_dir: x/y", "52 53"},
      {"dataset_name: '@/set'", "20 21 22 23"},
      {"dataset_name: '@/set', eval_strategy: epoch, max_samples: 2", "20 21 | 40 41"},
      {"dataset_name: '@/set', dataset_train_split: test+validation, max_samples: 4", "40 41 42 30"},
      {"dataset_name: '@/set', dataset_test_split: validation", "20 21 22 23 | 30 31"},
      {"dataset_name: '@/set', eval_dataset_name: '@/parts'", "20 21 22 23 | 50 51 52 53"},
      {"dataset_name: '@/set', data_files: [validation.jsonl]", "30 31"},
      {"data_files: {train: '@/set/test.jsonl', test: '@/set/v*'}", "40 41 42 | 30 31"},
      {"dataset_name: '@/a.jsonl', test_split_size: 0.25", "1 2 3 4 7 8 9 | 0 5 6"},
      {"dataset_name: '@/a.jsonl', test_split_size: 4, dataset_seed: 7", "2 3 4 5 6 9 | 0 1 7 8"},
      {"datasets: ['@/set', {path: '@/set', split: 'test[:1]'}], eval_datasets: ['@/set']",
       "20 21 22 23 40 | 40 41 42"},
      {"datasets: [{path: '@/a.jsonl', fraction: 1}, {path: '@/b.jsonl', fraction: 3}]", "0 1 100 101 102 103 104 105"},
      {"datasets: [{path: '@/a.jsonl', weight: 0.29}, {path: '@/set', count: 6}]", "0 1 20 20 21 21 22 23"},
      {"datasets: [{path: '@/a.jsonl', weight: 0.5, shuffle: true}, {path: '@/b.jsonl', shuffle: true}], "
       "test_split_size: 3, shuffle_before_split: true, dataset_seed: 0",
       "2 3 6 7 100 102 104 105 | 4 101 103"},
  };
  const Shelf shelf;
  for (const char* start : {"first", "cached"}) {
    for (const auto& [yaml, prompts] : cases) EXPECT_EQ(shelf.prompts(yaml), prompts) << start << ": " << yaml;
  }
  const std::vector<std::uint32_t> order = numpy_permutation(1000, (std::uint64_t{1} << 40) + 3);
  EXPECT_THAT(std::vector(order.begin(), order.begin() + 6), ElementsAre(517, 234, 394, 267, 297, 527));
}

TEST(Data, LargeFilesAreSampledUntilTheirTokensAreCached) {
  const Shelf shelf;
  std::string rows;
  for (int row = 0; row < 3000; ++row)
    rows += fmt::format(R"({{"prompt": "{}", "chosen": "a", "rejected": "b"}}{:2000})", row % 10, ' ') + '\n';
  shelf.write("large.jsonl", rows);
  const std::string large = "dataset_name: '@/large.jsonl', ";
  const std::vector<std::pair<std::string, int>> cases{
      {large, 3000},
      {large + "dataset_train_split: 'train[50%:]', test_split_size: 500", 1000},
      {"datasets: [{path: '@/large.jsonl', weight: 2}, '@/a.jsonl']", 6010},
      {large + "max_samples: 100", 0},
      {"dataset_name: '@/a.jsonl'", 0},
  };
  for (const auto& [yaml, count] : cases) {
    const Dataset sample = shelf.source(yaml).training_or_sample(world());
    EXPECT_NEAR(sample.stands_for, count, 2) << yaml;
    EXPECT_LE(sample.rows, 130) << yaml;
  }
  const PairSource source = shelf.source(large);
  const std::uint64_t whole = source.training(world()).fingerprint;
  EXPECT_EQ(source.training_or_sample(world()).fingerprint, whole);

  shelf.write("large.jsonl", "{}\n" + rows);
  EXPECT_EQ(shelf.source(large + "dataset_train_split: 'train[1:]'").training_or_sample(world()).fingerprint, whole);
}

TEST(Data, ABadSelectionIsRefused) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"dataset_name: '@/set', dataset_train_split: dev", "train, validation, test"},
      {"dataset_name: '@/a.jsonl', dataset_train_split: 'train[:1.5%]'", "slice that cannot be read"},
      {"dataset_name: '@/a.jsonl', dataset_train_split: 'train[10:]'", "(train[10:]): holds no pair"},
      {"dataset_name: '@/*.csv'", "matches no file"},
      {"dataset_name: '@/a.jsonl', test_split_size: 10", "leaves none to train on"},
      {"datasets: [{path: '@/a.jsonl', weight: 1e9}]", "Lower its weights"},
      {"datasets: [{path: a, fraction: 1}, b]", "run.yaml:1: only some entries"},
      {"datasets: [{path: a, wieght: 1}]", "Did you mean 'weight'?"},
      {"datasets: [{path: a, weight: 1, count: 1}]", "Keep one"},
      {"datasets: [{split: train}]", "has no path"},
      {"columns: {answer: a}", "columns has no key 'answer'"},
      {"dataset_name: '@/a.jsonl', columns: prompt=question", "a.jsonl:1: the row has no column 'question'"},
      {"dataset_name: '@/a.jsonl', prompt_format: 'Q: '", "has no {prompt}"},
      {"dataset_name: '@/a.jsonl', prompt_format: '{promt}'", "prompt_format has {promt}"},
  };
  const Shelf shelf;
  for (const auto& bad : cases) EXPECT_THAT(refusal([&] { (void)shelf.prompts(bad.first); }), HasSubstr(bad.second));
}

TEST(Data, EveryLayoutGivesTheTokensOfTrlsOwn) {
  const auto chat = [](const std::string& prompt, const std::string& more = "") {
    return fmt::format(R"({{"prompt": [{}], "chosen": [{{"role": "assistant", "content": "Yes"}}],
                           "rejected": [{{"role": "assistant", "content": "No"}}]{}}})",
                       prompt, more);
  };
  const std::string system = R"({"role": "system", "content": "S"}, )";
  const std::string ask = R"({"role": "user", "content": "Q"})";
  const std::string earlier = R"({"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}, )";
  const std::string answers = R"("chosen": "Yes", "rejected": "No"})";
  const std::string call =
      R"({"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]})";
  const std::string with_tools = chat(ask + ", " + call + R"(, {"role": "tool", "content": "7"})",
                                      R"(, "tools": [{"type": "function", "function": {"name": "f"}}])");
  struct Case {
    std::string layout;
    std::string row;
    std::string same;
    std::string options;
  };
  const std::vector<Case> cases{
      {"Orca", R"({"system": "S", "question": "Q", )" + answers, chat(system + ask)},
      {"Orca", " System ;QUESTION;Chosen ;rejected\n;Q;Yes;No\n", chat(ask)},
      {"Alpaca", R"({"instruction": "Q", "input": "I", "output": "O", )" + answers,
       chat(R"({"role": "user", "content": "Q\nI"})")},
      {"columns system, history",
       R"({"system": "S", "history": [["1", "2"]], "question": "Q", "response_chosen": "Yes", "response_rejected": "No"})",
       chat(system + earlier + ask)},
      {"Stack Exchange", R"({"question": "Q", "response_j": "Yes", "response_k": "No"})",
       R"({"prompt": "{Q}\n", )" + answers, R"(prompt_format: '{{{prompt}}}\n')"},
      {"HH-RLHF",
       R"({"chosen": "\n\nHuman: 1\n\nAssistant: 2\n\nHuman: Q\n\nAssistant: Yes", "rejected": "\n\nHuman: 1\n\nAssistant: 2\n\nHuman: Q\n\nAssistant: No"})",
       chat(earlier + ask), "apply_chat_template: true"},
      {"ShareGPT",
       R"({"conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"a\": 1}}"}, {"from": "observation", "value": "7"}],
                       "chosen": {"from": "gpt", "value": "Yes"}, "rejected": {"from": "gpt", "value": "No"}, "tools": "[{\"name\": \"f\"}]"})",
       with_tools},
      {"OpenAI",
       R"({"input": {"messages": [)" + ask + ", " + boost::replace_all_copy(call, R"({"a": 1})", R"("{\"a\": 1}")") +
           R"(, {"role": "tool", "content": "7"}], "tools": [{"type": "function", "function": {"name": "f"}}]},
                     "preferred_output": [{"role": "assistant", "content": "Yes"}], "non_preferred_output": [{"role": "assistant", "content": "No"}]})",
       with_tools},
      {"LLaMA-Factory v1",
       R"({"chosen_messages": [)" + ask + R"(, {"role": "assistant", "content": [{"type": "text", "value": "Yes"}]}],
                               "rejected_messages": [)" +
           ask + R"(, {"role": "assistant", "content": [{"type": "text", "value": "No"}]}]})",
       chat(ask)},
      {"columns messages", R"({"messages": [)" + ask + R"(, {"role": "assistant", "content": "Yes"}], )" + answers,
       chat(ask)},
      {"plain text", R"({"system": "S", "question": "Q", "prompt": "S: Q", )" + answers,
       R"({"prompt": "S: Q", )" + answers},
      {"plain text", R"({"the task": "Q", "n": 3, "all": ["No", "Yes"]})", R"({"prompt": "3) Q", )" + answers,
       "columns: {prompt: the task, chosen: all.1, rejected: all.0}, prompt_format: '{n}) {prompt}'"},
      {"token ids", R"({"prompt_ids": [16], "chosen_ids": [17, 18], "rejected_ids": [19]})",
       "prompt_ids,chosen_ids,rejected_ids\n[16],\"[17, 18]\",[19]"},
  };
  const Shelf shelf;
  const auto read = [&](std::string row, const std::string& options) {
    if (row.starts_with('{')) std::erase(row, '\n');
    shelf.write("row.txt", row);
    return shelf.source("dataset_name: '@/row.txt', " + options).training(world());
  };
  for (const Case& want : cases) {
    SCOPED_TRACE(want.row);
    const Dataset dataset = read(want.row, want.options);
    EXPECT_EQ(dataset.fingerprint, read(want.same, "").fingerprint);
    EXPECT_THAT(dataset.summary, ElementsAre(HasSubstr(want.layout)));
    EXPECT_EQ(note_on(dataset, "is not read"), "");
  }
}

TEST(Data, WhatInspectPrintsTrainsAsTheRowsDo) {
  const Shelf shelf;
  shelf.write(
      "chat.jsonl",
      read_text(golden_dir() / "data/chat.jsonl") +
          R"({"prompt": "Q", "rejected": [{"role": "assistant", "content": "No"}], "chosen": [{"role": "assistant", "content": "A"}, {"role": "user", "content": "B"}, {"role": "assistant", "content": "C"}]})");
  std::FILE* out = std::fopen((shelf.path() / "ids.jsonl").c_str(), "w");
  shelf.source("dataset_name: '@/chat.jsonl'").inspect(world(), {}, true, out);
  std::fclose(out);
  EXPECT_EQ(shelf.source("dataset_name: '@/ids.jsonl', max_length: 99").training(world()).fingerprint,
            shelf.source("dataset_name: '@/chat.jsonl', max_length: 99").training(world()).fingerprint);
}

TEST(Data, DatasetInfoNamesFilesColumnsAndTags) {
  const Shelf shelf;
  shelf.write(
      "own.json",
      R"([{"c": [{"who": "me", "text": "Q"}], "w": {"who": "it", "text": "Y"}, "l": {"who": "it", "text": "N"}, "system": "unnamed"}])");
  shelf.write("chat.json", R"([{"instruction": "Q", "chosen": "Y", "rejected": "N"}])");
  shelf.write("dataset_info.json", R"({
    "own": {"file_name": "own.json", "ranking": true, "formatting": "sharegpt", "columns": {"messages": "c", "chosen": "w", "rejected": "l"},
            "tags": {"role_tag": "who", "content_tag": "text", "user_tag": "me", "assistant_tag": "it"}},
    "many": {"file_name": "set", "ranking": true, "num_samples": 12},
    "sft": {"file_name": "a.jsonl"},
    "photos": {"hf_hub_url": "a/b", "ranking": true, "columns": {"images": "images"}}})");
  const auto read = [&](const std::string& name) {
    return shelf.source("dataset_dir: '@', dataset_name: '" + name + "'").training(world());
  };
  EXPECT_EQ(read("own").fingerprint, read("@/chat.json").fingerprint);
  EXPECT_THAT(read("own, many").summary,
              ElementsAre(HasSubstr("1 of 1"), AllOf(HasSubstr("12 of 12"), HasSubstr("through the chat"))));
  EXPECT_THAT(refusal([&] { read("sft"); }), HasSubstr("not a set of preference pairs"));
  EXPECT_THAT(refusal([&] { read("photos"); }), HasSubstr("only text is trained"));
  EXPECT_THAT(refusal([&] { read("photo"); }), HasSubstr("Did you mean 'photos'?"));
}

TEST(Data, NotesNameTheFileOfARow) {
  const Shelf shelf;
  shelf.write("parts/x/y/3.json", R"([{"prompt": "1", "chosen": "a", "rejected": "a"}])");
  const Dataset dataset = shelf.source("dataset_name: '@/parts/**'").training(world());
  EXPECT_THAT(note_on(dataset, "identical"), HasSubstr("in 1 of 5 pairs (3.json, row 1)"));
  EXPECT_THAT(dataset.files.at(dataset.pairs.at(4).file), HasSubstr("3.json"));
}

TEST(Data, RowsThatTrainOtherTextThanMeantAreNoted) {
  const std::vector<std::pair<std::string, std::string>> rows = {
      {R"({"prompt": "Hi", "chosen": "[{'role': 'assistant', 'content': 'a'}]", "rejected": "b"})", "letter by letter"},
      {R"({"prompt": "What is 2 and 2?", "chosen": "What is 2 and 2? 4", "rejected": "What is 2 and 2? 5"})", "twice"},
      {R"({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "b"}], "chosen": "a",
           "rejected": "b"})",
       "twice"},
      {R"({"context": ["It is blue."], "question": "Which?", "chosen": "a", "rejected": "b"})", "is not read"}};
  const Reading reading(golden_model("qwen2"));
  for (const auto& [row, words] : rows) EXPECT_NE(note_on(reading.load(row), words), "") << row;

  const std::string plain = R"({"prompt": "Hi", "chosen": " a", "rejected": " b"})";
  EXPECT_NE(note_on(Reading(golden_model("qwen2"), {.chat_template = "chatml"}).load(plain), "is not applied"), "");
}

TEST(Data, APromptFormatNamesColumnsAsSpreadsheetsDo) {
  const std::string row = R"({"User Question": "Why?", "chosen": " a", "rejected": " b"})";
  const Reading reading(golden_model("qwen2"), {.prompt_format = R"(Q: {User Question} {"x": 1})"});
  const Example pair = reading.load(row).pairs.at(0);
  EXPECT_THAT(reading.text(pair, pair.chosen()), HasSubstr(R"(Q: Why? {"x": 1} a)"));
  const Reading jinja(golden_model("qwen2"), {.prompt_format = "Q: {{ User Question }}"});
  EXPECT_THAT(refusal([&] { (void)jinja.load(row); }), HasSubstr("single braces"));
}

TEST(Data, JoinedExportsKeepTheirColumns) {
  const Reading reading(golden_model("qwen2"));
  const std::string first = "prompt,chosen,rejected\nq,good,bad\n";
  EXPECT_EQ(reading.load(first + "Prompt,Chosen,Rejected\nr,good,bad\n").pairs.size(), 2);
  EXPECT_THAT(refusal([&] { (void)reading.load(first + "prompt,rejected,chosen\nr,bad,good\n"); }),
              HasSubstr("another order"));
}

TEST(TokenCache, IsReusedUntilAnInputChangesAndSurvivesDamage) {
  const Shelf shelf;
  const auto entries = [&] {
    std::map<fs::path, fs::file_time_type> files;
    for (const auto& file : fs::directory_iterator(shelf.path() / "cache/tokens")) files[file] = file.last_write_time();
    return files;
  };
  const std::string name = "dataset_name: '@/set/test.jsonl', ";
  EXPECT_EQ(shelf.prompts(name), "40 41 42");
  const fs::path file = entries().begin()->first;
  fs::last_write_time(file, fs::file_time_type());
  const auto first = entries();
  EXPECT_EQ(shelf.prompts(name + "max_prompt_length: 1, seed: 1"), "0 1 2");
  EXPECT_EQ(entries(), first);

  const std::string whole = read_text(file);
  for (const std::string& damaged : {whole.substr(0, whole.size() - 1), std::string(whole).replace(30, 1, "\x7F")}) {
    write_atomically(file, damaged);
    EXPECT_EQ(shelf.prompts(name), "40 41 42");
    EXPECT_EQ(read_text(file), whole);
  }
  EXPECT_EQ(shelf.prompts(name + "prompt_format: '9{prompt}'"), "940 941 942");
  shelf.put("set/test.jsonl", 60, 63);
  EXPECT_EQ(shelf.prompts(name), "60 61 62");
  EXPECT_EQ(entries().size(), 3U);
  const std::string moody = name + "apply_chat_template: true, chat_template: '{{ mood }}{{ messages }}', ";
  EXPECT_NE(shelf.prompts(moody + "chat_template_kwargs: {mood: 1}"),
            shelf.prompts(moody + "chat_template_kwargs: {mood: 2}"));
  EXPECT_NE(shelf.prompts(name + "apply_chat_template: true, chat_template: zephyr"),
            shelf.prompts(name + "apply_chat_template: true, chat_template: tulu"));

  fs::remove_all(shelf.path() / "cache");
  shelf.write("cache", "");
  EXPECT_THAT(shelf.source(name + "apply_chat_template: false").training(world()).notes,
              ElementsAre(HasSubstr("cannot be kept")));
}

#ifdef DPO_HPC_ARROW
TEST(Data, ReadsFoldersFromSaveToDisk) {
  const std::string saved = source_dir() / "tests/io/tables/files/saved";
  const Shelf shelf;
  const PairSource source = shelf.source(fmt::format("dataset_name: '{}', eval_on_start: true", saved));
  EXPECT_EQ(source.training(world()).fingerprint, source.load(saved + "/../calls.jsonl", world()).fingerprint);
  EXPECT_EQ(source.evaluation(world()).value().fingerprint, source.load(saved + "/test", world()).fingerprint);
  EXPECT_THAT(refusal([&] { (void)shelf.prompts(fmt::format("dataset_name: '{}', dataset_train_split: dev", saved)); }),
              HasSubstr(R"(only ["train","test"])"));
}
#endif

TEST(PublicData, EveryFileIsReadWholeAndCopiesAgree) {
  const fs::path folder = public_dir() / "data";
  if (!fs::exists(folder)) GTEST_SKIP() << folder << " is absent";
  const Shelf shelf;
  const auto read = [&](const std::string& name, const std::string& options = "") {
    return shelf.source(fmt::format("dataset_name: '{}', max_length: null, {}", (folder / name).string(), options))
        .training(world());
  };
  std::map<std::string, std::uint64_t> fingerprints;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    const fs::path& file = entry.path();
    if (fs::is_directory(file) || file.filename() == "dataset_info.json") continue;
#ifndef DPO_HPC_ARROW
    if (file.extension() == ".parquet") continue;
#endif
    const Dataset dataset = read(file);
    EXPECT_EQ(std::ssize(dataset.pairs), dataset.rows) << file;
    for (const char* words : {"is not read", "unusual role", "layout is not"}) EXPECT_EQ(note_on(dataset, words), "");
    fingerprints[file.filename()] = dataset.fingerprint;
  }
  const std::string orca = "orca-dpo-pairs/orca_pairs.jsonl";
  EXPECT_EQ(fingerprints["orca_pairs.csv"], read(orca, "max_samples: 100").fingerprint);
  EXPECT_EQ(fingerprints["dpo_en_demo.json"], fingerprints["chat_pairs.jsonl"]);
  EXPECT_EQ(fingerprints["sharegpt_style.json"], fingerprints["binarized.jsonl"]);
  const std::string described =
      fmt::format("dataset_dir: '{}/llama-factory', dataset_name: dpo_zh_demo, max_length: null", folder.string());
  EXPECT_EQ(fingerprints["dpo_zh_demo.json"], shelf.source(described).training(world()).fingerprint);
#ifdef DPO_HPC_ARROW
  EXPECT_EQ(fingerprints["orca_pairs.parquet"], fingerprints["orca_pairs.jsonl"]);
#endif
}

}  // namespace
}  // namespace dpo::test
