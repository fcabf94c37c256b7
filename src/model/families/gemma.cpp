#include <array>
#include <cmath>
#include <cstdlib>
#include <tuple>

#include "src/model/families/common.hpp"
#include "src/model/families/rope.hpp"
#include "src/model/layer.hpp"

namespace dpo::families {
namespace {

Architecture read_gemma_decoder(const ConfigFile& config) {
  Architecture model = read_decoder(config);
  model.norm.offset = 1;
  model.embedding_scale = std::sqrt(static_cast<float>(model.hidden_size));
  return model;
}

MlpSpec read_gemma_mlp(const ConfigFile& config) { return read_mlp(config, Gate::gelu, "hidden_activation"); }

/// Gemma has a norm on each side of each block.
LayerSpec gemma_layer(const SelfAttentionSpec& attention, const MlpSpec& mlp) {
  return {{"input_layernorm", attention, "post_attention_layernorm"},
          {"pre_feedforward_layernorm", mlp, "post_feedforward_layernorm"}};
}

/// All but each `period`-th layer slide.
std::vector<std::int64_t> read_local_windows(const ConfigFile& config, std::int64_t period) {
  return read_windows(config, read_size(config, "sliding_window", kLongest),
                      [period](std::int64_t layer) { return (layer + 1) % period != 0; });
}

float read_cap(const ConfigFile& config, const char* key) {
  return static_cast<float>(config.positive(key).value_or(0));
}

float read_score_scale(const ConfigFile& config) {
  return static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar").value_or(256)));
}

Architecture read_gemma2(const ConfigFile& config) {
  Architecture model = read_gemma_decoder(config);
  model.logits_softcap = read_cap(config, "final_logit_softcapping");
  SelfAttentionSpec block = with_biases(config, read_attention(config));
  block.attention.scale = read_score_scale(config);
  block.attention.softcap = read_cap(config, "attn_logit_softcapping");
  for (const std::int64_t window : read_local_windows(config, 2)) {
    block.attention.window = window;
    model.layers.push_back(gemma_layer(block, read_gemma_mlp(config)));
  }
  return model;
}

Architecture read_gemma3(const ConfigFile& config) {
  Architecture model = read_gemma_decoder(config);
  SelfAttentionSpec block = with_biases(config, {.attention = read_heads(config), .qk_norm = QkNorm::each_head});
  block.attention.scale = read_score_scale(config);
  const RopeByLayerType ropes = read_ropes(config, block.attention.key_size, "rope_local_base_freq");
  for (const std::int64_t window : read_local_windows(config, read_size(config, "sliding_window_pattern"))) {
    block.attention.window = window;
    block.rope = window > 0 ? ropes.sliding : ropes.full;
    model.layers.push_back(gemma_layer(block, read_gemma_mlp(config)));
  }
  return model;
}

/// Transformers saves the sizes of Gemma 4's full layers for each of them, where the releases have two keys.
AttentionSpec read_gemma4_heads(const ConfigFile& config, std::int64_t layer, bool is_full, bool values_are_keys) {
  if (config.contains("per_layer_config")) {
    const ConfigFile by_layer = config.section("per_layer_config");
    for (const std::string& key : by_layer.keys()) {
      if (std::strtoll(key.c_str(), nullptr, 10) != layer) continue;
      const ConfigFile own = by_layer.section(key);
      for (const std::string& changed : own.keys()) {
        if (changed == "head_dim" || changed == "num_key_value_heads") continue;
        own.refuse(changed, "and only head_dim and num_key_value_heads may differ by layer. Use a model as released.");
      }
      return read_heads(own.with_defaults_of(config));
    }
  }
  if (!is_full || config.contains("per_layer_config")) return read_heads(config);
  const bool has_own_count = values_are_keys && config.is_set("num_global_key_value_heads");
  return read_heads(config, has_own_count ? "num_global_key_value_heads" : "num_key_value_heads", "global_head_dim");
}

SelfAttentionSpec read_gemma4_attention(const ConfigFile& config, std::int64_t layer, std::int64_t window) {
  const bool values_are_keys = window == 0 && config.flag("attention_k_eq_v").value_or(false);
  SelfAttentionSpec block = with_biases(
      config,
      {.attention = read_gemma4_heads(config, layer, window == 0, values_are_keys), .qk_norm = QkNorm::each_head});
  block.attention.window = window;
  block.attention.scale = 1;
  block.values = values_are_keys ? Values::normed_keys : Values::normed;
  const RopeByLayerType ropes = read_ropes(config, block.attention.key_size, "");
  block.rope = window > 0 ? ropes.sliding : ropes.full;
  return block;
}

/// The last layers read the keys and values of the last other layer of their type.
void share_keys_and_values(const ConfigFile& config, Architecture& model) {
  const std::int64_t first = model.depth() - config.integer("num_kv_shared_layers", 0, model.depth() - 1).value_or(0);
  const auto attention_of = [&](std::int64_t layer) -> SelfAttentionSpec& {
    return std::get<SelfAttentionSpec>(model.layers[layer].front().block);
  };
  for (std::int64_t layer = first; layer < model.depth(); ++layer) {
    SelfAttentionSpec& block = attention_of(layer);
    std::int64_t lender = first - 1;
    while (lender >= 0 && attention_of(lender).attention != block.attention) --lender;
    if (lender < 0)
      config.refuse("num_kv_shared_layers", "which leaves a layer with none of its type to share. Correct the file.");
    block.borrows_kv = true;
    block.shared_kv = attention_of(lender).shared_kv =
        block.attention.window > 0 ? "sliding keys and values" : "full keys and values";
    if (config.flag("use_double_wide_mlp").value_or(false))
      std::get<MlpSpec>(model.layers[layer].back().block).intermediate_size *= 2;
    for (const char* stored : {"k_", "v_"})
      model.ignored_prefixes.push_back(layer_prefix(model, layer) + "self_attn." + stored);
  }
}

/// Each layer's MLP becomes the shared one beside its experts.
void add_experts(const ConfigFile& config, Architecture& model) {
  std::ignore = config.is_set("num_experts");  // read, as it means nothing without the flag
  if (!config.flag("enable_moe_block").value_or(false)) return;
  ExpertsSpec experts = read_experts(config, "num_experts", "moe_intermediate_size", "top_k_experts", Gate::gelu);
  experts.router.logit_scale = 1 / std::sqrt(static_cast<float>(model.hidden_size));
  experts.names = {"router.proj", "experts"};
  experts.old_names = {"router.proj", "experts"};
  experts.has_old_names = false;
  experts.has_own_norms = true;
  for (LayerSpec& layer : model.layers) {
    experts.shared = std::get<MlpSpec>(layer.back().block);
    layer.back() = {"", experts, layer.back().output_norm};
  }
  model.keeps_default_targets = true;
}

void add_per_layer_inputs(const ConfigFile& config, Architecture& model) {
  const std::int64_t size = config.integer("hidden_size_per_layer_input", 0, kLargestSize / model.depth()).value_or(0);
  if (size == 0) return;
  const std::int64_t vocabulary =
      config.integer("vocab_size_per_layer_input", model.vocabulary, kLargestSize).value_or(model.vocabulary);
  for (LayerSpec& layer : model.layers) layer.push_back({"", PerLayerGateSpec{size}, "post_per_layer_input_norm"});
  const PerLayerInputsSpec inputs{model.names.decoder, vocabulary, model.depth(), size};
  model.layers.front().insert(model.layers.front().begin(), {.block = inputs, .owns_unit = true});
}

Architecture read_gemma4(const ConfigFile& config) {
  if (config.text("use_bidirectional_attention").value_or("vision") != "vision") {
    config.refuse("use_bidirectional_attention", "and DPO needs causal attention. Use a causal language model.");
  }
  Architecture model = read_gemma_decoder(config);
  model.norm.offset = 0;
  model.logits_softcap = read_cap(config, "final_logit_softcapping");
  std::vector<std::int64_t> windows = read_local_windows(config, 6);
  windows.back() = 0;  // as Transformers makes it
  for (const std::int64_t window : windows) {
    model.layers.push_back(gemma_layer(read_gemma4_attention(config, model.depth(), window), read_gemma_mlp(config)));
  }
  share_keys_and_values(config, model);
  add_experts(config, model);
  add_per_layer_inputs(config, model);
  for (LayerSpec& layer : model.layers) layer.back().output_scalar = "layer_scalar";
  return model;
}

constexpr std::string_view kGemmaDefaults =
    R"({"hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "pad_token_id": 0, "tie_word_embeddings": true})";
constexpr std::string_view kGemma4Defaults =
    R"({"vocab_size": 262144, "num_hidden_layers": 30, "global_head_dim": 512, "rope_parameters": {
          "sliding_attention": {"rope_theta": 1e4},
          "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})";

constexpr std::array kFamilies{
    Family{"gemma2",
           {R"({"vocab_size": 256000, "num_hidden_layers": 26, "max_position_embeddings": 8192, "sliding_window": 4096,
                "attn_logit_softcapping": 50, "final_logit_softcapping": 30})",
            kGemmaDefaults},
           read_gemma2},
    Family{
        "gemma3_text",
        {R"({"vocab_size": 262208, "num_hidden_layers": 26, "max_position_embeddings": 131072, "sliding_window": 4096,
                "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4})",
         kGemmaDefaults},
        read_gemma3},
    Family{"gemma4_text",
           {R"({"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256})",
            kGemma4Defaults, kGemmaDefaults},
           read_gemma4},
    Family{"gemma4_unified_text",
           {R"({"max_position_embeddings": 262144, "sliding_window": 1024})", kGemma4Defaults, kGemmaDefaults},
           read_gemma4},
};

}  // namespace

std::span<const Family> gemma() { return kFamilies; }

}  // namespace dpo::families
