#include "src/model/architecture.hpp"

#include <fmt/core.h>

#include <array>
#include <string_view>

#include "src/model/families/common.hpp"

namespace dpo {
namespace {

using families::Family;

constexpr std::string_view kLlamaDefaults = R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
  "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048})";

struct Trait {
  const char* key;
  const char* what;
};

/// Keys that change the arithmetic in some family. One that is set is refused, unless its own family has read it.
constexpr std::array kTraits{Trait{"attn_logit_softcapping", "soft-capping"},
                             Trait{"final_logit_softcapping", "soft-capping"},
                             Trait{"use_bidirectional_attention", "attention that is not causal"},
                             Trait{"num_experts", "a mixture of experts"},
                             Trait{"num_local_experts", "a mixture of experts"},
                             Trait{"n_routed_experts", "a mixture of experts"},
                             Trait{"router_jitter_noise", "noise in the router"},
                             Trait{"per_layer_config", "a configuration for each layer"}};

/// A multimodal model, which has its decoder's keys in `text_config`.
struct Wrapper {
  std::string_view model_type;
  std::string_view decoder_type;  ///< unless `text_config` names another
};

constexpr std::array kWrappers{Wrapper{"gemma3", "gemma3_text"},
                               Wrapper{"gemma4", "gemma4_text"},
                               Wrapper{"gemma4_unified", "gemma4_unified_text"},
                               Wrapper{"mistral3", "mistral"},
                               Wrapper{"qwen3_5", "qwen3_5_text"},
                               Wrapper{"qwen3_5_moe", "qwen3_5_moe_text"},
                               Wrapper{"qwen3_vl", "qwen3_vl_text"}};

const Wrapper* find_wrapper(const ConfigFile& file) {
  const std::string model_type = file.text("model_type").value_or("");
  for (const Wrapper& wrapper : kWrappers) {
    if (wrapper.model_type == model_type) return &wrapper;
  }
  if (file.is_set("vision_config") || file.is_set("visual")) {
    std::string names;
    for (const Wrapper& wrapper : kWrappers)
      names += fmt::format("{}{}", names.empty() ? "" : ", ", wrapper.model_type);
    file.refuse(
        "model_type",
        fmt::format(
            "with a vision tower, and the multimodal families that are supported are {}. Use one of those, or save "
            "its language model alone with Transformers.",
            names));
  }
  return nullptr;
}

const Family& find_family(const ConfigFile& config, std::string_view otherwise) {
  const std::string model_type = config.text("model_type").value_or(std::string(otherwise));
  std::string names;
  for (const auto list : {families::llama_like(), families::qwen(), families::gemma(), families::olmo(),
                          families::deepseek(), families::gpt_oss()}) {
    for (const Family& family : list) {
      if (family.model_type == model_type) return family;
      names += fmt::format("{}{}", names.empty() ? "" : ", ", family.model_type);
    }
  }
  const char* cause = model_type.empty() ? "so the family is unknown" : "a family that is not supported";
  config.refuse("model_type", fmt::format("{}. Use a model of one of these types: {}.", cause, names));
}

void refuse_other_computations(const ConfigFile& config) {
  for (const Trait& trait : kTraits) {
    if (config.was_read(trait.key) || !config.is_set(trait.key)) continue;
    config.refuse(trait.key,
                  fmt::format("and {} is not supported in this family. Use a model without it.", trait.what));
  }
  if (!config.flag("scale_attn_weights").value_or(true)) {
    config.refuse("scale_attn_weights", "and unscaled attention is not supported. Use a model that scales it.");
  }
  if (!config.flag("is_causal").value_or(true)) {
    config.refuse("is_causal", "and DPO needs causal attention. Use a causal language model.");
  }
}

bool is_reward_model(const ConfigFile& config) {
  const std::int64_t labels =
      config.integer("num_labels", 0, 1 << 30).value_or(std::ssize(config.section("id2label").keys()));
  for (const std::string& name : config.texts("architectures")) {
    if (name.ends_with("ForSequenceClassification") && labels == 1) return true;
    if (name.ends_with("Classification") || name.ends_with("QuestionAnswering") || name.ends_with("RewardModel")) {
      config.refuse("architectures",
                    "which has no language-model head, nor a reward's one score. Use a causal language model, or a "
                    "...ForSequenceClassification with one label.");
    }
  }
  return false;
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
  if (quantization.text("quant_method") == "fp8") {
    const std::vector<std::int64_t> block = quantization.integers("weight_block_size");
    if (!block.empty() && block != std::vector{kFp8BlockValues, kFp8BlockValues}) {
      quantization.refuse("weight_block_size",
                          "and only [128, 128], or null for one scale a tensor, is read. Use the unquantized model.");
    }
    model.stored_format = Format::fp8;
    model.unquantized_names = quantization.texts("modules_to_not_convert");
    return;
  }
  if (quantization.text("quant_method") == "mxfp4") {
    const std::vector<ExpertsSpec> experts = blocks_of<ExpertsSpec>(model);
    if (experts.empty() || !experts.front().is_transposed || experts.front().intermediate_size % kMxRows != 0 ||
        model.hidden_size % kMxRows != 0) {
      quantization.refuse("quant_method", "which is read only for gpt-oss's experts. Use the unquantized model.");
    }
    model.stored_format = Format::mxfp4;
    return;
  }
  if (quantization.flag("load_in_4bit").value_or(false)) {
    const std::string type = quantization.text("bnb_4bit_quant_type").value_or("fp4");
    if (type != "nf4" && type != "fp4") {
      quantization.refuse("bnb_4bit_quant_type", "and must be nf4 or fp4. Use the unquantized model.");
    }
    model.stored_format = four_bit(type == "fp4", quantization.flag("bnb_4bit_use_double_quant").value_or(false));
  } else if (quantization.flag("load_in_8bit").value_or(false)) {
    model.stored_format = Format::int8;
  } else {
    quantization.refuse("quant_method",
                        "and of quantized checkpoints only fp8, mxfp4 and those of bitsandbytes, with load_in_4bit or "
                        "load_in_8bit, are read. Use the unquantized model.");
  }
  model.unquantized_names = quantization.texts("llm_int8_skip_modules");
}

}  // namespace

bool is_unused(const Architecture& model, std::string_view name) {
  const bool is_of_decoder =
      name.starts_with(model.names.decoder + ".") || name.starts_with(std::string(model.head_name()) + ".");
  return (model.is_wrapped && !is_of_decoder) ||
         std::ranges::any_of(model.ignored_prefixes,
                             [&](const std::string& prefix) { return name.starts_with(prefix); });
}

RouterSpec router_of(const Architecture& model) {
  for (const LayerSpec& layer : model.layers) {
    for (const SublayerSpec& sublayer : layer) {
      if (const auto* experts = std::get_if<ExpertsSpec>(&sublayer.block)) return experts->router;
    }
  }
  return {};
}

Architecture read_architecture(const std::filesystem::path& folder) {
  const ConfigFile file(folder / "config.json");
  const Wrapper* wrapper = find_wrapper(file);
  ConfigFile config = wrapper != nullptr ? file.section("text_config") : file;
  const Family& family = find_family(config, wrapper != nullptr ? wrapper->decoder_type : "");
  for (const std::string_view defaults : family.defaults) {
    if (!defaults.empty()) config = config.with_defaults(defaults);
  }
  config = config.with_defaults(kLlamaDefaults);
  Architecture model = family.read(config);
  for (const ConfigFile& part : {config, file}) refuse_other_computations(part);
  if (wrapper != nullptr) model.tied_head = file.flag("tie_word_embeddings").value_or(model.tied_head);
  if (is_reward_model(file)) model.take_score_head();
  model.model_type = family.model_type;
  model.stored_type = read_stored_type(file.with_defaults_of(config));
  read_quantization(file.is_set("quantization_config") ? file : file.section("text_config"), model);
  return model;
}

}  // namespace dpo
