#pragma once

#include <optional>
#include <vector>

#include "src/model/adapter.hpp"
#include "src/model/layer.hpp"

namespace dpo {

/// What all layers share during one pass over a wave.
struct Pass {
  Backend& backend;
  const Architecture& model;
  const DecoderShape& shape;
  const WaveTables& tables;
  const Adapter* adapter;
  LoraDropout dropout;  ///< without row keys; a probability of 0 is off
  Tensor fp8_memory;
  const SharedActivations& shared;
  Tensor dora_memory;
  std::span<const std::vector<Kept>> kept;  ///< by layer and sublayer, in sampling
  std::span<const Tensor> prepared;         ///< as in DecoderBuffers
  bool is_prepared = false;                 ///< those and the LoRA columns are as this pass needs them
  RouterBooks routers;
  bool is_backward = false;
};

/// One layer, for as long as its weights are acquired. Tensors are the chunk's rows of [tokens, hidden_size].
class LayerPass {
 public:
  LayerPass(const Pass& pass, const Layer& layer, std::int64_t index, UnitTensors weights, UnitTensors gradients = {});

  /// `output` may be `input`. Without an `output`, it only fills the activations.
  void forward(const Chunk& chunk, const LayerMemory& memory, const Tensor& input, const Tensor& output) const;
  /// Fills the cheap activations from the saved ones.
  void recompute(const Chunk& chunk, const LayerMemory& memory, const Tensor& input) const;
  /// Turns `d_hidden` from the output's gradient into the input's, unless nothing below is trained.
  void backward(const Chunk& chunk, const LayerMemory& memory, const Tensor& input, const Tensor& d_hidden,
                bool trains_below) const;

 private:
  /// A sublayer on one chunk.
  struct Step {
    const Sublayer& sublayer;
    std::vector<Tensor> activations;
    BlockCall call;
    Tensor input;
  };

  [[nodiscard]] std::vector<Step> steps(const Chunk& chunk, const LayerMemory& memory, const Tensor& input) const;

  const Pass& pass_;
  const Layer& layer_;
  std::int64_t index_;
  UnitTensors weights_, gradients_;
  std::vector<std::optional<Linear>> linears_;  ///< by module
};

}  // namespace dpo
