#pragma once

// Gemma 4's per-layer embeddings: one block makes a small input for every layer, and each layer has one that adds it.

#include <cstdint>
#include <memory>
#include <string>

#include "src/model/module.hpp"

namespace dpo {

class Block;

/// The activation that holds u: [tokens, layers x size]. Before the block, and after its backward pass, it has the rows
/// of the per-layer embedding and their gradient, which Embedding looks up and adds.
inline constexpr const char* kPerLayerInputs = "per-layer inputs";

/// u = (norm(projection(x) / sqrt(hidden_size)) + sqrt(size) * embedding[id]) / sqrt(2), with a slice for each layer.
/// It comes first in the first layer, and adds nothing to the residual stream.
struct PerLayerInputsSpec {
  std::string decoder;  ///< the module that holds its weights
  std::int64_t vocabulary = 0;
  std::int64_t layers = 0;
  std::int64_t size = 0;  ///< of a layer's slice

  [[nodiscard]] Module embedding() const {
    return embedding_module(decoder + ".embed_tokens_per_layer", vocabulary, layers * size);
  }
  bool operator==(const PerLayerInputsSpec&) const = default;
};

/// projection(gelu(gate(x)) * the layer's slice of u)
struct PerLayerGateSpec {
  std::int64_t size = 0;

  bool operator==(const PerLayerGateSpec&) const = default;
};

std::unique_ptr<Block> make_block(const PerLayerInputsSpec& spec, std::int64_t hidden_size, const NormStyle& norm);
std::unique_ptr<Block> make_block(const PerLayerGateSpec& spec, std::int64_t hidden_size, const NormStyle& norm);

}  // namespace dpo
