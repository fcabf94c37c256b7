#pragma once

#include <cstdint>

#include "kernels/tensor.hpp"

namespace dpo {

/// How a token is drawn, in the order of Transformers: the temperature, then top-k, then top-p of what is left.
struct TokenDraw {
  float temperature = 1;   ///< 0 takes the likeliest
  std::int64_t top_k = 0;  ///< 0 is all
  float top_p = 1;
};

struct TokenChoice {
  Tensor tokens;  ///< int32 [rows]: the result
  /// Float32 [rows, vocabulary], in rows padded to a multiple of 8. They become softcap * tanh(logit / softcap), unless
  /// that is 0.
  Tensor logits;
  float softcap = 0;
  Tensor keys;  ///< int32 [rows]: all that is random in a row's draw
  TokenDraw draw;
};

}  // namespace dpo
