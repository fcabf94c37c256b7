#include "src/config/foreign_keys.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "kernels/errors.hpp"
#include "src/config/option_table.hpp"
#include "src/config/words.hpp"

namespace dpo {
namespace {

// clang-format off
constexpr auto kInertKeys = std::to_array<std::string_view>({
    "accelerator_config", "attn_implementation", "auto_find_batch_size", "average_tokens_across_devices",
    "batch_eval_metrics", "bf16_full_eval", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "dataloader_in_order",
    "dataloader_multiprocessing_context", "dataloader_num_workers", "dataloader_persistent_workers",
    "dataloader_pin_memory", "dataloader_prefetch_factor", "dataset_num_proc", "dataset_streaming", "ddp_backend",
    "ddp_broadcast_buffers", "ddp_bucket_cap_mb", "ddp_find_unused_parameters", "ddp_static_graph", "ddp_timeout",
    "debug", "disable_tqdm", "dispatch_batches", "do_eval", "do_predict", "do_train", "enable_jit_checkpoint",
    "eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object", "fp16_backend", "fp16_full_eval",
    "fp16_opt_level", "fsdp", "fsdp_config", "fsdp_min_num_params", "fsdp_transformer_layer_cls_to_wrap",
    "full_determinism", "generate_during_eval", "gradient_checkpointing_kwargs", "half_precision_backend",
    "hub_always_push", "hub_model_id", "hub_private_repo", "hub_revision", "hub_strategy", "hub_token",
    "ignore_bias_buffers", "ignore_data_skip", "include_for_metrics", "include_inputs_for_metrics",
    "include_num_input_tokens_seen", "include_tokens_per_second", "jit_mode_eval", "label_names", "length_column_name",
    "liger_kernel_config", "llm_int8_threshold", "local_rank", "log_level", "log_level_replica", "log_on_each_node",
    "logging_nan_inf_filter", "low_cpu_mem_usage", "pad_to_multiple_of", "pad_token", "padding_free",
    "parallelism_config", "past_index", "per_device_eval_batch_size", "precompute_ref_batch_size",
    "prediction_loss_only", "preprocessing_num_workers", "project", "push_to_hub", "push_to_hub_model_id",
    "push_to_hub_organization", "push_to_hub_token", "ray_scope", "remove_unused_columns",
    "restore_callback_states_from_checkpoint", "router_aux_loss_coef", "run_name", "save_on_each_node",
    "save_safetensors", "skip_memory_metrics", "tf32", "torch_compile", "torch_compile_backend", "torch_compile_mode",
    "torch_empty_cache_steps", "torchdynamo", "tpu_num_cores", "trackio_bucket_id", "trackio_space_id",
    "trackio_static_space_id", "trust_remote_code", "use_cache", "use_flash_attention_2", "use_ipex",
    "use_legacy_prediction_loop", "use_liger_kernel", "use_liger_loss", "use_logits_to_keep",
});
// clang-format on

bool is_harmless(const UnsupportedKey& key, const Setting& setting) {
  if (setting.items.empty()) return true;
  if (setting.items.size() > 1 || setting.shape != Setting::Shape::words) return false;
  const std::string word = lower_case(trimmed(setting.items.front()));
  return means_unset(word) || std::any_of(key.harmless.begin(), key.harmless.end(), [&](std::string_view value) {
           return word == value || (as_boolean(value).has_value() && as_boolean(word) == as_boolean(value)) ||
                  (as_number(value).has_value() && as_number(word) == as_number(value));
         });
}

}  // namespace

std::span<const std::string_view> inert_keys() { return kInertKeys; }

std::span<const UnsupportedKey> unsupported_keys() {
  constexpr std::string_view kAdamW = "Remove it: the optimizer is AdamW, with float32 state";
  constexpr std::string_view kLoraOnly = "Remove it: only plain LoRA and lora_modules_to_save are trained";
  constexpr std::string_view kOrder = "Remove it: pairs come in a seeded order, or in file order with shuffle: false";
  constexpr std::string_view kLoading = "Use dtype, model_revision, load_in_4bit, load_in_8bit and ref_quantization";
  static const std::vector<UnsupportedKey> keys = {
      {"optim",
       {"adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu_fused", "adamw_apex_fused", "adamw",
        "adamw_hf", "paged_adamw_32bit"},
       "Use adamw_torch; if its state does not fit, add offload_optimizer: true"},
      {"optim_args", {}, kAdamW},
      {"optim_target_modules", {}, kAdamW},
      {"adafactor", {"false"}, kAdamW},
      {"use_cpu", {"false"}, "Use device: cpu"},
      {"no_cuda", {"false"}, "Use device: cpu"},
      {"split_batches", {"false"}, "Use global_batch_size"},
      {"env", {}, "Export the variables before the command"},
      {"model_init_kwargs", {}, kLoading},
      {"ref_model_init_kwargs", {}, kLoading},
      {"llm_int8_skip_modules", {}, "Remove it: every linear layer but the head is quantized"},
      {"use_dora", {"false"}, kLoraOnly},
      {"lora_target_parameters", {}, kLoraOnly},
      {"lora_task_type", {"causal_lm"}, "Use CAUSAL_LM"},
      {"dataloader_drop_last", {"false"}, "Remove it: a short last step is trained, and divides by its own count"},
      {"train_sampling_strategy", {"random"}, kOrder},
      {"group_by_length", {"false"}, kOrder},
      {"reference_free", {"false"}, "Use loss_type: simpo or orpo to train without a reference"},
      {"label_smoothing_factor", {"0"}, "Use label_smoothing, with loss_type: robust"},
      {"neftune_noise_alpha", {"0"}, "Remove it: no noise is added to the embeddings"},
  };
  return keys;
}

std::vector<std::string_view> foreign_key_names() {
  std::vector<std::string_view> names(kInertKeys.begin(), kInertKeys.end());
  for (const UnsupportedKey& key : unsupported_keys()) names.push_back(key.name);
  return names;
}

void refuse_unless_harmless(const UnsupportedKey& key, const Setting& setting) {
  if (is_harmless(key, setting)) return;
  const bool is_scalar = setting.shape == Setting::Shape::words && setting.items.size() == 1;
  throw InputError(fmt::format("{}: {}{} is not supported, and ignoring it would change the run. {}.", setting.place,
                               setting.spelling(), is_scalar ? " " + in_quotes(setting.items.front()) : "",
                               key.remedy));
}

bool accept_foreign_key(const Setting& setting) {
  for (const UnsupportedKey& key : unsupported_keys()) {
    if (key.name != setting.name) continue;
    refuse_unless_harmless(key, setting);
    return true;
  }
  if (std::find(kInertKeys.begin(), kInertKeys.end(), setting.name) == kInertKeys.end()) return false;
  for (const std::string& entry : setting.shape == Setting::Shape::map ? setting.items : std::vector<std::string>()) {
    const OptionSpec* spec = find_option(entry.substr(0, entry.find('=')));
    if (spec == nullptr || !spec->changes_result) continue;
    throw InputError(
        fmt::format("{}: {} is indented under {}, which has no effect here. Remove its indentation, or the line.",
                    setting.place, spec->name, setting.spelling()));
  }
  return true;
}

}  // namespace dpo
