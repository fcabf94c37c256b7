#include "src/model/architecture.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "kernels/errors.hpp"
#include "src/model/config_file.hpp"
#include "src/model/rope_scaling.hpp"

namespace dpo {
namespace {

constexpr std::int64_t kMostLayers = 4096;
constexpr std::int64_t kMostHeads = 4096;
constexpr std::int64_t kWidestHead = 4096;
constexpr std::int64_t kWidest = 1 << 24;
constexpr std::int64_t kLongest = (1LL << 31) - 1;

enum class Bias : std::uint8_t { never, always, by_config };

/// The layers that have a window where `layer_types` does not say.
enum class Windows : std::uint8_t { none, all, upper_if_enabled };

/// A family's traits, and the defaults in which its Transformers configuration class differs from the others.
struct Family {
  std::string_view model_type;
  std::int64_t vocabulary = 0;
  std::int64_t mlp_width = 0;
  std::int64_t max_positions = 0;
  std::int64_t kv_heads = 0;    ///< 0: as many as query heads
  std::int64_t head_width = 0;  ///< 0: width / heads
  Bias qkv_bias = Bias::never;
  Bias output_bias = Bias::never;
  Bias mlp_bias = Bias::never;
  bool qk_norm = false;
  Windows windows = Windows::none;
};

constexpr std::array kFamilies{
    Family{.model_type = "llama",
           .vocabulary = 32000,
           .mlp_width = 11008,
           .max_positions = 2048,
           .qkv_bias = Bias::by_config,
           .output_bias = Bias::by_config,
           .mlp_bias = Bias::by_config},
    Family{.model_type = "mistral",
           .vocabulary = 32000,
           .mlp_width = 14336,
           .max_positions = 131072,
           .kv_heads = 8,
           .windows = Windows::all},
    Family{.model_type = "qwen2",
           .vocabulary = 151936,
           .mlp_width = 22016,
           .max_positions = 32768,
           .kv_heads = 32,
           .qkv_bias = Bias::always,
           .windows = Windows::upper_if_enabled},
    Family{.model_type = "qwen3",
           .vocabulary = 151936,
           .mlp_width = 22016,
           .max_positions = 32768,
           .kv_heads = 32,
           .head_width = 128,
           .qkv_bias = Bias::by_config,
           .output_bias = Bias::by_config,
           .qk_norm = true,
           .windows = Windows::upper_if_enabled},
};

bool has_experts(const ConfigFile& config) {
  return config.is_set("num_local_experts") || config.is_set("num_experts") || config.is_set("n_routed_experts");
}

const Family& find_family(const ConfigFile& config) {
  const std::string model_type = config.text("model_type").value_or("");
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

void refuse_other_computations(const ConfigFile& config) {
  const std::string activation = config.text("hidden_act").value_or("silu");
  if (activation != "silu" && activation != "swish") {
    config.refuse("hidden_act", "an activation that is not supported. Use a model with silu.");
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
  model.width = config.integer("hidden_size", 1, kWidest).value_or(4096);
  model.mlp_width = config.integer("intermediate_size", 1, kWidest).value_or(family.mlp_width);
  model.layers = config.integer("num_hidden_layers", 1, kMostLayers).value_or(32);
  model.heads = config.integer("num_attention_heads", 1, kMostHeads).value_or(32);

  // An absent key means the family's default, but null means one for each query head.
  const bool own_default = family.kv_heads != 0 && !config.contains("num_key_value_heads");
  model.kv_heads =
      config.integer("num_key_value_heads", 1, kMostHeads).value_or(own_default ? family.kv_heads : model.heads);
  if (model.heads % model.kv_heads != 0) {
    config.refuse("num_key_value_heads",
                  fmt::format("and must divide the {} attention heads. Correct the file.", model.heads));
  }

  model.head_width = config.integer("head_dim", 1, kWidestHead)
                         .value_or(family.head_width != 0 ? family.head_width : model.width / model.heads);
  if (model.head_width % 2 != 0 || model.head_width == 0 || model.head_width > kWidestHead) {
    config.refuse(config.is_set("head_dim") ? "head_dim" : "hidden_size",
                  fmt::format("so a head is {} wide, and RoPE needs an even width from 2 to {}. Correct the file.",
                              model.head_width, kWidestHead));
  }
}

bool has_bias(const ConfigFile& config, Bias bias, const std::string& key) {
  return bias == Bias::always || (bias == Bias::by_config && config.flag(key).value_or(false));
}

std::vector<std::int64_t> read_windows(const ConfigFile& config, Windows rule, std::int64_t layers) {
  std::vector<std::int64_t> windows(layers, 0);
  if (rule == Windows::none) return windows;
  std::int64_t window = 0;
  if (rule == Windows::all || config.flag("use_sliding_window").value_or(false)) {
    window = config.contains("sliding_window") ? config.integer("sliding_window", 1, kLongest).value_or(0) : 4096;
  }

  const std::vector<std::string> types = config.texts("layer_types");
  if (types.empty()) {
    const std::int64_t first = rule == Windows::all ? 0 : config.integer("max_window_layers", 0, kLongest).value_or(28);
    std::fill(windows.begin() + std::min(first, layers), windows.end(), window);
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

DType read_stored_type(const ConfigFile& config) {
  const std::string key = config.is_set("dtype") ? "dtype" : "torch_dtype";
  const std::string name = config.text(key).value_or("float32");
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
  if (!std::filesystem::exists(folder / "config.json") && std::filesystem::exists(folder / "adapter_config.json")) {
    throw InputError(
        fmt::format("{}: holds an adapter, and no config.json. Give it as adapter_name_or_path, and its "
                    "base as model_name_or_path.",
                    folder.string()));
  }
  const ConfigFile config(folder / "config.json");
  const Family& family = find_family(config);
  refuse_other_computations(config);

  Architecture model;
  model.model_type = family.model_type;
  read_sizes(config, family, model);
  model.norm_epsilon = static_cast<float>(config.positive("rms_norm_eps").value_or(1e-6));
  model.tied_head = config.flag("tie_word_embeddings").value_or(false);
  model.qkv_bias = has_bias(config, family.qkv_bias, "attention_bias");
  model.output_bias = has_bias(config, family.output_bias, "attention_bias");
  model.mlp_bias = has_bias(config, family.mlp_bias, "mlp_bias");
  model.qk_norm = family.qk_norm;
  model.windows = read_windows(config, family.windows, model.layers);
  read_rope(config, config.integer("max_position_embeddings", 1, kLongest).value_or(family.max_positions), model);
  model.initializer_range = static_cast<float>(config.number("initializer_range").value_or(0.02));
  model.stored_type = read_stored_type(config);
  read_quantization(config, model);
  return model;
}

}  // namespace dpo
