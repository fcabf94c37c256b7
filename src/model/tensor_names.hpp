#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace dpo {

/// The linear modules of a decoder layer. Where a family fuses some, the first stands for them all.
enum class Projection : std::uint8_t { q, k, v, o, gate, up, down };
constexpr int kProjections = 7;

/// A family's module names; by default Llama's. An empty name is a module that the family lacks.
struct TensorNames {
  std::string_view embedding = "model.embed_tokens";
  std::string_view final_norm = "model.norm";
  std::string_view layers = "model.layers";

  // Within a layer.
  std::array<std::string_view, kProjections> projections{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
                                                         "self_attn.o_proj", "mlp.gate_proj",    "mlp.up_proj",
                                                         "mlp.down_proj"};
  std::string_view attention_norm = "input_layernorm";
  std::string_view mlp_norm = "post_attention_layernorm";
  std::string_view attention_output_norm;
  std::string_view mlp_output_norm;

  [[nodiscard]] constexpr std::string_view of(Projection projection) const {
    return projections[static_cast<int>(projection)];
  }
  bool operator==(const TensorNames&) const = default;
};

}  // namespace dpo
