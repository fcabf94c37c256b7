#include "tests/config/recipes.hpp"

namespace dpo::recipes {
namespace {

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
      {kTrl + "max_prompt_length: 9\neval_dataset_name: e\nexport_dtype: float32", "", {"truncation_mode: keep_end"}},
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

TEST_F(Recipes, SaysWhenAnOwnKeyDecidesBetweenTwoVersionsOfTrl) {
  const std::string both = kTrl + "max_prompt_length: 9\nshuffle: false\n";
  expect_in(all_said(read({both})), {"shuffle is this program's", "recipe_format: trl-0.24"});
  EXPECT_EQ(read({both + "recipe_format: trl"}).notes, Words());
  EXPECT_EQ(read({both + "truncation_mode: keep_end"}).notes, Words());
}

TEST_F(Recipes, ReadsTrlsOwnCommandLines) {
  const std::string start = "--model_name_or_path m --dataset_name d ";
  expect_options({
      {"",
       start + "--no_remove_unused_columns --no_gradient_checkpointing --no_bf16",
       {"gradient_checkpointing: false", "bf16: false"}},
      {"", start + "--accelerate_config zero2", {"zero_stage: 2", "global_batch_size: 64"}},
      {"", start + "--accelerate_config fsdp2 --num_processes 2", {"zero_stage: 3", "global_batch_size: 16"}},
      {kTrl + "bf16: null\npad_to_multiple_of: auto\nmodel_revision: null\nuse_liger: false",
       "",
       {"bf16: true", "model_revision: main"}},
      {kTrl + "model_init_kwargs: {dtype: bfloat16, revision: v2, use_cache: false}",
       "",
       {"dtype: bfloat16", "model_revision: v2"}},
  });
  expect_options({{kTrl + "train_sampling_strategy: sequential", "", {"shuffle: false"}}});
  expect_in(all_said(read({kTrl + "group_by_length: true"})), {"not grouped by length"});
  expect_in(all_said(read({kTrl + "optim: paged_adamw_8bit"})), {"optim 'paged_adamw_8bit' runs as AdamW", "float32"});
}

TEST_F(Recipes, TrackersAndUploadsAreTurnedOnAsInEachTool) {
  const std::string axolotl = kAxolotl + "datasets: [{path: a}]\n";
  expect_options({
      {axolotl + "wandb_project:\nhub_model_id:", "", {"report_to: null", "push_to_hub: false"}},
      {axolotl + "wandb_project: p\nwandb_name: n\nuse_tensorboard: true\nhub_model_id: me/m",
       "",
       {"report_to: [wandb, tensorboard]", "project: p", "run_name: n", "push_to_hub: true", "hub_private_repo: true"}},
      {axolotl + "use_mlflow: true", "--report_to tensorboard", {"report_to: [tensorboard]"}},
      {kInstruct + "push_to_hub: true", "", {"report_to: [wandb]", "hub_private_repo: true"}},
      {axolotl + "wandb_project: p\nwandb_mode: offline", "", {"report_to: null"}},
      {kTrl + "push_to_hub: true\nhub_model_id: m\nhub_private_repo: null",
       "",
       {"hub_model_id: m", "hub_private_repo: null"}},
  });
}

TEST_F(Recipes, SimpoKeepsItsMeaningsAndDefaults) {
  expect_options({
      {kSimpo, "", {"loss_type: [simpo]", "beta: 2", "simpo_gamma: 1", "max_length: 512", "max_prompt_length: 128"}},
      {kSimpo + "loss_type: sigmoid\nsft_weight: 0.1",
       "--beta 10",
       {"loss_type: [simpo, sft]", "loss_weights: [1, 0.1]", "simpo_gamma: 5"}},
      {kMixer + "bf16: true\ngamma: 1.5", "", {"loss_type: [simpo]", "simpo_gamma: 1.5"}},
  });
}

TEST_F(Recipes, AxolotlKeepsItsMeaningsAndDefaults) {
  const std::string plain = "datasets: [{path: a}]\n";
  expect_options({
      {kAxolotl + plain + "bf16: auto\nweight_decay:\nspecial_tokens: {pad_token: x, eos_token: </s>}\nwandb_name:",
       "",
       {"model_name_or_path: m", "max_length: 512", "truncation_mode: drop", "per_device_train_batch_size: 1",
        "num_train_epochs: 1", "lr_scheduler_type: cosine", "warmup_ratio: 0.03", "save_strategy: epoch",
        "use_peft: false", "apply_chat_template: auto"}},
      {kAxolotl + plain + "adapter: qlora\nload_in_4bit: true\nlora_target_linear: true\nlora_target_modules: [q_proj]",
       "",
       {"use_peft: true", "use_bnb_nested_quant: true", "lora_target_modules: [all-linear]", "lora_dropout: 0"}},
      {kAxolotl + plain +
           "num_epochs: 2\nval_set_size: 0.1\nevals_per_epoch: 4\nsaves_per_epoch: 1\nrl_beta: 0.3\n"
           "batch_size: 8\nmicro_batch_size: 2\nexcess_length_strategy: truncate",
       "",
       {"eval_steps: 0.125", "eval_strategy: steps", "save_steps: 0.5", "save_strategy: steps", "beta: 0.3",
        "gradient_accumulation_steps: 4", "truncation_mode: keep_start"}},
      {kAxolotl + "chat_template: llama3\ndatasets: [{path: a, type: chatml.intel}]",
       "",
       {"chat_template: chatml", "apply_chat_template: true",
        R"(datasets: [{path: "a", split: "train", columns: {prompt: "question"}}])"}},
      {kAxolotl + "chat_template: llama3\ndatasets: [{path: a, type: chat_template.default, field_messages: talk}]",
       "--dataset_name d",
       {"chat_template: llama3", "datasets: null"}},
      {kAxolotl + "datasets: [{path: a, type: {field_system: s, prompt_format: '[INST] {system} {prompt}'}}]",
       "",
       {R"(prompt_format: "[INST] {s} {prompt}")", "apply_chat_template: false"}},
      {"base_model: m\nrl: simpo\nsimpo_gamma: 1\n" + plain, "", {"loss_type: [simpo, sft]", "loss_weights: [1, 1]"}},
      {"base_model: m\nrl: orpo\norpo_alpha: 0.2\n" + plain, "", {"loss_type: [orpo]", "beta: 0.2"}},
  });
}

TEST_F(Recipes, MsSwiftKeepsItsMeaningsAndDefaults) {
  expect_options({
      {kSwift + "dataset: ['hf::a/b:x/y#10', c]\nsplit_dataset_ratio: 0.1\nsave_steps: 50",
       "",
       {"use_peft: true", "lora_r: 8", "lora_target_modules: [all-linear]", "learning_rate: 0.0001",
        "weight_decay: 0.1", "adam_beta2: 0.95", "global_batch_size: 16", "truncation_mode: drop",
        "eval_strategy: steps", "eval_steps: 50",
        (R"(datasets: [{path: "a/b", name: "x", split: "train", count: 5, shuffle: true}, )"
         R"({path: "a/b", name: "y", split: "train", count: 5, shuffle: true}, {path: "c", split: "train"}])")}},
      {"",
       "--rlhf_type dpo --model m --dataset d --tuner_type full --deepspeed zero2_offload --rpo_alpha 0.1 "
       "--gradient_accumulation_steps 2 --truncation_strategy left --enable_thinking false",
       {"use_peft: false", "learning_rate: 1.0e-05", "zero_stage: 2", "offload_optimizer: true",
        "global_batch_size: auto", "loss_type: [sigmoid, sft]", "truncation_mode: keep_end",
        R"(chat_template_kwargs: {"enable_thinking": false})"}},
      {"",
       "--rlhf_type simpo --model m --dataset d --cpo_alpha 0",
       {"loss_type: [simpo]", "beta: 2", "simpo_gamma: 1"}},
      {"",
       "--rlhf_type dpo --model m --dataset d --lr 1e-5 --min_lr 1e-6 --no_save_optim true",
       {"use_peft: false", "lr_scheduler_type: cosine_with_min_lr", "lr_scheduler_kwargs: {min_lr: 1.0e-06}"}},
      {kSwift + "dataset: d\ncolumns: {q: query, good: response}\nadapters: a\nquant_bits: 4",
       "",
       {R"(datasets: [{path: "d", split: "train", columns: {chosen: "good", prompt: "q"}}])",
        "ref_model_name_or_path: m", "load_in_4bit: true"}},
      {kSwift + "dataset: d\nadapters: a\nref_adapters: a", "", {"ref_model_name_or_path: null"}},
  });
}

TEST_F(Recipes, EachToolNamesItsObjectiveInItsOwnWay) {
  const std::string data = "base_model: m\ndatasets: [{path: a, type: ";
  expect_options({
      {"", "sft --model_name_or_path m --dataset_name d --packing", {"objective: sft", "batch_unit: sequence"}},
      {"", "plan kto --model_name_or_path m --dataset_name d", {"objective: kto"}},
      {"",
       "sft --model m --dataset d --system Hi",
       {"objective: sft", "assistant_only_loss: true", "system_prompt: Hi"}},
      {"", "sft --model m --dataset d --target_modules linear_qkv", {"lora_target_modules: [q_proj, k_proj, v_proj]"}},
      {"",
       "rlhf --rlhf_type kto --model m --dataset d",
       {"objective: kto", "per_device_train_batch_size: 2", "global_batch_size: 16"}},
      {"rlhf_type: rm\nmodel: m\ndataset: d", "", {"objective: reward"}},
      {data + "completion, field: body}]",
       "",
       {"objective: sft", "dataset_text_field: body", "truncation_mode: keep_start", "assistant_only_loss: false"}},
      {data + "llama3.ultra}]\nrl: kto\nkto_desirable_weight: 2\nmicro_batch_size: 2\nsample_packing: true",
       "",
       {"objective: kto", "desirable_weight: 2", "chat_template: llama3", "batch_unit: row"}},
      {data + "bradley_terry.chat_template}]\nreward_model: true\nnum_labels: 1", "", {"objective: reward"}},
      {kMixture + "max_seq_length: 99\ndataset_kwargs: {add_special_tokens: false}",
       "sft",
       {"max_length: 99", "max_prompt_length: null", "truncation_mode: keep_start"}},
      {kMixer + "dataset_splits: [train]", "sft", {"objective: sft", "auto_insert_empty_system_msg: true"}},
      {kInstruct + "packing: true", "", {"objective: dpo", "batch_unit: row"}},
  });
}

TEST_F(Recipes, TorchtuneKeepsItsMeaningsAndDefaults) {
  expect_options({
      {kTorchtune + "dataset: {_component_: torchtune.datasets.stack_exchange_paired_dataset}\nseed: null\n"
                    "ref_checkpointer: {checkpoint_dir: m}\nresume_from_checkpoint: False\ndevice: cuda",
       "",
       {"model_name_or_path: m", "ref_model_name_or_path: null", "use_peft: false", "max_grad_norm: 0",
        "weight_decay: 0.01", "lr_scheduler_type: constant", "resume_from_checkpoint: null", "device: auto",
        R"(datasets: [{path: "lvwerra/stack-exchange-paired", data_dir: "data/rl", split: "train"}])"}},
      {kTorchtune +
           "model:\n  _component_: torchtune.models.llama3.qlora_llama3_8b\n  lora_attn_modules: [output_proj]\n"
           "  apply_lora_to_mlp: True\n  lora_rank: 4\n"
           "tokenizer: {_component_: torchtune.models.llama3.llama3_tokenizer, max_seq_len: 99}\n"
           "optimizer: {_component_: bitsandbytes.optim.PagedAdamW8bit, lr: 2e-5, betas: [0.8, 0.9]}\n"
           "lr_scheduler: {_component_: a.get_cosine_schedule_with_warmup, num_warmup_steps: 7}\n"
           "epochs: 2\nmax_steps_per_epoch: 10\noutput_dir: out-${model.lora_rank}",
       "--dataset_name d",
       {"lora_target_modules: [o_proj, gate_proj, up_proj, down_proj]", "lora_r: 4", "lora_alpha: 16",
        "load_in_4bit: true", "chat_template: llama3", "max_length: 99", "learning_rate: 2.0e-05", "adam_beta1: 0.8",
        "warmup_steps: 7", "lr_scheduler_type: cosine", "max_steps_per_epoch: 10", "output_dir: out-4"}},
      {"loss: {_component_: a.RSOLoss, gamma: 0.5}",
       "--model_name_or_path m --dataset_name d",
       {"loss_type: [hinge]", "beta: 0.5"}},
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
      {"stage: pt", "", {"recipe.yaml:1: stage is 'pt'"}},
      {kFactory + "pref_beta: -1", "", {"recipe.yaml:4: pref_beta must be a number above 0"}},
      {kFactory + "pref_beta: 1\nbeta: 2", "", {"recipe.yaml:4:", "recipe.yaml:5", "Keep one"}},
      {kFactory + "lora_rnak: 1", "", {"Did you mean 'lora_rank'?"}},
      {kFactory + "use_galore: true", "", {"recipe.yaml:4: use_galore", "AdamW"}},
      {kFactory + "optim: lion_8bit", "", {"optim 'lion_8bit'"}},
      {kFactory + "finetuning_type: freeze", "", {"lora or full"}},
      {kFactory + "template: qwen2_vl", "", {"vision"}},
      {kFactory + "template: glm4", "", {"chat_template", "glm4_moe"}},
      {kFactory + "quantization_bit: 3", "", {"4 or 8"}},
      {kFactory + "val_size: 0.1\neval_dataset: e", "", {"recipe.yaml:4:", "an evaluation set is named too"}},
      {kTrl + "test_split_size: 9\ndata_files: {train: a, test: b}", "", {"recipe.yaml:3:", "Keep one"}},
      {kFactory + "ld_alpha: 0.5", "", {"only the policy's"}},
      {kFactory + "pref_loss: orpo", "--sync_ref_model --finetuning_type full", {"no reference"}},
      {kInstruct + "loss_type: wpo", "", {"use_weighting"}},
      {kInstruct + "mixer_list: [a]", "", {"an amount after each name"}},
      {kTrl + "rpo_alpha: 1\nloss_type: bco_pair", "", {"running mean"}},
      {kMixer + "dataset_splits: [train]", "", {"RMSprop", "optim: adamw_torch"}},
      {kMixture + "    wieght: 1", "", {"dataset_mixture.datasets.0.wieght' is not a key"}},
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

TEST_F(Recipes, GpusThatShareTheirRowsCountAsOneInTheBatch) {
  const std::string axolotl = "base_model: m\nrl: dpo\nmicro_batch_size: 3\ncontext_parallel_size: 4\n";
  const std::string flags = "--dataset_name d --num_processes 16";
  expect_options({
      {axolotl, flags, {"global_batch_size: 12", "context_parallel: auto"}},
      {axolotl + "sequence_parallel_degree: 4", flags, {"global_batch_size: 12"}},
      {axolotl + "tensor_parallel_size: 2", flags, {"global_batch_size: 6"}},
      {axolotl, "--dataset_name d --num_processes 1", {"global_batch_size: 3"}},
      {axolotl, flags + " --global_batch_size 5", {"global_batch_size: 5"}},
  });
  expect_in(all_said(read({axolotl, "--dataset_name d"})), {"to 3 x the GPUs that the recipe was written for / 4"});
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
}  // namespace dpo::recipes
