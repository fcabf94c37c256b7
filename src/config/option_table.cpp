#include "src/config/option_table.hpp"

#include <utility>

#include "src/config/checkpoint_options.hpp"
#include "src/config/dataset_options.hpp"
#include "src/config/feedback_options.hpp"
#include "src/config/job_options.hpp"
#include "src/config/judging_options.hpp"
#include "src/config/logging_options.hpp"
#include "src/config/objective_options.hpp"
#include "src/config/recipes/translate.hpp"
#include "src/config/sampling_options.hpp"
#include "src/config/sweep.hpp"

namespace dpo {
namespace {

using Specs = std::vector<OptionSpec>;

// The ceilings keep products of these options far from overflow.
constexpr Range kSmallCount{.low = 1, .high = 65'536};
constexpr Range kCount{.low = 1, .high = 1e9};
constexpr Range kGibibytes{.low = 0, .high = 1e6, .excludes_low = true};

bool has_constant_rate(const Options& o) { return o.lr_scheduler_type.starts_with("constant"); }
bool can_warm_up(const Options& o) { return o.lr_scheduler_type != "constant"; }

constexpr Condition kLora{"use_peft: true", [](const Options& options) { return uses_lora(options); }};
constexpr Condition kFourBit{"load_in_4bit: true", [](const Options& o) { return o.load_in_4bit; }};
constexpr Condition kReference{"objective kto, or dpo with a loss_type other than simpo and orpo",
                               [](const Options& options) { return uses_reference(options); }};
constexpr Condition kSynced{"sync_ref_model: true", [](const Options& o) { return o.sync_ref_model; }};

Specs leaving_result_alone(Specs specs) {
  for (OptionSpec& spec : specs) spec.changes_result = false;
  return specs;
}

Specs model_options() {
  return {
      {.name = "model_name_or_path",
       .member = &Options::model_name_or_path,
       .help = "The model to train: a Hugging Face folder, or a name on the Hub.",
       .is_path = true},
      {.name = "model_revision",
       .member = &Options::model_revision,
       .help = "The branch, tag or commit of a model on the Hub."},
      {.name = "tokenizer_name_or_path",
       .member = &Options::tokenizer_name_or_path,
       .help = "A tokenizer to use in place of the model's.",
       .is_path = true},
      {.name = "dtype",
       .member = &Options::dtype,
       .help = "float32, together with bf16: false, makes a GPU compute in float32. Trained weights are always "
               "updated in float32.",
       .choices = {"float32", "bfloat16", "float16", "auto"},
       .alias = "torch_dtype"},
      {.name = "bf16",
       .member = &Options::bf16,
       .help = "Compute in bf16 on a GPU. The CPU always computes in float32."},
      {.name = "fp16",
       .member = &Options::fp16,
       .help = "Taken as bf16: true, which needs no loss scaling.",
       .changes_result = false},
      {.name = "fp8",
       .member = &Options::fp8,
       .help = "Compute the layers' large products in FP8, on a Hopper GPU. With backward only the gradients' are, and "
               "scores stay exact. With true all are, which is faster, and scores are noisier.",
       .choices = {"false", "true", "backward"}},
      {.name = "random_weights",
       .member = &Options::random_weights,
       .help = "Make seeded weights from config.json alone, to rehearse a run at full size."},
  };
}

Specs quantization_options() {
  return {
      {.name = "load_in_4bit",
       .member = &Options::load_in_4bit,
       .help = "Hold the frozen base in 4 bits and train an adapter on it (QLoRA)."},
      {.name = "load_in_8bit",
       .member = &Options::load_in_8bit,
       .help = "Hold the frozen base in int8 and train an adapter on it. Activations are not quantized."},
      {.name = "bnb_4bit_quant_type",
       .member = &Options::bnb_4bit_quant_type,
       .help = "The 4-bit code.",
       .choices = {"nf4", "fp4"},
       .needs = kFourBit},
      {.name = "use_bnb_nested_quant",
       .member = &Options::use_bnb_nested_quant,
       .help = "Quantize the 4-bit scales as well, which saves 0.37 bits a weight.",
       .alias = "bnb_4bit_use_double_quant",
       .needs = kFourBit},
  };
}

Specs lora_options() {
  return {
      {.name = "use_peft", .member = &Options::use_peft, .help = "Freeze the model and train a LoRA adapter."},
      {.name = "adapter_name_or_path",
       .member = &Options::adapter_name_or_path,
       .help = "A PEFT adapter to go on training. The reference includes it as it was at the start.",
       .is_path = true},
      {.name = "lora_r",
       .member = &Options::lora_r,
       .help = "The adapter's rank.",
       .range = kSmallCount,
       .needs = kLora},
      {.name = "lora_alpha",
       .member = &Options::lora_alpha,
       .help = "The adapter's output is scaled by lora_alpha / lora_r.",
       .range = kPositive,
       .needs = kLora},
      {.name = "lora_target_modules",
       .member = &Options::lora_target_modules,
       .help = "The layers to adapt, such as q_proj v_proj, or all-linear. Unset, PEFT's choice for the family.",
       .needs = kLora},
      {.name = "lora_target_parameters",
       .member = &Options::lora_target_parameters,
       .help = "Experts and routers to adapt, such as experts.gate_up_proj experts.down_proj.",
       .needs = kLora},
      {.name = "lora_modules_to_save",
       .member = &Options::lora_modules_to_save,
       .help = "Also train whole copies of these, and save them in the adapter: lm_head, embed_tokens or norms.",
       .needs = kLora},
      {.name = "use_rslora",
       .member = &Options::use_rslora,
       .help = "Scale by lora_alpha / sqrt(lora_r) instead.",
       .needs = kLora},
      {.name = "use_dora",
       .member = &Options::use_dora,
       .help = "DoRA: also train the length of each adapted row of weights, apart from its direction.",
       .needs = kLora},
      {.name = "loraplus_lr_ratio",
       .member = &Options::loraplus_lr_ratio,
       .help = "LoRA+: the adapter's B matrices and its vectors learn at this multiple of learning_rate.",
       .range = {.low = 0, .high = 1e6, .excludes_low = true},
       .needs = kLora},
      {.name = "lora_dropout",
       .member = &Options::lora_dropout,
       .help = "The share of the adapter's inputs that is dropped.",
       .range = kBelowOne,
       .needs = {"LoRA with disable_dropout: false",
                 [](const Options& o) { return uses_lora(o) && !o.disable_dropout; }}},
      {.name = "disable_dropout",
       .member = &Options::disable_dropout,
       .help = "Turn dropout off, lora_dropout included, as TRL does. The default is false for sft.",
       .needs = kLora},
  };
}

Specs reference_options() {
  return {
      {.name = "ref_model_name_or_path",
       .member = &Options::ref_model_name_or_path,
       .help = "Another model, with the same vocabulary, as the reference. Unset, the starting policy.",
       .needs = kReference,
       .is_path = true},
      {.name = "ref_quantization",
       .member = &Options::ref_quantization,
       .help = "The format of the reference's weights; same is the policy's.",
       .choices = {"same", "none", "int8", "nf4"},
       .needs = kReference},
      {.name = "precompute_ref_log_probs",
       .member = &Options::precompute_ref_log_probs,
       .help = "Score every pair with the reference before training, then free its memory.",
       .unset = "auto",
       .changes_result = false},
      {.name = "sync_ref_model",
       .member = &Options::sync_ref_model,
       .help = "Move the reference towards the policy as training goes (TR-DPO). For unquantized full tuning."},
      {.name = "ref_model_mixup_alpha",
       .member = &Options::ref_model_mixup_alpha,
       .help = "The policy's share of the reference after each move.",
       .range = kFraction,
       .needs = kSynced},
      {.name = "ref_model_sync_steps",
       .member = &Options::ref_model_sync_steps,
       .help = "Steps between two moves.",
       .range = kCount,
       .needs = kSynced},
  };
}

Specs data_options() {
  return {
      {.name = "chat_template",
       .member = &Options::chat_template,
       .help =
           "A Jinja file, Jinja text, or one of chatml, llama2, llama3, tulu, zephyr and qwen1. Unset, the model's.",
       .alias = "chat_template_path",
       .is_path = true},
      {.name = "chat_template_kwargs",
       .member = &Options::chat_template_kwargs,
       .help = "Variables for the chat template, such as enable_thinking=false."},
      {.name = "system_prompt",
       .member = &Options::system_prompt,
       .help = "A system message for each chat that has none."},
      {.name = "add_bos",
       .member = &Options::add_bos,
       .help = "Start each chat with the BOS token, unless the template names it."},
      {.name = "auto_insert_empty_system_msg",
       .member = &Options::auto_insert_empty_system_msg,
       .help = "Give a chat that has no system message an empty one, if the template has a place for it."},
      {.name = "template_date",
       .member = &Options::template_date,
       .help = "The date, as YYYY-MM-DD, for a template that prints one. Unset, the day (UTC) on which the run began."},
      {.name = "max_length",
       .member = &Options::max_length,
       .help = "The most tokens in a prompt and one answer; null cuts nothing.",
       .range = {.low = 2, .high = 1e9}},
      {.name = "max_prompt_length",
       .member = &Options::max_prompt_length,
       .help = "Keep only so many of a prompt's last tokens, before max_length applies.",
       .range = kCount},
      {.name = "max_completion_length",
       .member = &Options::max_completion_length,
       .help = "Keep only so many of an answer's first tokens, before max_length applies.",
       .range = kCount},
      {.name = "truncation_mode",
       .member = &Options::truncation_mode,
       .help = "Which end of a longer text stays. keep_start drops a pair whose prompt fills max_length. "
               "proportional shortens both the prompt and the answers, as LLaMA-Factory does. drop leaves out every "
               "longer pair, and is the default for reward.",
       .choices = {"keep_start", "keep_end", "proportional", "drop"},
       .needs = {"max_length", [](const Options& o) { return o.max_length.has_value(); }}},
      {.name = "token_boundary",
       .member = &Options::token_boundary,
       .help = "Where a token spans the end of the prompt, lossless scores it, as TRL 1.20 does; trl loses its text, "
               "as TRL 1.9 does.",
       .choices = {"lossless", "trl"}},
      {.name = "shuffle", .member = &Options::shuffle, .help = "Take the pairs in a new seeded order each epoch."},
      {.name = "seed",
       .member = &Options::seed,
       .help = "Seeds the order of pairs, new adapters, dropout and random weights.",
       .range = kNotNegative},
      {.name = "data_seed",
       .member = &Options::data_seed,
       .help = "Seeds the order of pairs in place of seed.",
       .range = kNotNegative,
       .needs = {"shuffle: true", [](const Options& o) { return o.shuffle; }}},
  };
}

Specs step_options() {
  return {
      {.name = "global_batch_size",
       .member = &Options::global_batch_size,
       .help = "Pairs a step, whatever the rank count. auto is ranks x per_device_train_batch_size x "
               "gradient_accumulation_steps.",
       .range = kCount,
       .unset = "auto"},
      {.name = "batch_unit",
       .member = &Options::batch_unit,
       .help = "What the batch counts. A sequence is as many rows as fill max_length on average, as with other "
               "trainers' packing. The run stores its batch in rows.",
       .choices = {"row", "sequence"},
       .needs = {"max_length", [](const Options& o) { return o.max_length.has_value(); }}},
      {.name = "per_device_train_batch_size",
       .member = &Options::per_device_train_batch_size,
       .help =
           "A factor of the batch, and the size of the groups that the sft, aot and kto losses work on. It does not "
           "set the memory used.",
       .range = kSmallCount,
       .changes_result = false},
      {.name = "gradient_accumulation_steps",
       .member = &Options::gradient_accumulation_steps,
       .help = "A factor of the batch.",
       .range = kSmallCount,
       .changes_result = false},
      {.name = "num_train_epochs",
       .member = &Options::num_train_epochs,
       .help = "Passes over the data; a fraction is allowed.",
       .range = {.low = 0, .high = 1e6, .excludes_low = true},
       .needs = {"max_steps: -1", [](const Options& o) { return o.max_steps < 0; }}},
      {.name = "max_steps",
       .member = &Options::max_steps,
       .help = "The length of the run in steps; -1 leaves it to num_train_epochs.",
       .range = {.low = -1, .high = 1e9}},
      {.name = "max_steps_per_epoch",
       .member = &Options::max_steps_per_epoch,
       .help = "Count an epoch of more steps as only so many, as torchtune does.",
       .range = kCount,
       .needs = {"max_steps: -1", [](const Options& o) { return o.max_steps < 0; }}},
  };
}

Specs optimizer_options() {
  return {
      {.name = "learning_rate",
       .member = &Options::learning_rate,
       .help = "AdamW's peak rate. The default is 2e-5 for sft, and 1e-4 for reward.",
       .range = kNotNegative},
      {.name = "lr_scheduler_type",
       .member = &Options::lr_scheduler_type,
       .help = "How the rate changes after the warm-up.",
       .choices = {"linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup",
                   "inverse_sqrt", "cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay",
                   "deepspeed_constant", "deepspeed_linear", "deepspeed_cosine"}},
      {.name = "lr_scheduler_kwargs",
       .member = &Options::lr_scheduler_kwargs,
       .help = "The schedule's own settings, under Transformers' names, such as min_lr_rate=0.1.",
       .needs = {"an lr_scheduler_type that decays", [](const Options& o) { return !has_constant_rate(o); }}},
      {.name = "warmup_steps",
       .member = &Options::warmup_steps,
       .help = "Steps over which the rate rises from 0. Below 1, a share of the run.",
       .range = {.low = 0, .high = 1e9},
       .needs = {"an lr_scheduler_type other than constant", can_warm_up}},
      {.name = "warmup_ratio",
       .member = &Options::warmup_ratio,
       .help = "The warm-up as a share of the run, as Transformers 4 spells it.",
       .range = kFraction,
       .needs = {"warmup_steps: 0 and an lr_scheduler_type other than constant",
                 [](const Options& o) { return o.warmup_steps == 0 && can_warm_up(o); }}},
      {.name = "warmup_rounding",
       .member = &Options::warmup_rounding,
       .help = "How a share of the run becomes whole steps: up as in Transformers, or down as in open-instruct.",
       .choices = {"up", "down"}},
      {.name = "weight_decay",
       .member = &Options::weight_decay,
       .help = "Decoupled decay of every trained weight but biases and norms.",
       .range = kNotNegative},
      {.name = "adam_beta1",
       .member = &Options::adam_beta1,
       .help = "The decay of the first moment.",
       .range = kBelowOne},
      {.name = "adam_beta2",
       .member = &Options::adam_beta2,
       .help = "The decay of the second moment.",
       .range = kBelowOne},
      {.name = "adam_epsilon",
       .member = &Options::adam_epsilon,
       .help = "Added to the root of the second moment.",
       .range = kPositive},
      {.name = "max_grad_norm",
       .member = &Options::max_grad_norm,
       .help = "Clip the gradient to this global norm; 0 does not clip.",
       .range = kNotNegative},
  };
}

Specs layout_options() {
  Specs specs = {
      {.name = "device",
       .member = &Options::device,
       .help = "auto takes a GPU where there is one.",
       .choices = {"auto", "cpu", "cuda"}},
      {.name = "attention",
       .member = &Options::attention,
       .help = "The attention kernels on a GPU. builtin runs on every card from Ampere on.",
       .choices = {"auto", "cudnn", "builtin"}},
      {.name = "zero_stage",
       .member = &Options::zero_stage,
       .help = "What the ranks share out: 1 the optimizer's state, 2 the gradients too, 3 the weights too.",
       .range = {.low = 0, .high = 3}},
      {.name = "expert_parallel",
       .member = &Options::expert_parallel,
       .help = "The ranks that share out a layer's experts, and send each other their tokens. 1 is none.",
       .range = kCount},
      {.name = "offload_optimizer",
       .member = &Options::offload_optimizer,
       .help = "Keep the master weights and Adam's moments in host memory, and update them there."},
      {.name = "offload_param",
       .member = &Options::offload_param,
       .help = "Keep the weights in host memory, and upload each layer as it is needed."},
      {.name = "activation_offloading",
       .member = &Options::activation_offloading,
       .help = "Keep what the backward pass needs in host memory."},
      {.name = "gradient_checkpointing",
       .member = &Options::gradient_checkpointing,
       .help = "Keep each layer's input, and attention's output where that pays; compute the rest again."},
      {.name = "gpu_memory_gib",
       .member = &Options::gpu_memory_gib,
       .help = "A hard cap on a rank's GPU memory. auto is what the job was granted.",
       .range = kGibibytes},
      {.name = "host_memory_gib",
       .member = &Options::host_memory_gib,
       .help = "A hard cap on a node's host memory. auto is what the job was granted.",
       .range = kGibibytes},
      {.name = "wave_tokens",
       .member = &Options::wave_tokens,
       .help = "The most tokens that a rank takes through the model at once.",
       .range = kCount},
      {.name = "vocabulary_slices",
       .member = &Options::vocabulary_slices,
       .help = "Take the embedding and the head in so many slices, of at least 64 rows each. More need less memory.",
       .range = kCount},
      {.name = "piece_tokens",
       .member = &Options::piece_tokens,
       .help = "A longer pair goes through each layer in pieces of at most so many tokens.",
       .range = kCount},
      {.name = "context_parallel",
       .member = &Options::context_parallel,
       .help = "The ranks that share each long pair. It divides the number of ranks.",
       .range = kCount},
      {.name = "share_gpus", .member = &Options::share_gpus, .help = "Let several ranks use one GPU, for tests."},
  };
  for (OptionSpec& spec : specs) spec.unset = "auto";
  return leaving_result_alone(std::move(specs));
}

Specs output_options() {
  return {
      {.name = "output_dir",
       .member = &Options::output_dir,
       .help = "The run's folder: the model or adapter, run.yaml and metrics.h5.",
       .is_path = true,
       .changes_result = false},
      {.name = "overwrite_output_dir",
       .member = &Options::overwrite_output_dir,
       .help = "Replace a run with other options in that folder. Files that are not a run's are kept.",
       .changes_result = false},
      {.name = "export_dtype",
       .member = &Options::export_dtype,
       .help = "The type of the saved weights. Unset, the source's.",
       .choices = {"bfloat16", "float16", "float32"}},
      {.name = "cache_dir",
       .member = &Options::cache_dir,
       .help = "One folder for every cache, in place of the standard ones.",
       .is_path = true,
       .changes_result = false},
  };
}

Specs inspect_options() {
  return leaving_result_alone({
      {.name = "rows",
       .member = &Options::rows,
       .help = "Show these rows in full, by the numbers that notes give them: 17, or part-2.jsonl:17."},
  });
}

Specs bench_options() {
  return leaving_result_alone({
      {.name = "lengths",
       .member = &Options::lengths,
       .help = "A CSV file with each pair's token counts: prompt, chosen, rejected.",
       .is_path = true},
      {.name = "pairs", .member = &Options::pairs, .help = "Time only the first so many pairs.", .range = kCount},
  });
}

}  // namespace

const std::vector<OptionGroup>& option_groups() {
  static const std::vector<OptionGroup> groups = {
      {"Model", model_options()},
      {"Quantization", quantization_options()},
      {"LoRA", lora_options()},
      {"Reference", reference_options()},
      {"Data sets", dataset_options()},
      {"Feedback", feedback_options()},
      {"Data", data_options()},
      {"Scored tokens", scoring_options()},
      {"Objective", objective_options()},
      {"Steps", step_options()},
      {"Optimizer", optimizer_options()},
      {"Recipes", recipe_options()},
      {"Layout", layout_options()},
      {"Evaluation", leaving_result_alone(evaluation_options())},
      {"Checkpoints", checkpoint_options()},
      {"Output", output_options()},
      {"Logging", leaving_result_alone(logging_options())},
      {"Uploading", leaving_result_alone(upload_options())},
      {"Sampling", sampling_options()},
      {"Judging", judging_options()},
      {"For generate, pairs and compare", leaving_result_alone(prompt_options()), "generate, pairs and compare"},
      {"For bench", leaving_result_alone(sampling_bench_options()), "bench"},
      {"For sweep and job", sweep_options(), "sweep and job"},
      {"For plan and job", leaving_result_alone(hardware_options()), "plan and job"},
      {"For job", leaving_result_alone(job_options()), "job"},
      {"For export, pairs and compare",
       leaving_result_alone({{.name = "to", .member = &Options::to, .help = "Where to write.", .is_path = true}}),
       "export, pairs and compare"},
      {"For export", leaving_result_alone(export_options()), "export"},
      {"For inspect", inspect_options(), "inspect"},
      {"For bench and plan", bench_options(), "bench and plan"},
  };
  return groups;
}

const OptionSpec* find_option(std::string_view name) {
  for (const OptionGroup& group : option_groups()) {
    for (const OptionSpec& spec : group.options) {
      if (spec.name == name || (!spec.alias.empty() && spec.alias == name)) return &spec;
    }
  }
  return nullptr;
}

}  // namespace dpo
