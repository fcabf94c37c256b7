#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "kernels/dtype.hpp"
#include "src/model/tensor_names.hpp"

namespace dpo {

/// How bitsandbytes stored the decoder's linear weights.
enum class StoredQuantization : std::uint8_t { none, int8, nf4, fp4 };

/// What a model's second set of RoPE frequencies is for.
enum class SecondRope : std::uint8_t { none, windowed_layers, long_pairs };

/// A model family and its sizes, as traits that the one decoder reads.
struct Architecture {
  std::string model_type;
  TensorNames names;
  std::int64_t vocabulary = 0;
  std::int64_t width = 0;
  std::int64_t mlp_width = 0;
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_width = 0;
  float norm_epsilon = 0;
  bool tied_head = false;
  bool qkv_bias = false;
  bool output_bias = false;  ///< on the attention's output projection
  bool mlp_bias = false;
  bool qk_norm = false;
  bool qk_norm_spans_heads = false;  ///< one norm over all of a token's queries, and one over its keys
  float norm_offset = 0;             ///< added to every norm's weights
  bool gelu_gate = false;            ///< else SiLU
  float embedding_scale = 1;
  std::int64_t padding_id = -1;         ///< looking this row up gives it no gradient, as in PyTorch
  std::vector<std::int64_t> windows;    ///< [layers]: keys a query sees, itself included; 0 is all
  std::vector<float> rope_frequencies;  ///< [rotated columns / 2], radians a position, scaling applied
  float rope_amplitude = 1;             ///< multiplies cos and sin
  std::int64_t rope_valid_length = 0;   ///< longest sequence for which those frequencies hold; 0 is any
  SecondRope second_rope = SecondRope::none;
  std::vector<float> second_rope_frequencies;
  float second_rope_amplitude = 1;
  std::int64_t short_pair_length = 0;  ///< a pair is long if either of its sequences has more tokens
  float initializer_range = 0.02F;
  DType stored_type = DType::float32;  ///< what config.json says of the checkpoint
  StoredQuantization stored_quantization = StoredQuantization::none;
  bool stored_nested = false;  ///< the 4-bit scales are themselves quantized

  /// Norms on what attention and the MLP add to the residual stream.
  [[nodiscard]] bool has_output_norms() const { return !names.attention_output_norm.empty(); }
  [[nodiscard]] std::int64_t rotated_columns() const { return 2 * std::ssize(rope_frequencies); }
  bool operator==(const Architecture&) const = default;
};

/// Reads `config.json` in `folder`. Throws InputError for another family, or for any key that would change the
/// numbers and is not honoured.
Architecture read_architecture(const std::filesystem::path& folder);

}  // namespace dpo
