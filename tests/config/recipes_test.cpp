#include <gtest/gtest.h>

#include <sstream>

#include "src/config/command_line.hpp"
#include "src/config/option_table.hpp"
#include "src/config/option_value.hpp"
#include "src/config/run_yaml.hpp"
#include "tests/support/files.hpp"
#include "tests/support/refusal.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

const std::string kFactory = "stage: dpo\nmodel_name_or_path: m\ndataset: d\n";
const std::string kInstruct = "model_name_or_path: m\ndataset_name: d\nnum_epochs: 1\nwith_tracking: true\n";
const std::string kTrl = "model_name_or_path: m\ndataset_name: d\n";
const std::string kMixer = "model_name_or_path: m\ndataset_mixer: {a: 0.5, b: 1}\n";
const std::string kMixture = "model_name_or_path: m\ndataset_mixture:\n  datasets:\n  - id: a\n    weight: 0.5\n";

struct Case {
  std::string recipe;
  std::string flags;
  Words expected;  ///< lines of run.yaml, or parts of a message
  std::string launcher = "{}";
};

class Recipes : public testing::Test {
 protected:
  void SetUp() override { fs::current_path(scratch_.path()); }
  void TearDown() override { fs::current_path(start_); }

  static Invocation parse(const std::string& line) {
    std::istringstream stream(line);
    const Words words{std::istream_iterator<std::string>(stream), {}};
    std::vector<const char*> arguments;
    arguments.reserve(words.size());
    for (const std::string& word : words) arguments.push_back(word.c_str());
    return parse_command_line(arguments);
  }

  Invocation read(const Case& c) {
    scratch_.write("launcher", c.launcher);
    scratch_.write("recipe.yaml", c.recipe);
    return parse((c.recipe.empty() ? "" : "--config recipe.yaml ") + c.flags);
  }

  /// The options are as expected, and run.yaml gives them again.
  void expect_options(const std::vector<Case>& cases) {
    for (const Case& c : cases) {
      SCOPED_TRACE(c.recipe + c.flags);
      const Options options = read(c).options;
      for (const std::string& line : c.expected) {
        const std::string name = line.substr(0, line.find(':'));
        EXPECT_EQ(name + ": " + value_text(options, *find_option(name)), line);
      }
      EXPECT_EQ(result_changing_differences(options, read({to_yaml(options)}).options), Words());
    }
  }

  void expect_refusals(const std::vector<Case>& cases) {
    for (const Case& c : cases) expect_in(test::refusal([&] { read(c); }), c.expected);
  }

  static void expect_in(const std::string& text, const Words& parts) {
    for (const std::string& part : parts) EXPECT_NE(text.find(part), std::string::npos) << part << "\nin: " << text;
  }

  static std::string all_said(const Invocation& run) {
    std::string text;
    for (const Words* lines : {&run.reading, &run.notes}) {
      for (const std::string& line : *lines) text += line + "\n";
    }
    return text;
  }

  fs::path start_ = fs::current_path();
  test::Scratch scratch_;
};

TEST_F(Recipes, LlamaFactoryKeepsItsMeaningsAndDefaults) {
  scratch_.write("sets.yaml", "demo:\n  path: a/b\n  split: train_prefs\n  size: 10\n");
  expect_options({
      {kFactory,
       "",
       {"use_peft: true", "lora_r: 8", "lora_alpha: 16", "lora_target_modules: [all-linear]", "max_length: 2048",
        "truncation_mode: proportional", "learning_rate: 5.0e-05", "dataset_dir: data", "dataset_name: d"}},
      {kFactory + "lora_rank: 4\nlora_target: q_proj,v_proj\nmax_length: 9",
       "--lora_rank 32",
       {"lora_r: 32", "lora_alpha: 64", "lora_target_modules: [q_proj, v_proj]", "max_length: 2048"}},
      {kFactory + "pref_beta: 0.3\ncutoff_len: 99", "--beta 0.2 --max_length 50", {"beta: 0.2", "max_length: 50"}},
      {kFactory + "finetuning_type: full\ndpo_ftx: 0.5\ndpo_label_smoothing: 0.1\nval_size: 0.1",
       "",
       {"use_peft: false", "pref_ftx: 0.5", "label_smoothing: 0.1", "smooth_sigmoid: true", "test_split_size: 0.1"}},
      {kFactory + "pref_loss: simpo\ndisable_shuffling: true", "", {"loss_type: [simpo]", "shuffle: false"}},
      {kFactory + "quantization_bit: 4\nref_model: r",
       "",
       {"load_in_4bit: true", "use_bnb_nested_quant: true", "ref_quantization: none"}},
      {kFactory, "--ref_model r --ref_model_quantization_bit 8", {"ref_quantization: int8"}},
      {kFactory + "ref_model_quantization_bit: 4", "", {"ref_quantization: same"}},
      {kFactory + "adapter_name_or_path: a", "", {"ref_model_name_or_path: m"}},
      {kFactory + "dataset_dir: x\neval_dataset: e",
       "--dataset_name p.jsonl",
       {"dataset_dir: null", "dataset_name: p.jsonl", "eval_dataset_name: null"}},
      {kFactory + "val_size: 0.1", "--eval_dataset e", {"test_split_size: null", "eval_dataset_name: e"}},
      {kFactory + "eval_dataset: e", "--val_size 5", {"test_split_size: 5", "eval_dataset_name: null"}},
      {kFactory + "template: qwen", "--chat_template tulu", {"chat_template: tulu"}},
      {"", "--stage dpo --do_train --model_name_or_path m --dataset a,b --plot_loss", {"dataset_name: \"a,b\""}},
      {"model: m\ntrain_dataset: sets.yaml\npeft_config: {name: lora, r: 4}",
       "",
       {"lora_r: 4", "lora_alpha: 16", "lr_scheduler_type: constant", "weight_decay: 0.01",
        R"(datasets: [{path: "a/b", split: "train_prefs", count: 10}])"}},
  });
}

TEST_F(Recipes, OpenInstructKeepsItsMeaningsAndDefaults) {
  expect_options({
      {kInstruct,
       "",
       {"loss_type: [sigmoid_norm]", "beta: 5", "max_grad_norm: 0", "max_length: 4096", "warmup_ratio: 0.1",
        "warmup_rounding: down", "learning_rate: 2.0e-05"}},
      {kTrl + "dpo_loss_type: dpo_norm\nuse_flash_attn: true",
       "",
       {"loss_type: [sigmoid_norm]", "beta: 0.1", "num_train_epochs: 2", "max_length: null", "warmup_ratio: 0.03"}},
      {kInstruct + "loss_type: simpo\nbeta: 2\ngamma_beta_ratio: 0.25", "", {"simpo_gamma: 0.5"}},
      {kInstruct + "use_lora: true\nuse_qlora: true",
       "",
       {"lora_r: 64", "lora_alpha: 16", "lora_dropout: 0.1", "disable_dropout: false", "load_in_4bit: true"}},
      {kInstruct + "tokenizer_name: m\ncheckpointing_steps: epoch",
       "--model_name_or_path other",
       {"tokenizer_name_or_path: null", "save_strategy: epoch"}},
      {kInstruct + "zero_stage: 3", "", {"max_grad_norm: 1"}},
      {kInstruct, "--zero_stage 3", {"max_grad_norm: 0"}},
      {kInstruct, "--deepspeed launcher", {"max_grad_norm: 1"}, R"({"gradient_clipping": "auto"})"},
      {kMixer + "num_epochs: 1\nwith_tracking: true",
       "",
       {R"(datasets: [{path: "a", split: "train", weight: 0.5, shuffle: true}, )"
        R"({path: "b", split: "train", count: 1, shuffle: true}])"}},
      {"", "--model_name_or_path m --mixer_list a 1.0", {R"(datasets: [{path: "a", split: "train"}])", "beta: 5"}},
  });
}

TEST_F(Recipes, OlderTrlAndTheHandbookKeepTheirMeaningsAndDefaults) {
  expect_options({
      {kTrl + "rpo_alpha: 0.5\nlabel_smoothing: 0.1",
       "",
       {"loss_type: [sigmoid, sft]", "loss_weights: [1, 0.5]", "smooth_sigmoid: true", "max_prompt_length: 512",
        "truncation_mode: keep_end"}},
      {kTrl + "max_prompt_length: 9\nf_divergence_type: alpha_divergence\nf_alpha_divergence_coef: 0.25",
       "",
       {"f_alpha_divergence_coef: 0.75"}},
      {kTrl + "loss_type: exo_pair", "--recipe_format trl-0.24", {"label_smoothing: 0.001"}},
      {kTrl + "label_smoothing: 0.1", "--recipe_format trl", {"smooth_sigmoid: false"}},
      {kTrl + "max_prompt_length: 9\nref_quantization: nf4", "", {"truncation_mode: keep_start"}},
      {kTrl,
       "--rpo_alpha 2 --pref_beta 0.5 --dpo_loss_type dpo_norm --max_prompt_length 9",
       {"loss_type: [sigmoid_norm, sft]", "beta: 0.5", "use_peft: false", "truncation_mode: keep_start"}},
      {kMixture + "  test_split_size: 20",
       "",
       {R"(datasets: [{path: "a", weight: 0.5, shuffle: true}])", "test_split_size: 20", "dataset_seed: 0",
        "shuffle_before_split: true", "max_prompt_length: 512"}},
      {kMixture + "  test_split_size: 20", "--dataset_name d", {"datasets: null", "test_split_size: null"}},
      {kMixer + "dataset_splits: [train_prefs, test_prefs]\noptim: paged_adamw_32bit",
       "",
       {R"(datasets: [{path: "a", split: "train_prefs", weight: 0.5}, {path: "b", split: "train_prefs", weight: 1}])",
        R"(eval_datasets: [{path: "a", split: "test_prefs"}, {path: "b", split: "test_prefs"}])",
        "auto_insert_empty_system_msg: true", "truncation_mode: keep_start"}},
  });
}

TEST_F(Recipes, ReadsTheFilesOfDeepSpeedAndAccelerate) {
  const std::string deepspeed = "--deepspeed launcher", accelerate = "--accelerate_config launcher";
  scratch_.write("ds.json", R"({"zero_optimization": {"stage": 1}})");
  expect_options({
      {kTrl + "learning_rate: 1.0e-5",
       deepspeed,
       {"zero_stage: 3", "offload_optimizer: true", "offload_param: false", "global_batch_size: 64", "fp16: true",
        "max_grad_norm: 0.5", "adam_beta2: 0.95", "lr_scheduler_type: deepspeed_linear", "warmup_steps: 10",
        "lr_scheduler_kwargs: {warmup_type: linear}"},
       R"({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "none"}},
           "train_batch_size": 64, "gradient_accumulation_steps": "auto", "gradient_clipping": 0.5,
           "fp16": {"enabled": true, "loss_scale": 0},
           "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "betas": [0.9, 0.95], "eps": "auto"}},
           "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 10, "warmup_type": "linear"}}})"},
      {kTrl + "deepspeed: {zero_optimization: {stage: 2}}", "", {"zero_stage: 2"}},
      {kTrl + "deepspeed: ds.json", "--zero_stage 3", {"zero_stage: 3"}},
      {kTrl + "gradient_accumulation_steps: 2",
       accelerate,
       {"zero_stage: 3", "offload_param: true", "global_batch_size: 64"},
       "distributed_type: DEEPSPEED\nnum_processes: 4\ndeepspeed_config: {zero_stage: 3, offload_param_device: cpu}"},
      {kTrl,
       accelerate + " --global_batch_size 5",
       {"zero_stage: 1", "global_batch_size: 5"},
       "distributed_type: DEEPSPEED\nnum_processes: 4\ndeepspeed_config: {deepspeed_config_file: ds.json}"},
      {kTrl,
       accelerate,
       {"zero_stage: 2"},
       "distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: SHARD_GRAD_OP}"},
      {kTrl, accelerate, {"zero_stage: 0", "fp16: true"}, "distributed_type: MULTI_GPU\nmixed_precision: fp16"},
  });
}

TEST_F(Recipes, RefusesWhatWouldChangeTheResult) {
  expect_refusals({
      {"stage: sft", "", {"recipe.yaml:1: stage is 'sft'"}},
      {kFactory + "pref_beta: -1", "", {"recipe.yaml:4: pref_beta must be a number above 0"}},
      {kFactory + "pref_beta: 1\nbeta: 2", "", {"recipe.yaml:4:", "recipe.yaml:5", "Keep one"}},
      {kFactory + "lora_rnak: 1", "", {"Did you mean 'lora_rank'?"}},
      {kFactory + "use_galore: true", "", {"recipe.yaml:4: use_galore", "AdamW"}},
      {kFactory + "optim: adamw_8bit", "", {"optim 'adamw_8bit'"}},
      {kFactory + "finetuning_type: freeze", "", {"lora or full"}},
      {kFactory + "template: qwen2_vl", "", {"vision"}},
      {kFactory + "template: glm4", "", {"chat_template", "qwen3_nothink"}},
      {kFactory + "quantization_bit: 3", "", {"4 or 8"}},
      {kFactory + "val_size: 0.1\neval_dataset: e", "", {"recipe.yaml:4:", "an evaluation set is named too"}},
      {kTrl + "test_split_size: 9\ndata_files: {train: a, test: b}", "", {"recipe.yaml:3:", "Keep one"}},
      {kFactory + "ld_alpha: 0.5", "", {"only the policy's"}},
      {kFactory + "pref_loss: orpo", "--sync_ref_model --finetuning_type full", {"no reference"}},
      {kInstruct + "loss_type: wpo", "", {"use_weighting"}},
      {kInstruct + "mixer_list: [a]", "", {"an amount after each name"}},
      {kTrl + "rpo_alpha: 1\nloss_type: bco_pair", "", {"running mean"}},
      {kMixer + "dataset_splits: [train]", "", {"RMSprop", "optim: adamw_torch"}},
      {kMixture + "    wieght: 1", "", {"wieght is unknown"}},
      {R"({"zero_optimization": {"stage": 3}})", "", {"--deepspeed"}},
      {"distributed_type: FSDP", "", {"--accelerate_config"}},
      {kTrl, "--deepspeed launcher", {"holds no settings"}, ""},
      {kTrl, "--deepspeed absent.json", {"absent.json"}},
      {kTrl, "--deepspeed launcher", {"launcher:1: optimizer.type 'Lamb'"}, R"({"optimizer": {"type": "Lamb"}})"},
      {kTrl, "--deepspeed launcher", {"OneCycle"}, R"({"scheduler": {"type": "OneCycle"}})"},
      {kTrl, "--deepspeed launcher", {"'curriculum_learning'"}, R"({"curriculum_learning": {"enabled": true}})"},
      {kTrl + "max_grad_norm: 2", "--deepspeed launcher", {"recipe.yaml:3", "Keep one"}, R"({"gradient_clipping": 1})"},
      {kTrl, "--accelerate_config launcher", {"MEGATRON_LM"}, "distributed_type: MEGATRON_LM"},
  });
}

TEST_F(Recipes, ADoubtAboutTheDialectPointsToRecipeFormat) {
  expect_refusals({
      {kTrl + "label_smoothing: 0.1", "", {"recipe.yaml:3:", "recipe_format: trl-0.24"}},
      {kMixer, "", {"recipe_format: handbook"}},
      {kTrl + "finetuning_type: full", "", {"recipe_format: llama-factory"}},
      {kTrl + "max_seq_length: 9", "", {"Did you mean 'max_length'?", "recipe_format: open-instruct"}},
      {kTrl + "max_seq_length: 9\nwith_tracking: true", "", {"recipe_format: open-instruct-2025"}},
  });
}

TEST_F(Recipes, SaysTheDialectTheBatchAndWhatHasNoEffect) {
  const Case c{kFactory + "pref_beta: 0.2\nplot_loss: true\nhf_hub_token: secret\nper_device_train_batch_size: 3",
               "--deepspeed launcher",
               {},
               R"({"zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8}})"};
  const Invocation run = read(c);
  expect_in(all_said(run), {"LLaMA-Factory 0.9; 3 pairs a step on each rank", "warning: nothing fixes the total batch",
                            "no effect here: plot_loss, hf_hub_token, zero_optimization.reduce_bucket_size."});
  EXPECT_EQ(run.notes.size(), 1) << all_said(run);
  expect_in(to_yaml(run.options), {"# pref_beta -> beta: '0.2'\n", "# default -> lora_r: '8'\n"});
  EXPECT_EQ((all_said(run) + to_yaml(run.options)).find("secret"), std::string::npos);
  EXPECT_EQ(read({c.recipe, "--global_batch_size 8"}).reading.size(), 1);
}

TEST_F(Recipes, EveryPublicFileIsReadAsItIs) {
  if (!fs::exists(test::public_dir() / "recipes")) GTEST_SKIP() << test::public_dir() << " has no recipes";
  scratch_.write("trl.yaml", kTrl);
  int count = 0;
  for (const auto& entry : fs::recursive_directory_iterator(test::public_dir() / "recipes")) {
    if (!entry.is_regular_file()) continue;
    SCOPED_TRACE(entry.path());
    const std::string file = entry.path(), name = entry.path().filename();
    const std::string why = test::refusal([&] { parse("--dataset_name d.jsonl --config " + file); });
    if (const std::size_t remedy = why.find("Give this file to "); remedy != std::string::npos) {
      const std::string flag = why.substr(remedy + 18, why.find(',', remedy) - remedy - 18);
      EXPECT_TRUE(parse(std::string("--config trl.yaml ").append(flag).append(" ").append(file)).options.zero_stage);
    } else if (name.find("vl_") != std::string::npos) {
      expect_in(why, {"vision"});
    } else {
      EXPECT_EQ(why, "");
    }
    ++count;
  }
  EXPECT_GE(count, 25);
}

TEST_F(Recipes, TheBundledConfigsAreInTheOwnOptionsAndFixTheBatch) {
  int count = 0;
  for (const auto& entry : fs::recursive_directory_iterator(test::source_dir() / "configs")) {
    if (entry.path().extension() != ".yaml" || entry.path().parent_path().filename() == "demo") continue;
    const Invocation run = parse("--config " + entry.path().string());
    EXPECT_EQ(run.options.translation, Words()) << entry.path();
    EXPECT_TRUE(run.options.global_batch_size) << entry.path();
    EXPECT_EQ(all_said(run).find("no effect"), std::string::npos) << all_said(run);
    ++count;
  }
  EXPECT_GE(count, 10);
}

}  // namespace
}  // namespace dpo
