#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "kernels/dtype.hpp"

namespace dpo {

/// How bitsandbytes stored the decoder's linear weights.
enum class StoredQuantization : std::uint8_t { none, int8, nf4, fp4 };

/// A model family and its sizes, as traits that the one decoder reads.
struct Architecture {
  std::string model_type;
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
  std::vector<std::int64_t> windows;    ///< [layers]: keys a query sees, itself included; 0 is all
  std::vector<float> rope_frequencies;  ///< [head_width / 2], radians a position, scaling applied
  float rope_amplitude = 1;             ///< multiplies cos and sin (YaRN)
  std::int64_t rope_valid_length = 0;   ///< longest sequence for which those frequencies hold; 0 is any
  float initializer_range = 0.02F;
  DType stored_type = DType::float32;  ///< what config.json says of the checkpoint
  StoredQuantization stored_quantization = StoredQuantization::none;
  bool stored_nested = false;  ///< the 4-bit scales are themselves quantized

  bool operator==(const Architecture&) const = default;
};

/// Reads `config.json` in `folder`. Throws InputError for another family, or for any key that would change the
/// numbers and is not honoured.
Architecture read_architecture(const std::filesystem::path& folder);

}  // namespace dpo
