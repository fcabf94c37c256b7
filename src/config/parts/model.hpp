#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace dpo {

/// Which weights, in which formats, and what of them is trained.
struct ModelOptions {
  std::string model_name_or_path;
  std::string model_revision = "main";
  std::string tokenizer_name_or_path;
  std::string ref_model_name_or_path;
  std::string ref_quantization = "same";
  std::string dtype = "float32";
  bool bf16 = true;
  bool fp16 = false;
  std::string fp8 = "false";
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
  std::vector<std::string> lora_target_parameters;
  std::vector<std::string> lora_modules_to_save;
  bool use_rslora = false;
  bool use_dora = false;
  std::optional<double> loraplus_lr_ratio;
  bool disable_dropout = true;
  std::string adapter_name_or_path;

  bool operator==(const ModelOptions&) const = default;
};

inline bool uses_lora(const ModelOptions& options) { return options.use_peft || !options.adapter_name_or_path.empty(); }

}  // namespace dpo
