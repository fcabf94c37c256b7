#include "src/model/architecture.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "kernels/errors.hpp"
#include "src/model/config_file.hpp"
#include "src/model/families.hpp"
#include "src/model/rope_scaling.hpp"

namespace dpo {
namespace {

constexpr std::int64_t kMostLayers = 4096;
constexpr std::int64_t kMostHeads = 4096;
constexpr std::int64_t kWidestHead = 4096;
constexpr std::int64_t kWidest = 1 << 24;
constexpr std::int64_t kLongest = (1LL << 31) - 1;

bool has_experts(const ConfigFile& config) {
  return config.is_set("num_local_experts") || config.is_set("num_experts") || config.is_set("n_routed_experts");
}

bool has_vision(const ConfigFile& config) { return config.is_set("vision_config") || config.is_set("visual"); }

void refuse_soft_capping(const ConfigFile& config) {
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (config.is_set(key)) {
      config.refuse(key, fmt::format("and soft-capping (in this {} model) is not supported. Use a model without it, "
                                     "such as Gemma 3's text models.",
                                     config.text("model_type").value_or("")));
    }
  }
}

const Family& find_family(const ConfigFile& config) {
  const std::string model_type = config.text("model_type").value_or("");
  if (has_vision(config)) {
    config.refuse("model_type",
                  "with a vision tower, which is not supported. Save its language model alone with Transformers (for "
                  "Gemma 3, as Gemma3ForCausalLM), and train that.");
  }
  refuse_soft_capping(config);
  std::string names;
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type && !has_experts(config)) return family;
    names += fmt::format("{}{}", names.empty() ? "" : ", ", family.model_type);
  }
  const char* cause = has_experts(config)  ? "with a mixture of experts, which is not supported"
                      : model_type.empty() ? "so the family is unknown"
                                           : "a family that is not supported";
  config.refuse("model_type", fmt::format("{}. Use a model of one of these types: {}.", cause, names));
}

void refuse_other_computations(const ConfigFile& config, const Family& family) {
  const std::string own = family.gelu_gate ? "gelu_pytorch_tanh" : "silu";
  const std::string activation = config.text(family.keys.activation).value_or(own);
  if (activation != own && activation != (family.gelu_gate ? "gelu_new" : "swish")) {
    config.refuse(family.keys.activation,
                  fmt::format("an activation that is not supported. Use a model with {}.", own));
  }
  if (config.is_set("use_bidirectional_attention")) {
    config.refuse("use_bidirectional_attention", "and DPO needs causal attention. Use a causal language model.");
  }
  if (!config.flag("scale_attn_weights").value_or(true)) {
    config.refuse("scale_attn_weights", "and unscaled attention is not supported. Use a model that scales it.");
  }
  if (!config.flag("is_causal").value_or(true)) {
    config.refuse("is_causal", "and DPO needs causal attention. Use a causal language model.");
  }
  if (config.is_set("per_layer_config")) {
    config.refuse("per_layer_config", "and layers that differ are not supported. Use a model whose layers are alike.");
  }
  for (const std::string& name : config.texts("architectures")) {
    if (name.ends_with("Classification") || name.ends_with("QuestionAnswering") || name.ends_with("RewardModel")) {
      config.refuse("architectures", "which has no language-model head. Use a causal language model.");
    }
  }
}

void read_sizes(const ConfigFile& config, const Family& family, Architecture& model) {
  model.vocabulary = config.integer("vocab_size", 1, kWidest).value_or(family.vocabulary);
  model.width = config.integer("hidden_size", 1, kWidest).value_or(family.width);
  model.mlp_width = config.integer("intermediate_size", 2, kWidest).value_or(family.mlp_width);
  if (family.counts_gate_and_up) model.mlp_width /= 2;
  model.layers = config.integer("num_hidden_layers", 1, kMostLayers).value_or(family.layers);
  model.heads = config.integer("num_attention_heads", 1, kMostHeads).value_or(family.heads);

  // An absent key means the family's default, but null means one for each query head.
  const bool own_default = family.kv_heads != 0 && !config.contains(family.keys.kv_heads);
  model.kv_heads =
      config.integer(family.keys.kv_heads, 1, kMostHeads).value_or(own_default ? family.kv_heads : model.heads);
  if (model.heads % model.kv_heads != 0) {
    config.refuse(family.keys.kv_heads,
                  fmt::format("and must divide the {} attention heads. Correct the file.", model.heads));
  }

  model.head_width = config.integer(family.keys.head_width, 1, kWidestHead)
                         .value_or(family.head_width != 0 ? family.head_width : model.width / model.heads);
  if (model.head_width % 2 != 0 || model.head_width == 0 || model.head_width > kWidestHead) {
    config.refuse(config.is_set(family.keys.head_width) ? family.keys.head_width : "hidden_size",
                  fmt::format("so a head is {} wide, and RoPE needs an even width from 2 to {}. Correct the file.",
                              model.head_width, kWidestHead));
  }
}

bool has_bias(const ConfigFile& config, Bias bias, const std::string& key) {
  if (bias == Bias::unless_no_bias) return !config.flag("no_bias").value_or(true);
  return bias == Bias::always || (bias == Bias::by_config && config.flag(key).value_or(false));
}

bool has_window_by_default(const ConfigFile& config, Windows rule, std::int64_t layer) {
  if (rule == Windows::by_pattern)
    return (layer + 1) % config.integer("sliding_window_pattern", 1, kLongest).value_or(6) != 0;
  return rule == Windows::all || layer >= config.integer("max_window_layers", 0, kLongest).value_or(28);
}

std::vector<std::int64_t> read_windows(const ConfigFile& config, const Family& family, std::int64_t layers) {
  std::vector<std::int64_t> windows(layers, 0);
  if (family.windows == Windows::none) return windows;
  std::int64_t window = 0;
  if (family.windows != Windows::upper_if_enabled || config.flag("use_sliding_window").value_or(false)) {
    window =
        config.contains("sliding_window") ? config.integer("sliding_window", 1, kLongest).value_or(0) : family.window;
  }
  if (family.windows == Windows::by_pattern && window == 0) {
    config.refuse("sliding_window", "and this family's local layers need a window. Restore the model's config.json.");
  }

  const std::vector<std::string> types = config.texts("layer_types");
  if (types.empty()) {
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      if (has_window_by_default(config, family.windows, layer)) windows[layer] = window;
    }
    return windows;
  }
  if (std::ssize(types) != layers) {
    config.refuse("layer_types", fmt::format("with {} entries for {} layers. Correct the file.", types.size(), layers));
  }
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    if (types[layer] == "full_attention" || types[layer] == "attention") continue;
    if (types[layer] != "sliding_attention") {
      config.refuse("layer_types", fmt::format("and '{}' is not supported. Use a model with full_attention and "
                                               "sliding_attention only.",
                                               types[layer]));
    }
    if (window == 0) {
      config.refuse("layer_types", "with sliding layers but no window. Set sliding_window and use_sliding_window.");
    }
    windows[layer] = window;
  }
  return windows;
}

std::int64_t read_padding_id(const ConfigFile& config, const Family& family, std::int64_t vocabulary) {
  if (!config.contains(family.keys.padding_id)) return family.padding_id;
  const std::optional<std::int64_t> id = config.integer(family.keys.padding_id, -kWidest, kWidest);
  if (!id) return -1;
  return *id < 0 ? *id + vocabulary : *id;  // Python's indexing
}

DType read_stored_type(const ConfigFile& config) {
  const char* flagged = config.is_set("bf16") ? "bfloat16" : config.is_set("fp16") ? "float16" : "float32";  // Qwen-1
  const std::string key = config.is_set("dtype") ? "dtype" : "torch_dtype";
  const std::string name = config.text(key).value_or(flagged);
  if (name == "bfloat16") return DType::bfloat16;
  if (name == "float16" || name == "half") return DType::float16;
  if (name == "float32" || name == "float") return DType::float32;
  config.refuse(key, "a type that is not supported. Use a checkpoint in float32, bfloat16 or float16.");
}

void read_quantization(const ConfigFile& config, Architecture& model) {
  if (!config.is_set("quantization_config")) return;
  const ConfigFile quantization = config.section("quantization_config");
  if (quantization.flag("load_in_4bit").value_or(false)) {
    const std::string type = quantization.text("bnb_4bit_quant_type").value_or("fp4");
    if (type != "nf4" && type != "fp4") {
      quantization.refuse("bnb_4bit_quant_type", "and must be nf4 or fp4. Use the unquantized model.");
    }
    model.stored_quantization = type == "nf4" ? StoredQuantization::nf4 : StoredQuantization::fp4;
    model.stored_nested = quantization.flag("bnb_4bit_use_double_quant").value_or(false);
  } else if (quantization.flag("load_in_8bit").value_or(false)) {
    model.stored_quantization = StoredQuantization::int8;
  } else {
    quantization.refuse("quant_method",
                        "and of quantized checkpoints only those of bitsandbytes, with load_in_4bit or "
                        "load_in_8bit, are read. Use the unquantized model.");
  }
}

}  // namespace

Architecture read_architecture(const std::filesystem::path& folder) {
  const ConfigFile config(folder / "config.json");
  const Family& family = find_family(config);
  refuse_other_computations(config, family);

  Architecture model;
  model.model_type = family.model_type;
  model.names = family.names;
  read_sizes(config, family, model);
  model.norm_epsilon = static_cast<float>(config.positive(family.keys.norm_epsilon).value_or(family.norm_epsilon));
  model.tied_head = config.flag("tie_word_embeddings").value_or(family.tied_head);
  model.qkv_bias = has_bias(config, family.qkv_bias, "attention_bias");
  model.output_bias = has_bias(config, family.output_bias, "attention_bias");
  model.mlp_bias = has_bias(config, family.mlp_bias, "mlp_bias");
  model.qk_norm = family.qk_norm != QkNorm::none;
  model.qk_norm_spans_heads = family.qk_norm == QkNorm::all_heads;
  model.norm_offset = family.norm_offset;
  model.gelu_gate = family.gelu_gate;
  if (family.scales_embedding) model.embedding_scale = std::sqrt(static_cast<float>(model.width));
  model.padding_id = read_padding_id(config, family, model.vocabulary);
  model.windows = read_windows(config, family, model.layers);
  read_rope(config, family, config.integer("max_position_embeddings", 1, kLongest).value_or(family.max_positions),
            model);
  model.initializer_range = static_cast<float>(config.number("initializer_range").value_or(0.02));
  model.stored_type = read_stored_type(config);
  read_quantization(config, model);
  return model;
}

}  // namespace dpo
