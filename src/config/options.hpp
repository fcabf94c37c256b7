#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dpo {

/// The keys of `lr_scheduler_kwargs`. Each schedule takes some of them, and has its own defaults.
struct SchedulerKwargs {
  std::optional<double> num_cycles;
  std::optional<double> power;
  std::optional<double> lr_end;
  std::optional<double> timescale;
  std::optional<double> min_lr;
  std::optional<double> min_lr_rate;
  std::optional<double> warmup_lr_rate;
  std::optional<double> min_lr_ratio;
  std::optional<double> num_decay_steps;
  std::optional<double> num_stable_steps;
  std::string warmup_type;
  std::string decay_type;

  bool operator==(const SchedulerKwargs&) const = default;
};

/// For each part of a pair, such as `prompt`, the column that holds it.
using ColumnMap = std::map<std::string, std::string>;

/// One data set of a mixture. The members up to `fraction` are TRL's.
struct DatasetEntry {
  std::string path;  ///< what `dataset_name` could be
  std::string name;  ///< the configuration
  std::string data_dir;
  std::vector<std::string> data_files;
  std::string split;                 ///< Empty for `train`, or `test` in `eval_datasets`. May have a slice.
  std::vector<std::string> columns;  ///< the only ones to read; empty for all
  std::optional<double> fraction;    ///< its share of the mixture
  std::string revision;
  ColumnMap column_map;               ///< `columns`, where that is written as a map
  std::optional<double> weight;       ///< the share of its own rows to take; above 1, rows repeat
  std::optional<std::int64_t> count;  ///< the rows to take; above its size, rows repeat
  bool shuffle = false;               ///< take a seeded sample, not the first rows

  bool operator==(const DatasetEntry&) const = default;
};

/// Every option, under the name of its YAML key and flag. An empty optional is `auto` or "not set".
/// The table in this room gives each one's meaning and limits.
struct Options {
  // Model
  std::string model_name_or_path;
  std::string model_revision = "main";
  std::string tokenizer_name_or_path;
  std::string ref_model_name_or_path;
  std::string ref_quantization = "same";
  std::string dtype = "float32";
  bool bf16 = true;
  bool fp16 = false;
  bool fp8 = false;
  bool random_weights = false;

  // Quantization
  bool load_in_4bit = false;
  bool load_in_8bit = false;
  std::string bnb_4bit_quant_type = "nf4";
  bool use_bnb_nested_quant = false;

  // LoRA
  bool use_peft = false;
  std::int64_t lora_r = 16;
  double lora_alpha = 32;
  double lora_dropout = 0.05;
  std::vector<std::string> lora_target_modules;
  std::vector<std::string> lora_modules_to_save;
  bool use_rslora = false;
  bool disable_dropout = true;
  std::string adapter_name_or_path;

  // Data
  std::string dataset_name;
  std::string dataset_config;
  std::string dataset_revision = "main";
  std::string data_dir;
  std::vector<std::string> data_files;  ///< Patterns, each of which may start with a split and "=".
  std::string dataset_train_split = "train";
  std::string dataset_dir;
  std::vector<DatasetEntry> datasets;
  std::optional<std::int64_t> max_samples;
  std::optional<double> test_split_size;
  bool shuffle_before_split = false;
  std::optional<std::int64_t> dataset_seed;
  std::string eval_dataset_name;
  std::vector<DatasetEntry> eval_datasets;
  std::string dataset_test_split = "test";
  ColumnMap columns;
  std::string prompt_format;
  std::optional<bool> apply_chat_template;
  std::string chat_template;
  bool add_bos = false;
  bool auto_insert_empty_system_msg = false;
  std::string template_date;
  std::optional<std::int64_t> max_length = 1024;
  std::optional<std::int64_t> max_prompt_length;
  std::optional<std::int64_t> max_completion_length;
  std::string truncation_mode = "keep_start";
  std::string token_boundary = "lossless";
  bool shuffle = true;
  std::int64_t seed = 42;
  std::optional<std::int64_t> data_seed;

  // Objective
  std::vector<std::string> loss_type = {"sigmoid"};
  std::vector<double> loss_weights;  ///< Empty, for 1 each, or one for each of `loss_type`.
  double beta = 0.1;
  double label_smoothing = 0;
  bool smooth_sigmoid = false;
  double pref_ftx = 0;
  double simpo_gamma = 0.5;
  std::string f_divergence_type = "reverse_kl";
  double f_alpha_divergence_coef = 0.5;
  std::optional<double> ld_alpha;
  bool use_weighting = false;
  double discopop_tau = 0.05;
  bool sync_ref_model = false;
  double ref_model_mixup_alpha = 0.6;
  std::int64_t ref_model_sync_steps = 512;

  // Steps
  std::int64_t per_device_train_batch_size = 8;
  std::int64_t gradient_accumulation_steps = 1;
  std::optional<std::int64_t> global_batch_size;
  double num_train_epochs = 3;
  std::int64_t max_steps = -1;

  // Optimizer
  double learning_rate = 1e-6;
  std::string lr_scheduler_type = "linear";
  SchedulerKwargs lr_scheduler_kwargs;
  double warmup_steps = 0;
  std::optional<double> warmup_ratio;
  std::string warmup_rounding = "up";
  double weight_decay = 0;
  double adam_beta1 = 0.9;
  double adam_beta2 = 0.999;
  double adam_epsilon = 1e-8;
  double max_grad_norm = 1;

  // Layout
  std::string device = "auto";
  std::optional<std::int64_t> zero_stage;
  std::optional<bool> offload_optimizer;
  std::optional<bool> offload_param;
  std::optional<bool> activation_offloading;
  std::optional<bool> gradient_checkpointing;
  std::optional<bool> precompute_ref_log_probs;
  std::optional<double> gpu_memory_gib;
  std::optional<double> host_memory_gib;
  std::optional<std::int64_t> wave_tokens;
  bool share_gpus = false;

  // Checkpoints
  std::string save_strategy = "steps";
  double save_steps = 500;
  std::optional<double> save_minutes;
  std::optional<std::int64_t> save_total_limit;
  bool save_only_model = false;
  std::string resume_from_checkpoint;
  std::string max_time;  ///< as as_duration() reads it
  std::optional<std::int64_t> stop_after_steps;
  double watchdog_seconds = 60;
  bool load_best_model_at_end = false;
  std::string metric_for_best_model = "loss";
  std::optional<bool> greater_is_better;

  // Output
  std::string output_dir = "trainer_output";
  bool overwrite_output_dir = false;
  std::string export_dtype;
  std::string cache_dir;
  std::string logging_strategy = "steps";
  double logging_steps = 10;
  bool logging_first_step = false;
  std::vector<std::string> report_to;
  std::string logging_dir;
  std::string eval_strategy = "no";
  std::optional<double> eval_steps;
  double eval_delay = 0;
  bool eval_on_start = false;
  bool json = false;

  // plan and job
  std::optional<std::int64_t> nodes;
  std::optional<std::int64_t> gpus_per_node;
  std::optional<std::int64_t> cpus_per_task;

  // job
  std::string time = "24:00:00";
  std::string account;
  std::string partition;
  std::string setup;
  std::vector<std::string> directives;
  std::string launcher;
  std::string job_template;

  // export
  std::string to;
  bool merge = false;
  bool as_qwen2 = false;
  bool original_base = false;

  // bench
  std::string lengths;
  std::optional<std::int64_t> pairs;

  // Recipes. Once translated, these hold `trl` and no files, so that run.yaml is not translated again.
  std::string recipe_format = "auto";
  std::string deepspeed;
  std::string accelerate_config;
  /// How other tools' keys became these options, a line each. Not an option itself.
  std::vector<std::string> translation;

  /// The file that `--config` named, if any. Not an option itself.
  std::string config;

  bool operator==(const Options&) const = default;
};

inline bool uses_lora(const Options& options) { return options.use_peft || !options.adapter_name_or_path.empty(); }

inline bool has_training_set(const Options& options) {
  return !options.dataset_name.empty() || !options.datasets.empty() || !options.data_files.empty();
}

/// Whether there are pairs to evaluate on: a set of their own, a held-out share, or a split of `dataset_name`.
/// Reads no file, so every rank gets the same answer.
bool has_evaluation_set(const Options& options);

inline bool reports_to_tensorboard(const Options& options) {
  return std::ranges::any_of(options.report_to, [](const auto& to) { return to == "tensorboard" || to == "all"; });
}

/// Whether `loss_type` has any of `names`.
inline bool has_loss(const Options& options, std::initializer_list<std::string_view> names) {
  return std::find_first_of(options.loss_type.begin(), options.loss_type.end(), names.begin(), names.end()) !=
         options.loss_type.end();
}

/// Whether the run compares the policy with a reference. SimPO and ORPO, alone or beside `sft`, do not.
inline bool uses_reference(const Options& options) {
  const auto compares = [](const std::string& loss) { return loss != "simpo" && loss != "orpo" && loss != "sft"; };
  return !has_loss(options, {"simpo", "orpo"}) ||
         std::any_of(options.loss_type.begin(), options.loss_type.end(), compares);
}

}  // namespace dpo
