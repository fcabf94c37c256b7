// DeepSpeed's and Accelerate's files, which say how a recipe was launched.

#include "src/config/recipes/launchers.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>

#include "src/config/recipes/shared_steps.hpp"

namespace dpo {
namespace {

constexpr KeyList kInertInDeepSpeed =
    "activation_checkpointing aio amp autotuning bf16.* bfloat16.* checkpoint comet comms_* monitor_config "
    "communication_data_type compile csv_monitor data_types disable_allgather dump_state elasticity flops_profiler "
    "fp16.* gradient_predivide_factor memory_breakdown optimizer.params.torch_adam prescale_gradients "
    "seq_parallel_communication_data_type sparse_gradients steps_per_print tensor_parallel tensorboard torch_autocast "
    "wall_clock_breakdown wandb zero_allow_untested_optimizer zero_force_ds_cpu_optimizer zero_optimization.*";
constexpr KeyList kInertInAccelerate =
    "command_file commands compute_environment debug deepspeed_config.* downcast_bf16 dynamo_backend dynamo_config "
    "enable_cpu_affinity fsdp_config.* gpu_ids ipex_config machine_rank main_process_ip main_process_port "
    "main_training_function mpirun_config num_cpu_threads_per_process num_machines rdzv_backend same_network tpu_*";

/// A file that TRL or ms-swift ships, and lets a name stand for.
struct Preset {
  std::string_view option;
  KeyList names;
  std::string_view text;
};

constexpr auto kPresets = std::to_array<Preset>({
    {"deepspeed", "zero0", "zero_optimization: {stage: 0}"},
    {"deepspeed", "zero1", "zero_optimization: {stage: 1}"},
    {"deepspeed", "zero2", "zero_optimization: {stage: 2}"},
    {"deepspeed", "zero3", "zero_optimization: {stage: 3}"},
    {"deepspeed", "zero2_offload", "zero_optimization: {stage: 2, offload_optimizer: {device: cpu}}"},
    {"deepspeed", "zero3_offload",
     "zero_optimization: {stage: 3, offload_optimizer: {device: cpu}, offload_param: {device: cpu}}"},
    {"accelerate_config", "single_gpu", "num_processes: 1"},
    {"accelerate_config", "multi_gpu", "{num_processes: 8, distributed_type: MULTI_GPU}"},
    {"accelerate_config", "fsdp1 fsdp2", "{num_processes: 8, distributed_type: FSDP}"},
    {"accelerate_config", "zero1",
     "{num_processes: 8, distributed_type: DEEPSPEED, deepspeed_config: {zero_stage: 1}}"},
    {"accelerate_config", "zero2",
     "{num_processes: 8, distributed_type: DEEPSPEED, deepspeed_config: {zero_stage: 2}}"},
    {"accelerate_config", "zero3",
     "{num_processes: 8, distributed_type: DEEPSPEED, deepspeed_config: {zero_stage: 3}}"},
});

/// One of the two files, whose keys go into a recipe.
class LauncherFile {
 public:
  LauncherFile(Recipe& recipe, const Setting& source) : recipe_(recipe), keys_(read(source), recipe.faults) {
    if (keys_.settings().empty()) refuse(source, "names a file that holds no settings. Check it, or leave this out");
  }

  void read_deepspeed(bool clips_at_one) {
    for (const char* block :
         {"zero_optimization", "zero_optimization.offload_optimizer", "zero_optimization.offload_param", "bf16",
          "bfloat16", "fp16", "optimizer", "optimizer.params", "scheduler", "scheduler.params"}) {
      keys_.flatten(block);
    }
    keys_.forbid(
        {"zero_optimization.zero_quantized_weights zero_optimization.zero_quantized_gradients "
         "zero_optimization.zero_quantized_nontrainable_weights zero_optimization.zenflow",
         "false", "weights and gradients travel as they are stored"});
    copy("zero_optimization.stage", "zero_stage");
    copy("zero_optimization.cpu_offload", "offload_optimizer");
    offload("zero_optimization.offload_optimizer.device", "offload_optimizer");
    offload("zero_optimization.offload_param.device", "offload_param");
    recipe_.assume("zero_stage=0 offload_optimizer=false offload_param=false");
    for (const std::string type : {"bf16", "bfloat16", "fp16"}) {
      const std::optional<Setting> enabled = fixed(type + ".enabled");
      const char* option = type == "fp16" ? "fp16" : "bf16";
      if (enabled && switch_in(*enabled) && !recipe_.has_flag(option)) recipe_.replace(option, {"true"}, *enabled);
    }
    copy("train_batch_size", "global_batch_size");
    copy("train_micro_batch_size_per_gpu", "per_device_train_batch_size");
    copy("gradient_accumulation_steps", "gradient_accumulation_steps");
    clipping("gradient_clipping", clips_at_one);
    optimizer();
    scheduler();
    recipe_.finish(keys_, kInertInDeepSpeed, "DeepSpeed");
  }

  /// Returns the count of processes. A DeepSpeed file that it names is left in the recipe.
  std::optional<Setting> read_accelerate(bool clips_at_one) {
    keys_.flatten("deepspeed_config");
    keys_.flatten("fsdp_config");
    const std::optional<Setting> kind = fixed("distributed_type");
    const std::string type = kind ? choice_in(*kind) : "no";
    if (type == "deepspeed") {
      deepspeed_block(clips_at_one);
    } else if (kind && type == "fsdp") {
      fsdp_block(*kind);
    } else if (kind && type.starts_with("multi_")) {
      if (!recipe_.find("deepspeed")) recipe_.assume("zero_stage=0");
    } else if (kind && type != "no" && type != "false") {
      refuse(*kind, fmt::format("{} is not supported. Use DEEPSPEED, FSDP or MULTI_GPU", in_quotes(text_in(*kind))));
    }
    if (const auto precision = fixed("mixed_precision")) {
      const std::string name = choice_in(*precision);
      if (!is_listed("bf16 fp16 no false", name)) refuse(*precision, "must be bf16, fp16 or no. Correct it");
      if (name.ends_with("16")) recipe_.assume(name + "=true");
    }
    if (const auto cpu = fixed("use_cpu"); cpu && switch_in(*cpu)) recipe_.set("device", {"cpu"}, *cpu);
    keys_.forbid({"megatron_lm_config parallelism_config", "", "ranks share the work by ZeRO"});
    keys_.forbid({"fp8_config", "", "the option fp8 has one recipe"});
    std::optional<Setting> processes = fixed("num_processes");
    recipe_.finish(keys_, kInertInAccelerate, "Accelerate");
    return processes;
  }

 private:
  /// The value is a path, a preset's name, or what the file would hold.
  static std::vector<Setting> read(const Setting& source) {
    if (source.shape == Setting::Shape::words && !text_in(source).starts_with('{')) {
      const std::string name = text_in(source);
      std::error_code unreadable;
      for (const Preset& preset : kPresets) {
        if (preset.option != source.name || !is_listed(preset.names, name)) continue;
        if (!std::filesystem::is_regular_file(name, unreadable)) return parse_settings(std::string(preset.text), name);
      }
      return read_settings(name);
    }
    std::vector<Setting> parts = parts_of(source);
    for (Setting& part : parts) {
      part.name = key_of(part, source);
      part.origin.clear();
      part.place += " (" + source.name + ")";
    }
    return parts;
  }

  /// Takes the key, and returns it unless it is `auto`.
  std::optional<Setting> fixed(std::string_view key) {
    std::optional<Setting> setting = keys_.take(key);
    return setting && lower_case(trimmed(setting->items.front())) != "auto" ? setting : std::nullopt;
  }

  void copy(std::string_view key, std::string_view option) {
    if (const auto setting = fixed(key)) recipe_.set(option, setting->items, *setting);
  }

  void offload(std::string_view key, std::string_view option) {
    const std::optional<Setting> device = fixed(key);
    if (!device) return;
    if (!is_listed("cpu nvme", choice_in(*device))) refuse(*device, "must be cpu, nvme or none. Correct it");
    if (choice_in(*device) == "nvme") recipe_.notes.push_back(device->name + ": nvme is taken as host memory.");
    recipe_.set(option, {"true"}, *device);
  }

  /// Bare Accelerate fills `auto` with 1, and leaves all clipping to DeepSpeed.
  void clipping(std::string_view key, bool clips_at_one) {
    std::optional<Setting> norm = keys_.find(key);
    if (!clips_at_one || !norm || recipe_.has_flag("max_grad_norm")) return copy(key, "max_grad_norm");
    if (!fixed(key)) norm->items = {"1"};
    recipe_.replace("max_grad_norm", norm->items, *norm);
  }

  void optimizer() {
    const std::optional<Setting> type = keys_.find("optimizer.type");
    if (!type) return;
    keys_.forbid({"optimizer.type", "adamw adam", "the optimizer is AdamW", "type=AdamW"});
    keys_.forbid({"optimizer.params.adam_w_mode optimizer.params.bias_correction", "true", "the optimizer is AdamW"});
    copy("optimizer.params.lr", "learning_rate");
    copy("optimizer.params.eps", "adam_epsilon");
    if (!keys_.find("optimizer.params.weight_decay")) recipe_.set("weight_decay", {"0"}, *type);
    copy("optimizer.params.weight_decay", "weight_decay");
    if (const auto betas = fixed("optimizer.params.betas")) read_betas(recipe_, *betas);
    if (recipe_.with("weight_decay").weight_decay > 0) {
      recipe_.notes.emplace_back(
          "weight_decay spares biases and norms here; DeepSpeed's own optimizer decays them too.");
    }
  }

  /// DeepSpeed's schedule takes the place of the recipe's.
  void scheduler() {
    const std::optional<Setting> type = fixed("scheduler.type");
    if (!type) return;
    const std::string name = text_in(*type);
    if (!is_listed("WarmupLR WarmupDecayLR WarmupCosineLR", name)) {
      refuse(*type, fmt::format("{} is not supported. Use WarmupLR, WarmupDecayLR or WarmupCosineLR", in_quotes(name)));
    }
    if (!keys_.find("scheduler.params.warmup_num_steps")) recipe_.set("warmup_steps", {"1000"}, *type);
    copy("scheduler.params.warmup_num_steps", "warmup_steps");
    copy("scheduler.params.warmup_max_lr", "learning_rate");
    copy("scheduler.params.total_num_steps", "max_steps");
    std::vector<std::string> kwargs;
    const auto pass = [&](const std::string& key, const std::string& as) {
      const std::optional<Setting> value = fixed("scheduler.params." + key);
      if (value && text_in(*value) != "log") kwargs.push_back(as + "=" + text_in(*value));
    };
    pass("warmup_type", "warmup_type");
    pass("warmup_min_lr", "min_lr");
    pass("warmup_min_ratio", "warmup_lr_rate");
    pass("cos_min_ratio", "min_lr_rate");
    if (recipe_.has_flag("lr_scheduler_type")) return;
    recipe_.replace("lr_scheduler_type", {name}, *type);
    recipe_.replace("lr_scheduler_kwargs", kwargs, *type);
  }

  void deepspeed_block(bool clips_at_one) {
    if (const auto file = fixed("deepspeed_config.deepspeed_config_file")) recipe_.set("deepspeed", file->items, *file);
    if (recipe_.find("deepspeed")) return;
    copy("deepspeed_config.zero_stage", "zero_stage");
    offload("deepspeed_config.offload_optimizer_device", "offload_optimizer");
    offload("deepspeed_config.offload_param_device", "offload_param");
    copy("deepspeed_config.gradient_accumulation_steps", "gradient_accumulation_steps");
    if (clips_at_one) keys_.assume("deepspeed_config.gradient_clipping=auto");
    clipping("deepspeed_config.gradient_clipping", clips_at_one);
    recipe_.assume("zero_stage=2 offload_optimizer=false offload_param=false");
  }

  void fsdp_block(const Setting& kind) {
    std::optional<Setting> strategy = fixed("fsdp_config.fsdp_sharding_strategy");
    if (!strategy) strategy = fixed("fsdp_config.fsdp_reshard_after_forward");
    const std::string name = strategy ? choice_in(*strategy) : "true";
    const char* stage = is_listed("true full_shard hybrid_shard 1 4", name)             ? "3"
                        : is_listed("false shard_grad_op hybrid_shard_zero2 2 5", name) ? "2"
                        : is_listed("no_shard 3", name)                                 ? "0"
                                                                                        : nullptr;
    if (stage == nullptr) refuse(strategy.value_or(kind), "is unknown. Use FULL_SHARD, SHARD_GRAD_OP or NO_SHARD");
    recipe_.set("zero_stage", {stage}, strategy.value_or(kind));
    if (const auto offloads = fixed("fsdp_config.fsdp_offload_params")) {
      for (const char* option : {"offload_param", "offload_optimizer"}) recipe_.set(option, offloads->items, *offloads);
    }
    if (const auto on = fixed("fsdp_config.fsdp_activation_checkpointing"); on && switch_in(*on)) {
      recipe_.assume("gradient_checkpointing=true");
    }
  }

  Recipe& recipe_;
  Recipe keys_;
};

}  // namespace

void refuse_launcher_file(const Clues& clues) {
  if (const Setting* clue = clues.first_of("zero_optimization train_micro_batch_size_per_gpu")) {
    refuse(*clue, "is a key of DeepSpeed. Give this file to --deepspeed, and the recipe to --config");
  }
  if (const Setting* clue = clues.first_of("distributed_type compute_environment")) {
    refuse(*clue, "is a key of Accelerate. Give this file to --accelerate_config, and the recipe to --config");
  }
}

std::int64_t gpus_per_row(const Recipe& recipe) {
  constexpr double kMostGpus = 1 << 20;
  std::int64_t gpus = 1;
  for (const KeyList synonyms :
       {"context_parallel_degree context_parallel_size cp_degree cp_size sequence_parallel_degree "
        "sequence_parallel_size",
        "pipeline_model_parallel_size",
        "deepspeed_autotp_size tensor_model_parallel_size tensor_parallel_degree tensor_parallel_size tp_size"}) {
    double ways = 1;
    for (const std::string_view key : names_in(synonyms)) {
      const std::optional<Setting> given = recipe.find(key);
      if (given && given->items.size() == 1) ways = std::max(ways, as_number(given->items[0]).value_or(1));
    }
    gpus *= static_cast<std::int64_t>(std::min(ways, kMostGpus));
  }
  return gpus;
}

void read_launcher_files(Recipe& recipe, bool clips_at_one) {
  std::optional<Setting> processes = recipe.take("num_processes");
  if (const auto file = recipe.take("accelerate_config")) {
    const std::optional<Setting> of_file = LauncherFile(recipe, *file).read_accelerate(clips_at_one);
    if (!processes) processes = of_file;
  }
  if (const auto file = recipe.take("deepspeed")) LauncherFile(recipe, *file).read_deepspeed(clips_at_one);
  if (!processes || recipe.find("global_batch_size")) return;
  const Options options = recipe.with("per_device_train_batch_size gradient_accumulation_steps");
  const auto share = static_cast<double>(options.per_device_train_batch_size * options.gradient_accumulation_steps);
  const double shares = std::ceil(number_in(*processes) / static_cast<double>(recipe.gpus_per_row));
  recipe.set("global_batch_size", {fmt::format("{}", shares * share)}, *processes);
}

}  // namespace dpo
