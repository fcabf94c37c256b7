#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "src/config/dataset_options.hpp"
#include "src/config/recipes/dialect.hpp"
#include "src/config/words.hpp"

namespace dpo {
namespace {

void read_lora_targets(Recipe& recipe, std::string_view key, std::string_view copies_key) {
  if (const auto copies = recipe.take(copies_key)) recipe.set("lora_modules_to_save", words_in(*copies), *copies);
  const std::optional<Setting> targets = recipe.take(key);
  if (targets && words_in(*targets) != std::vector<std::string>{"all"}) {
    recipe.set("lora_target_modules", words_in(*targets), *targets);
  }
  recipe.assume({{"lora_target_modules", "all-linear"}});
}

/// There, the reference is the base with its adapter switched off, even one that training started from.
void read_adapter(Recipe& recipe) {
  const std::optional<Setting> adapter = recipe.find("adapter_name_or_path");
  if (!adapter) return recipe.ignore("create_new_adapter");
  if (words_in(*adapter).size() > 1) refuse(*adapter, "names several adapters. Merge all but the last into the model");
  recipe.forbid("create_new_adapter", "false", "Name the adapter as model_name_or_path, which merges it");
  const std::optional<Setting> model = recipe.find("model_name_or_path");
  if (model && !recipe.find("ref_model_name_or_path") && uses_reference(recipe.with("loss_type"))) {
    recipe.set("ref_model_name_or_path", model->items, *adapter);
  }
}

void read_tuning(Recipe& recipe) {
  if (const auto kind = recipe.take("finetuning_type")) {
    if (!is_listed("lora full", choice_in(*kind))) {
      refuse(*kind, fmt::format("{} is not supported. Use lora or full", in_quotes(text_in(*kind))));
    }
    recipe.set("use_peft", {choice_in(*kind) == "lora" ? "true" : "false"}, *kind);
  }
  recipe.assume({{"use_peft", "true"}});
  read_lora_targets(recipe, "lora_target", "additional_target");
  if (!recipe.find("lora_alpha")) recipe.take("lora_alpha");
  recipe.assume({{"lora_r", "8"}, {"lora_dropout", "0"}});
  recipe.assume({{"lora_alpha", std::to_string(2 * recipe.with("lora_r").lora_r)}});
  if (const auto off = recipe.take("disable_gradient_checkpointing"); off && switch_in(*off)) {
    if (!recipe.has_flag("gradient_checkpointing")) recipe.replace("gradient_checkpointing", {"false"}, *off);
  }
}

bool is_four_bit(const Setting& bits) {
  if (number_in(bits) != 4 && number_in(bits) != 8) refuse(bits, "must be 4 or 8, as for bitsandbytes. Correct it");
  return number_in(bits) == 4;
}

void read_quantization(Recipe& recipe) {
  if (const auto bits = recipe.take("quantization_bit")) {
    recipe.set(is_four_bit(*bits) ? "load_in_4bit" : "load_in_8bit", {"true"}, *bits);
    if (is_four_bit(*bits)) recipe.assume({{"use_bnb_nested_quant", "true"}});
  }
  const std::optional<Setting> bits = recipe.take("ref_model_quantization_bit");
  if (recipe.find("ref_model_name_or_path")) {
    if (bits) recipe.set("ref_quantization", {is_four_bit(*bits) ? "nf4" : "int8"}, *bits);
    recipe.assume({{"ref_quantization", "none"}});
  } else if (bits) {
    recipe.notes.push_back(
        fmt::format("ref_model_quantization_bit has no effect without ref_model, as in LLaMA-Factory. To quantize a "
                    "copy of the policy, set ref_quantization: {}.",
                    is_four_bit(*bits) ? "nf4" : "int8"));
  }
}

void read_template(Recipe& recipe) {
  if (recipe.find("chat_template") || !recipe.find("template")) {
    if (!recipe.has_flag("chat_template")) {
      recipe.forbid("default_system", "", "Set template too, or give the rows a system column");
    }
    return recipe.ignore("template default_system enable_thinking preserve_thinking");
  }
  TemplateChoices choices;
  for (const Setting& setting : recipe.settings()) {  // an empty text, unlike null, means no system message
    if (setting.name == "default_system" && setting.items.size() == 1) choices.default_system = setting.items.front();
  }
  recipe.take("default_system");
  if (const auto thinks = recipe.take("enable_thinking")) choices.enable_thinking = switch_in(*thinks);
  if (const auto keeps = recipe.take("preserve_thinking")) choices.preserve_thinking = switch_in(*keeps);
  if (const auto name = recipe.take("template")) {
    recipe.set("chat_template", {llama_factory_template(*name, choices)}, *name);
  }
}

/// `dataset` names entries of dataset_info.json, but a flag may put a file, a folder or a Hub name in its place.
void read_data(Recipe& recipe) {
  const std::optional<Setting> flag = recipe.has_flag("dataset_name") ? recipe.find("dataset_name") : std::nullopt;
  const std::string name = flag ? text_in(*flag) : "";
  std::error_code unreadable;
  const bool is_entry =
      flag && !names_files(name) && name.find('/') == std::string::npos && !std::filesystem::exists(name, unreadable);
  const bool reads_entries = is_entry || !has_flagged_data(recipe);
  for (const std::string key : {"dataset", "eval_dataset"}) {
    const std::optional<Setting> names = recipe.take(key);
    if (!names) continue;
    if (reads_entries || is_flag(*names)) {
      recipe.set(key + "_name", {fmt::format("{}", fmt::join(words_in(*names), ","))}, *names);
    } else {
      recipe.notes.push_back(fmt::format("the flag's data replaces {}.", key));
    }
  }
  if (reads_entries) return recipe.assume({{"dataset_dir", "data"}});
  recipe.drop_from_file("dataset_dir");
}

/// Version 1 keeps a map of data sets in a YAML file.
void read_v1_data(Recipe& recipe, std::string_view key, const std::string& prefix) {
  const std::optional<Setting> data = recipe.take(key);
  if (!data || (!is_flag(*data) && has_flagged_data(recipe))) return;
  if (!text_in(*data).ends_with(".yaml")) return recipe.set(prefix + "dataset_name", data->items, *data);
  std::vector<std::string> entries;
  for (const Setting& entry : read_settings(text_in(*data))) {
    Recipe keys(parts_of(entry));
    const auto text = [&](const char* name) {
      const std::optional<Setting> part = keys.find(entry.name + "." + name);
      return part ? text_in(*part) : "";
    };
    entries.push_back(dataset_entry({{"path", text("path")},
                                     {"split", text("split").empty() ? "train" : text("split")},
                                     {"count", text("size")},
                                     {"weight", text("weight")}}));
  }
  recipe.set(prefix + "datasets", entries, *data);
}

std::string read_v1(Recipe& recipe) {
  recipe.rename("model", "model_name_or_path");
  recipe.rename("micro_batch_size", "per_device_train_batch_size");
  recipe.rename("custom_chat_template", "chat_template");
  recipe.rename("enable_activation_checkpointing", "gradient_checkpointing");
  read_v1_data(recipe, "train_dataset", "");
  read_v1_data(recipe, "eval_dataset", "eval_");
  if (recipe.find("peft_config")) {
    recipe.flatten("peft_config");
    recipe.forbid("peft_config.name", "lora", "Use lora, or leave peft_config out to train all weights");
    recipe.rename("peft_config.r", "lora_r");
    for (const std::string key : {"lora_alpha", "lora_dropout", "use_rslora", "use_dora", "adapter_name_or_path"}) {
      recipe.rename("peft_config." + key, key);
    }
    read_lora_targets(recipe, "peft_config.target_modules", "peft_config.modules_to_save");
    recipe.assume({{"use_peft", "true"}, {"lora_r", "8"}, {"lora_alpha", "16"}, {"disable_dropout", "false"}});
    read_adapter(recipe);
  }
  recipe.take("peft_config");
  recipe.assume({{"per_device_train_batch_size", "1"},
                 {"learning_rate", "1e-4"},
                 {"lr_scheduler_type", "constant"},
                 {"weight_decay", "0.01"}});
  return "LLaMA-Factory's v1 launcher, of August 2026";
}

std::string read_llama_factory(Recipe& recipe) {
  if (const auto stage = recipe.take("stage"); stage && choice_in(*stage) != "dpo") {
    refuse(*stage, fmt::format("is {}, and only preference training is done here. Use a recipe with stage: dpo",
                               in_quotes(text_in(*stage))));
  }
  if (recipe.drop_from_file("max_length")) recipe.ignored.emplace_back("max_length");  // of generated text
  recipe.rename("cutoff_len", "max_length");
  if (const auto loss = recipe.find("loss_type"); loss && loss->items == std::vector<std::string>{"kto_pair"}) {
    refuse(*loss, "kto_pair has left TRL, and is not here. Its successor is apo_zero");
  }
  refuse_one_sided_ld_alpha(recipe, "LLaMA-Factory");
  recipe.assume({{"max_length", "2048"}, {"apply_chat_template", "true"}, {"smooth_sigmoid", "true"}});
  if (recipe.find("model") || recipe.find("train_dataset")) return read_v1(recipe);

  read_tuning(recipe);
  read_quantization(recipe);
  read_adapter(recipe);
  read_template(recipe);
  read_data(recipe);
  if (const auto ordered = recipe.take("disable_shuffling")) {
    recipe.set("shuffle", {switch_in(*ordered) ? "false" : "true"}, *ordered);
  }
  recipe.assume({{"truncation_mode", "proportional"}, {"learning_rate", "5e-5"}});
  return "LLaMA-Factory 0.9";
}

}  // namespace

const Dialect& llama_factory() {
  static const Dialect dialect{
      .format = "llama-factory",
      .tool = "LLaMA-Factory",
      .renamed =
          "double_quantization use_bnb_nested_quant dpo_beta beta "
          "dpo_label_smoothing label_smoothing dpo_loss loss_type lora_rank lora_r pref_beta beta "
          "pref_loss loss_type quantization_type bnb_4bit_quant_type ref_model ref_model_name_or_path "
          "val_size test_split_size",
      .translated =
          "additional_target create_new_adapter custom_chat_template cutoff_len dataset default_system "
          "disable_gradient_checkpointing disable_shuffling enable_activation_checkpointing enable_thinking "
          "eval_dataset finetuning_type lora_target micro_batch_size model peft_config preserve_thinking "
          "quantization_bit ref_model_quantization_bit stage template train_dataset",
      .inert =
          "apollo_* asft_alpha audio_sampling_rate badam_* batching_* buffer_size cache_path compute_accuracy "
          "cp_mode cp_size crop_to_patches data_shared_file_system dist_config dist_timeout do_sample dp_size "
          "eaft_alpha enable_liger_kernel enable_torch_profiler eval_num_beams eval_on_each_dataset export_* "
          "flash_attn freeze_* galore_* generation_* hf_hub_token image_* include_effective_tokens_per_second "
          "infer_* init_special_tokens kernel_config kto_* length_penalty lora_bf16_mode loraplus_lr_embedding "
          "mask_history master_addr master_port max_new_tokens media_dir moe_aux_loss_coef mp_* ms_hub_token "
          "neat_packing num_beams offload_folder oft_* om_hub_token overwrite_cache packing pissa_convert "
          "pissa_iter plot_loss ppo_* predict_with_generate preprocessing_batch_size print_param_status "
          "profile_modules profiler_* pure_bf16 quantization_device_map ray_* repetition_penalty reward_model* "
          "sample_backend save_ckpt_as_hf sglang_* skip_special_tokens sortish_sampler streaming swanlab_* "
          "temperature top_k top_p train_on_prompt upcast_layernorm upcast_lmhead_output use_fast_tokenizer "
          "use_kv_cache use_reentrant_gc use_swanlab use_unsloth use_unsloth_gc use_v1_kernels video_* vllm_*",
      .refused = {{"use_galore use_apollo use_badam use_adam_mini use_muon optim_config loraplus_lr_ratio", "false",
                   "Remove it: the optimizer is AdamW with one rate; if it does not fit, add offload_optimizer: true"},
                  {"lr_scheduler_config", "", "Use lr_scheduler_type and warmup_ratio"},
                  {"pissa_init use_llama_pro shift_attn mixture_of_depths use_dft_loss use_asft_loss use_eaft_loss",
                   "false", "Remove it: the model's own layers are trained, in full or with plain LoRA"},
                  {"use_mca use_megatron_bridge use_hyper_parallel use_kt", "false", "Use zero_stage and the offloads"},
                  {"pref_bco_weight", "0", "Use loss_type: [sigmoid, bco_pair], which keeps no running mean"},
                  {"quantization_method", "bnb bitsandbytes", "Use bnb"},
                  {"quant_config", "", "Use load_in_4bit or load_in_8bit"},
                  {"resize_vocab split_special_tokens add_tokens add_special_tokens new_special_tokens "
                   "new_special_tokens_config",
                   "false", "Change the tokenizer and the embeddings before training"},
                  {"rope_scaling", "", "Set rope_scaling in the model's config.json"},
                  {"train_from_scratch init_config", "false", "Use random_weights: true"},
                  {"model_class", "llm", "Use a causal language model"},
                  {"adapter_folder", "", "Name that folder in adapter_name_or_path"},
                  {"ref_model_adapters", "", "Merge the adapter, and name the result as ref_model"},
                  {"mix_strategy interleave_probs", "concat", "Give each data set a weight under datasets"},
                  {"split", "train", "Set split in the data set's entry of dataset_info.json"},
                  {"tokenized_path", "", "Remove it: tokens are cached by themselves, under cache_dir"},
                  {"tool_format", "", "Give a Jinja file as chat_template"},
                  {"ignore_pad_token_for_loss", "true", "Remove it: there is no padding"},
                  {"save_epochs", "", "Use save_strategy: epoch"},
                  {"early_stopping_steps", "", "Use load_best_model_at_end: true"}},
      .read = read_llama_factory};
  return dialect;
}

}  // namespace dpo
