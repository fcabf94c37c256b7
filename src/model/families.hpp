#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "src/model/tensor_names.hpp"

namespace dpo {

enum class Bias : std::uint8_t { never, always, by_config, unless_no_bias };

/// The layers that have a window where `layer_types` does not say.
enum class Windows : std::uint8_t { none, all, upper_if_enabled, by_pattern };

enum class QkNorm : std::uint8_t { none, each_head, all_heads };

/// A family's keys in config.json; by default Llama's. An empty key is one that the family does not read.
struct ConfigKeys {
  const char* kv_heads = "num_key_value_heads";
  const char* head_width = "head_dim";
  const char* norm_epsilon = "rms_norm_eps";
  const char* activation = "hidden_act";
  const char* rope_theta = "rope_theta";
  const char* rotated_share = "partial_rotary_factor";
  const char* padding_id = "pad_token_id";
  const char* score_divisor = "";  ///< scores are divided by its root, instead of the head width's
};

/// A family's traits, and the defaults in which its configuration class differs from the others.
struct Family {
  std::string_view model_type;
  std::int64_t vocabulary = 0;
  std::int64_t width = 4096;
  std::int64_t mlp_width = 0;
  std::int64_t layers = 32;
  std::int64_t heads = 32;
  std::int64_t max_positions = 0;
  std::int64_t trained_positions = 0;  ///< before the context was extended; 0: what the RoPE section says
  std::int64_t kv_heads = 0;           ///< 0: as many as query heads
  std::int64_t head_width = 0;         ///< 0: width / heads
  std::int64_t window = 4096;
  std::int64_t padding_id = -1;
  double score_divisor = 0;
  double norm_epsilon = 1e-6;
  double rope_theta = 10000;
  double window_rope_theta = 0;  ///< if set, layers with a window have a RoPE of their own
  bool tied_head = false;

  Bias qkv_bias = Bias::never;
  Bias output_bias = Bias::never;
  Bias mlp_bias = Bias::never;
  QkNorm qk_norm = QkNorm::none;
  Windows windows = Windows::none;
  float norm_offset = 0;
  bool gelu_gate = false;
  bool scales_embedding = false;    ///< by the root of the width
  bool rotates_in_part = false;     ///< its RoPE may leave the end of each head alone
  bool has_only_longrope = false;   ///< and once called that "su" and "yarn"
  bool counts_gate_and_up = false;  ///< `intermediate_size` is the width of both together
  ConfigKeys keys;
  TensorNames names;
};

inline constexpr std::array kFamilies{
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
           .qk_norm = QkNorm::each_head,
           .windows = Windows::upper_if_enabled},
    Family{.model_type = "olmo2",
           .vocabulary = 50304,
           .mlp_width = 11008,
           .max_positions = 2048,
           .padding_id = 1,
           .norm_epsilon = 1e-5,
           .qkv_bias = Bias::by_config,
           .output_bias = Bias::by_config,
           .qk_norm = QkNorm::all_heads,
           .names = {.attention_norm = "",
                     .mlp_norm = "",
                     .attention_output_norm = "post_attention_layernorm",
                     .mlp_output_norm = "post_feedforward_layernorm"}},
    Family{.model_type = "phi3",
           .vocabulary = 32064,
           .width = 3072,
           .mlp_width = 8192,
           .max_positions = 4096,
           .trained_positions = 4096,
           .window = 0,
           .padding_id = 32000,
           .norm_epsilon = 1e-5,
           .windows = Windows::all,
           .rotates_in_part = true,
           .has_only_longrope = true,
           .names = {.projections = {"self_attn.qkv_proj", "", "", "self_attn.o_proj", "mlp.gate_up_proj", "",
                                     "mlp.down_proj"}}},
    Family{.model_type = "gemma3_text",
           .vocabulary = 262208,
           .width = 2304,
           .mlp_width = 9216,
           .layers = 26,
           .heads = 8,
           .max_positions = 131072,
           .kv_heads = 4,
           .head_width = 256,
           .padding_id = 0,
           .score_divisor = 256,
           .rope_theta = 1e6,
           .window_rope_theta = 10000,
           .tied_head = true,
           .qkv_bias = Bias::by_config,
           .output_bias = Bias::by_config,
           .qk_norm = QkNorm::each_head,
           .windows = Windows::by_pattern,
           .norm_offset = 1,
           .gelu_gate = true,
           .scales_embedding = true,
           .keys = {.activation = "hidden_activation", .score_divisor = "query_pre_attn_scalar"},
           .names = {.mlp_norm = "pre_feedforward_layernorm",
                     .attention_output_norm = "post_attention_layernorm",
                     .mlp_output_norm = "post_feedforward_layernorm"}},
    Family{.model_type = "qwen",
           .vocabulary = 151936,
           .mlp_width = 22016,
           .max_positions = 8192,
           .head_width = 128,
           .qkv_bias = Bias::always,
           .output_bias = Bias::unless_no_bias,
           .mlp_bias = Bias::unless_no_bias,
           .rotates_in_part = true,
           .counts_gate_and_up = true,
           .keys = {.kv_heads = "",
                    .head_width = "kv_channels",
                    .norm_epsilon = "layer_norm_epsilon",
                    .activation = "",
                    .rope_theta = "rotary_emb_base",
                    .rotated_share = "rotary_pct",
                    .padding_id = ""},
           .names = {.embedding = "transformer.wte",
                     .final_norm = "transformer.ln_f",
                     .layers = "transformer.h",
                     .projections = {"attn.c_attn", "", "", "attn.c_proj", "mlp.w2", "mlp.w1", "mlp.c_proj"},
                     .attention_norm = "ln_1",
                     .mlp_norm = "ln_2"}},
};

}  // namespace dpo
