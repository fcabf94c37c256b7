#include "src/config/command_line.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <sstream>

#include "io/files.hpp"
#include "src/config/help.hpp"
#include "src/config/option_table.hpp"
#include "src/config/option_value.hpp"
#include "src/config/run_yaml.hpp"
#include "tests/support/files.hpp"
#include "tests/support/refusal.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

Invocation parse_words(const Words& words) {
  std::vector<const char*> arguments;
  arguments.reserve(words.size());
  for (const std::string& word : words) arguments.push_back(word.c_str());
  return parse_command_line(arguments);
}

Invocation parse(const std::string& line) {
  Words words;
  std::istringstream stream(line);
  for (std::string word; stream >> word;) words.push_back(word);
  return parse_words(words);
}

Invocation train(const std::string& flags) { return parse("--model_name_or_path m --dataset_name d " + flags); }

std::string value_of(const Options& options, const std::string& name) {
  return value_text(options, *find_option(name));
}

void expect_in(const std::string& text, const Words& parts) {
  for (const std::string& part : parts) EXPECT_NE(text.find(part), std::string::npos) << part << "\nin: " << text;
}

struct Reading {
  std::string input;
  std::string name;
  std::string value;
};

struct Refusal {
  std::string input;
  Words message;
};

/// Runs in an empty working directory.
class Config : public testing::Test {
 protected:
  void SetUp() override { fs::current_path(scratch_.path()); }
  void TearDown() override { fs::current_path(start_); }

  Invocation from_yaml(const std::string& yaml, const std::string& flags = "") {
    scratch_.write("run.yaml", yaml);
    return train("--config run.yaml " + flags);
  }

  fs::path start_ = fs::current_path();
  test::Scratch scratch_;
};

TEST_F(Config, ReadsYamlAsPeopleTypeIt) {
  const std::vector<Reading> cases = {
      {"\xEF\xBB\xBF"
       "beta: 0.5\r\n\r\nseed: 1  \r\n",
       "beta", "0.5"},
      {"seed: 1\rbeta: 0.5\r", "beta", "0.5"},
      {"---\nbeta:\t.5  # half\n...\n---\n", "beta", "0.5"},
      {"beta:\u00A0.5", "beta", "0.5"},
      {"```yaml\nbeta: 2\n```\n", "beta", "2"},
      {"// mine\n{\n  // higher\n  \"beta\": 2\n}", "beta", "2"},
      {"eval_datasets:\n\t- path: a\n\t\tsplit: b", "eval_datasets", R"([{path: "a", split: "b"}])"},
      {"", "beta", "0.1"},
      {R"({"beta": 2})", "beta", "2"},
      {"learning_rate: 5e-7", "learning_rate", "5.0e-07"},
      {"learning-rate: '+5E-7'", "learning_rate", "5.0e-07"},
      {"max_steps: 1_000", "max_steps", "1000"},
      {"max_steps: 1e3", "max_steps", "1000"},
      {"lora_r: \"8.0\"", "lora_r", "8"},
      {"seed: 9007199254740993", "seed", "9007199254740993"},
      {"seed: &s 7\ndata_seed: *s", "data_seed", "7"},
      {"use_peft: True", "use_peft", "true"},
      {"fp8: Yes", "fp8", "true"},
      {"fp8: off", "fp8", "false"},
      {"fp8: backward", "fp8", "backward"},
      {"shuffle: no", "shuffle", "false"},
      {"eval_strategy: false", "eval_strategy", "\"no\""},
      {"max_length:", "max_length", "null"},
      {"max_length: None", "max_length", "null"},
      {"zero_stage: AUTO", "zero_stage", "auto"},
      {"adapter_name_or_path: None", "adapter_name_or_path", "null"},
      {"ref_quantization: None", "ref_quantization", "none"},
      {"torch_dtype: bf16", "dtype", "bfloat16"},
      {"bnb_4bit_use_double_quant: yes", "use_bnb_nested_quant", "true"},
      {"loss_type: IPO", "loss_type", "[ipo]"},
      {"loss_weights: 2", "loss_weights", "[2]"},
      {"lora_target_modules: q_proj, v_proj", "lora_target_modules", "[q_proj, v_proj]"},
      {"lora_target_modules:\n\t- q_proj\n\t- v_proj", "lora_target_modules", "[q_proj, v_proj]"},
      {"lora_target_modules: '.*[0-9]{1,2}.*'", "lora_target_modules", "[\".*[0-9]{1,2}.*\"]"},
      {"lr_scheduler_type: cosine\nlr_scheduler_kwargs:\n  num_cycles: 2", "lr_scheduler_kwargs", "{num_cycles: 2}"},
      {"lr_scheduler_type: cosine\nlr_scheduler_kwargs: '{\"num_cycles\":2}'", "lr_scheduler_kwargs",
       "{num_cycles: 2}"},
      {"chat_template_kwargs:\n  enable_thinking: False\n  b: '3'\n  c: [1, x, ~]", "chat_template_kwargs",
       R"({"b": "3", "c": [1,"x",null], "enable_thinking": false})"},
      {R"(chat_template_kwargs: '{"a": "false"}')", "chat_template_kwargs", R"({"a": "false"})"},
      {"gpu: auto", "gpu", "auto"},
      {"template_date: 2024-02-29", "template_date", "\"2024-02-29\""},
  };
  for (const Reading& c : cases) EXPECT_EQ(value_of(from_yaml(c.input).options, c.name), c.value) << c.input;
}

TEST_F(Config, KeepsBlanksInsideStringsAndReadsTheOthersAsSpaces) {
  const std::vector<std::pair<std::string, std::string>> formats = {
      {"prompt_format: \"Q\u00A0: {prompt}\u00A0\"", "Q\u00A0: {prompt}\u00A0"},
      {"prompt_format:\u00A0'\t''\u00A0{prompt}'\u00A0# why", "\t'\u00A0{prompt}"},
      {"prompt_format: Q\u00A0:{prompt}, \u00A0it's\u00A0\u00A0# why", "Q\u00A0:{prompt}, \u00A0it's"},
      {R"(prompt_format: "\"\_{prompt}\\_")", "\"\u00A0{prompt}\\_"},
      {"prompt_format: |\n  a:\u00A0'\n\n  \t{prompt}\n  \u00A0b\u00A0", "a:\u00A0'\n\n\t{prompt}\n\u00A0b\u00A0\n"},
      {"prompt_format: |-\r\n  \ta\r\n  {prompt}\r", "\ta\n{prompt}"},
      {"prompt_format: |-\n\ta\n\t\t{prompt}", "a\n\t{prompt}"},
      {"prompt_format:\u00A0|-\n\u00A0\u00A0a\n\u00A0\u00A0{prompt}", "a\n{prompt}"},
  };
  for (const auto& c : formats) {
    const Options options = from_yaml(c.first +
                                      "\nbeta:\u00A02\u00A0\nloss_type:\n\u00A0\u00A0-\u00A0ipo\n\u00A0\u00A0- sft\n"
                                      "lora_target_modules: [a,\u00A0b\u00A0]\nlora_modules_to_save: a,\u00A0b")
                                .options;
    EXPECT_EQ(options.prompt_format, c.second) << c.first;
    EXPECT_EQ(options.beta, 2);
    EXPECT_EQ(options.loss_type, (Words{"ipo", "sft"}));
    EXPECT_EQ(options.lora_target_modules, (Words{"a", "b"}));
    EXPECT_EQ(options.lora_modules_to_save, (Words{"a", "b"}));
    EXPECT_EQ(parse_options(to_yaml(options), "run.yaml").prompt_format, c.second);
  }
}

TEST_F(Config, RefusesBadYamlWithItsLine) {
  const std::vector<Refusal> cases = {
      {"beta: 1\nlora_rnak: 8", {"run.yaml:2: unknown option 'lora_rnak'. Did you mean 'lora_r'?"}},
      {"lr: 1", {"Did you mean 'learning_rate'?"}},
      {"epochs: 1", {"Did you mean 'num_train_epochs'?"}},
      {"xyzzy: 1", {"run.yaml:1:", "--help"}},
      {"training:\n  beta: 1", {"run.yaml:1:", "no sections"}},
      {"beta: 1\r\nseed: 1\r\nbeta: 2", {"run.yaml:3:", "line 1"}},
      {"dtype: float32\ntorch_dtype: float16", {"run.yaml:2:", "line 1"}},
      {"\nbeta: 0", {"run.yaml:2: beta must be a number above 0, not '0'", "0.1"}},
      {"gradient_checkpointing_kwargs:\n  use_reentrant: false\n  beta: 1", {"run.yaml:1:", "beta is indented"}},
      {"beta: 0,1", {"'0,1'"}},
      {"beta: nan", {"'nan'"}},
      {"beta:\nseed: 1", {"run.yaml:1:", "not empty"}},
      {"beta: [1, 2]", {"not a list"}},
      {"lora_r: 8.5", {"whole number"}},
      {"seed: 99999999999999999999", {"whole number"}},
      {"zero_stage: 4", {"from 0 to 3, or auto"}},
      {"use_peft: maybe", {"true or false"}},
      {"loss_type: [sigmoid, hing]", {"Did you mean 'hinge'?"}},
      {"loss_type: [[sigmoid]]", {"run.yaml:1: loss_type"}},
      {"lr_scheduler_kwargs: {min_lr_rat: 1}", {"Did you mean 'min_lr_rate'?"}},
      {"lr_scheduler_kwargs: {power: 1, power: 2}", {"twice"}},
      {"lr_scheduler_kwargs: {decay_type: steep}", {"linear, cosine or 1-sqrt"}},
      {"beta:0.1", {"run.yaml:1:", "space after the colon"}},
      {"seed: 1\n  beta: 1", {"run.yaml:2:", "not valid YAML"}},
      {"  seed: 1\nbeta: 1", {"run.yaml:2:"}},
      {"seed: 1\n---\nbeta: 1", {"run.yaml:3:", "second YAML document"}},
      {",\nbeta: 1", {"run.yaml:1:"}},
      {"seed: 1\noutput_dir: \"out\nbeta: 1\n", {"run.yaml:2:", "never closed"}},
      {std::string(5000, '['), {"run.yaml:1:"}},
      {std::string(2 << 20, '#'), {"1 MiB"}},
      {"seed: 1\noptim: adafactor", {"run.yaml:2: optim 'adafactor' is not supported", "adamw_torch"}},
      {"dataloader_drop_last: True", {"not supported"}},
      {"seed: 1\nload_in_4bit: true", {"run.yaml:2:", "use_peft: true"}},
  };
  for (const Refusal& c : cases) expect_in(test::refusal([&] { from_yaml(c.input); }), c.message);
}

TEST_F(Config, ReadsFlags) {
  const std::vector<Reading> cases = {
      {"--beta=0.5", "beta", "0.5"},
      {"--beta 1 --beta 2", "beta", "2"},
      {"--max_steps -1 --seed 1", "max_steps", "-1"},
      {"--max-steps 4", "max_steps", "4"},
      {"--use_peft --seed 1", "use_peft", "true"},
      {"--shuffle false", "shuffle", "false"},
      {"--shuffle=False", "shuffle", "false"},
      {"--offload_param", "offload_param", "true"},
      {"--offload_param auto", "offload_param", "auto"},
      {"--output_dir=a=b", "output_dir", "\"a=b\""},
      {"--eval_dataset_name=", "eval_dataset_name", "null"},
      {"--loss_type sigmoid sft --loss_weights 1 0.2 --json", "loss_weights", "[1, 0.2]"},
      {"--loss_type=[ipo,sft]", "loss_type", "[ipo, sft]"},
      {"--lr_scheduler_type polynomial --lr_scheduler_kwargs power=2 lr_end=0", "lr_scheduler_kwargs",
       "{power: 2, lr_end: 0}"},
      {"--chat_template_kwargs enable_thinking=false n=2 who=a:b", "chat_template_kwargs",
       R"({"enable_thinking": false, "n": 2, "who": "a:b"})"},
      {"--gpu A100-80", "gpu", "a100-80"},
      {"--bf16 false --fp16", "bf16", "true"},
      {"--sync_ref_model", "precompute_ref_log_probs", "false"},
  };
  for (const Reading& c : cases) EXPECT_EQ(value_of(train(c.input).options, c.name), c.value) << c.input;
}

TEST_F(Config, RefusesBadFlagsAndCombinationsWithAWayOut) {
  const std::vector<Refusal> cases = {
      {"--betta 1", {"Did you mean '--beta'?"}},
      {"--learning 1", {"Did you mean '--learning_rate'?"}},
      {"--output_dir --json", {"--output_dir has no value"}},
      {"--config", {"--config has no value"}},
      {"--config absent.yaml", {"absent.yaml: cannot be read"}},
      {"--config a --config b", {"one file"}},
      {"--beta 1 2", {"'2'", "--beta takes one value"}},
      {"-beta 1", {"'-beta'", "--name value"}},
      {"--hub_strategy x -beta 1", {"'-beta'", "Write --beta"}},
      {"--do_train \u2014learning_rate=1", {"Write --learning_rate"}},
      {"--=1", {"command line"}},
      {"--beta -0.1", {"above 0"}},
      {"--chat_template_kwargs enable_thinking", {"enable_thinking=false"}},
      {"--max_steps 0", {"-1"}},
      {"--logging_steps 2.5", {"Try 3"}},
      {"--template_date 2025-02-29", {"YYYY-MM-DD"}},
      {"--use_peft --load_in_4bit --load_in_8bit", {"one of them to false"}},
      {"--load_in_8bit", {"load_in_8bit", "use_peft: true"}},
      {"--sync_ref_model --adapter_name_or_path a", {"LoRA", "sync_ref_model: false"}},
      {"--sync_ref_model --ref_quantization int8", {"ref_quantization: none"}},
      {"--sync_ref_model --precompute_ref_log_probs", {"precompute_ref_log_probs: false"}},
      {"--loss_type sigmoid sft --loss_weights 1", {"one weight for each"}},
      {"--loss_weights 0", {"all 0"}},
      {"--loss_type exo_pair", {"label_smoothing: 0.001"}},
      {"--loss_type robust --label_smoothing 0.5", {"below 0.5"}},
      {"--loss_type aot --use_weighting", {"use_weighting: false"}},
      {"--lr_scheduler_kwargs power=2", {"linear schedule takes no keys"}},
      {"--lr_scheduler_type cosine_with_min_lr", {"min_lr_rate: 0.1"}},
      {"--lr_scheduler_type polynomial --learning_rate 1e-7", {"lr_end: 0"}},
      {"--lr_scheduler_type warmup_stable_decay", {"num_decay_steps"}},
  };
  for (const Refusal& c : cases) expect_in(test::refusal([&] { train(c.input); }), c.message);
}

TEST_F(Config, EachCommandAsksForWhatItNeeds) {
  const std::vector<Refusal> cases = {
      {"train", {"train needs model_name_or_path"}},
      {"reference --model_name_or_path m", {"needs dataset_name"}},
      {"bench --model_name_or_path m", {"needs lengths"}},
      {"plan --model_name_or_path m --load_in_4bit", {"use_peft"}},
      {"trian", {"Did you mean 'train'?"}},
      {"run.yaml", {"--config run.yaml"}},
  };
  for (const Refusal& c : cases) expect_in(test::refusal([&] { parse(c.input); }), c.message);
  EXPECT_EQ(parse("plan --model_name_or_path m --nodes 2").command, Command::plan);
  EXPECT_EQ(parse("eval --model_name_or_path m --eval_dataset_name e --load_in_4bit").command, Command::eval);
  EXPECT_EQ(parse("--version").command, Command::version);
  EXPECT_EQ(parse("eval -h").command, Command::help);
}

TEST_F(Config, FlagsWinOverTheFile) {
  const Invocation run = from_yaml("beta: 0\nseed: 3\noptim: sgd", "--beta 2 --optim adamw_torch");
  EXPECT_EQ(run.options.beta, 2);
  EXPECT_EQ(run.options.seed, 3);
  EXPECT_EQ(run.options.template_date.size(), 10);
  EXPECT_EQ(run.given, (std::set<std::string>{"beta", "config", "dataset_name", "model_name_or_path", "seed"}));
}

TEST_F(Config, NoArgumentsMeansTheDefaultFileOrHelp) {
  EXPECT_EQ(parse("").command, Command::help);
  scratch_.write("dpo_hpc.yaml", "model_name_or_path: m\ndataset_name: d\nbeta: 2");
  EXPECT_EQ(parse("").command, Command::train);
  EXPECT_EQ(parse("plan").options.beta, 2);
  EXPECT_EQ(train("").options.beta, 0.1);
}

TEST_F(Config, BenchHasItsOwnDefaults) {
  const Invocation run = parse("bench --model_name_or_path m --lengths l.csv --shuffle");
  EXPECT_TRUE(run.options.random_weights);
  EXPECT_EQ(run.options.global_batch_size, 32);
  EXPECT_EQ(run.options.max_length, std::nullopt);
  EXPECT_EQ(run.options.precompute_ref_log_probs, false);
  EXPECT_EQ(run.options.num_train_epochs, 1);
  EXPECT_TRUE(run.options.shuffle);
  EXPECT_TRUE(run.notes.empty());
}

TEST_F(Config, SaysOnceWhatHasNoEffect) {
  const std::vector<Refusal> cases = {
      {"hub_strategy: end\nfsdp_config: {a: [1]}\nadafactor: no", {"adafactor, hub_strategy, fsdp_config"}},
      {"report_to: [wandb, comet_ml, tensorboard]", {"report_to: comet_ml has no effect"}},
      {"lora_r: 8\nshuffle: false\nlabel_smoothing: 0.1\nnodes: 2",
       {"lora_r (needs use_peft", "label_smoothing", "nodes (only for plan and job)"}},
      {"use_peft: true\nlora_dropout: 0.05", {"disable_dropout: false"}},
      {"fp16: true", {"bf16"}},
  };
  for (const Refusal& c : cases) {
    const Words notes = from_yaml(c.input).notes;
    ASSERT_EQ(notes.size(), 1) << c.input;
    expect_in(notes.front(), c.message);
  }
  for (const char* quiet : {"use_peft: true", "use_peft: true\nlora_dropout: 0", "lora_r: 16"}) {
    EXPECT_EQ(from_yaml(quiet).notes, Words()) << quiet;
  }
}

TEST_F(Config, EveryGoldenCaseParsesAndSurvivesRunYaml) {
  int count = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(test::golden_dir() / "cases")) {
    const fs::path& folder = entry.path();
    Options options = parse_words({"--config", folder / "config.yaml"}).options;
    options.config.clear();
    EXPECT_TRUE(read_options(scratch_.write("run.yaml", to_yaml(options))) == options) << folder;
    ++count;
  }
  EXPECT_GE(count, 44);
}

TEST_F(Config, RunYamlKeepsAwkwardValues) {
  Options options;
  options.output_dir = "a: b #c \"d\" \\ \u00E9\u00A0 ";
  options.dataset_name = "1e3";
  options.model_revision = "no";
  options.beta = 0.1 + 0.2;
  options.max_length.reset();
  options.chat_template_kwargs = {{"a", {"false"}}, {"b: c", {R"({"d":["1\n",1e-06]})"}}};
  options.lora_target_modules = {R"(.*\.(q|v)_proj)"};
  options.lr_scheduler_kwargs.min_lr = 1e-9;
  options.lr_scheduler_kwargs.decay_type = "1-sqrt";
  EXPECT_TRUE(parse_options(to_yaml(options), "run.yaml") == options) << to_yaml(options);
}

TEST_F(Config, OnlyWhatChangesTheWeightsIsADifference) {
  fs::create_directory("m");
  const auto differences = [](const std::string& both, const std::string& change) {
    const std::string same = "--template_date 2025-01-01 " + both + " ";
    return result_changing_differences(train(same).options, train(same + change).options);
  };
  EXPECT_EQ(differences("", "--beta 0.05"), Words{"beta: 0.1 -> 0.05"});
  EXPECT_EQ(differences("", "--zero_stage 3 --logging_steps 1 --lora_r 4 --per_device_train_batch_size 2"), Words());
  EXPECT_EQ(differences("", "--model_name_or_path ./m/"), Words());
  EXPECT_EQ(differences("--use_peft", "--lora_r 4"), Words{"lora_r: 16 -> 4"});
  EXPECT_EQ(differences("--loss_type aot", "--per_device_train_batch_size 2").size(), 1);
}

TEST_F(Config, TheTableIsWholeAndInTheHelp) {
  const std::string help = parse("--help").help;
  for (const OptionGroup& group : option_groups()) {
    for (const OptionSpec& spec : group.options) {
      EXPECT_EQ(find_option(spec.name), &spec) << spec.name << " is listed twice";
      expect_in(help, {"\n  --" + std::string(spec.name)});
    }
  }
  std::istringstream lines(help);
  for (std::string line; std::getline(lines, line);) EXPECT_LE(line.size(), 100) << line;
}

TEST_F(Config, EachCommandHasItsOwnHelp) {
  for (const CommandSpec& command : commands()) {
    const std::string name(command.name), help = parse(name + " --beta x --help").help;
    EXPECT_TRUE(help.starts_with("Usage: dpo_hpc " + name)) << help;
    EXPECT_EQ(parse("help " + name).help, help);
    std::istringstream lines(help);
    for (std::string line; std::getline(lines, line);) EXPECT_LE(line.size(), 100) << line;
    std::istringstream items{std::string(command.options)};
    for (std::string item; std::getline(items >> std::ws, item, ',') && item != "none";) {
      expect_in(help, {find_option(item) != nullptr ? "\n  --" + item : "\n" + item + ":\n"});
    }
  }
  EXPECT_EQ(parse("inspect -h").help.find("--learning_rate"), std::string::npos);
  EXPECT_EQ(parse("train -h").help.find("--partition"), std::string::npos);
  expect_in(parse("job -h").help, {"--partition"});
}

TEST(OptionsPage, IsCurrent) {
  const fs::path page = test::source_dir() / "docs/options.md";
  const std::string text = read_text(page);
  const std::string current = text.substr(0, text.find("-->\n") + 4) + options_markdown();
  if (std::getenv("DPO_HPC_UPDATE_DOCS") != nullptr) write_atomically(page, current);
  EXPECT_TRUE(read_text(page) == current) << page << " is stale. Run: DPO_HPC_UPDATE_DOCS=1 build/tests/config_test";
}

}  // namespace
}  // namespace dpo
