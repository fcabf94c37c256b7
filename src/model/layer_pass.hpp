#pragma once

#include <functional>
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
  std::span<const Tensor> prepared_memory;  ///< DecoderBuffers::prepared
  Prepared prepared;
  RouterBooks routers;
  bool is_backward = false;
  const PieceExchange* pieces = nullptr;
};

/// One layer, for as long as its weights are acquired. Tensors are [wave tokens, hidden_size].
class LayerPass {
 public:
  LayerPass(const Pass& pass, const Layer& layer, std::int64_t index, UnitTensors weights, UnitTensors gradients = {});

  /// `output` may be `input`. It calls `after_chunk` as it goes.
  void forward(const Wave& wave, const LayerMemories& memories, const Tensor& input, const Tensor& output,
               const std::function<void()>& after_chunk) const;
  /// Computes again what `memories` lack. Turns `d_hidden` from the output's gradient into the input's, unless nothing
  /// below is trained.
  void backward(const Wave& wave, const LayerMemories& memories, const Tensor& input, const Tensor& d_hidden,
                bool trains_below) const;

 private:
  /// A sublayer on one chunk.
  struct Step {
    const Sublayer& sublayer;
    std::vector<Tensor> activations;
    BlockCall call;
    Tensor input;
  };

  /// The layer on one chunk, as a run of halves of sublayers.
  struct Work {
    const Chunk* chunk;
    std::vector<Step> steps;

    [[nodiscard]] std::size_t halves() const { return 2 * steps.size(); }
    /// Those that end with the mixer's projection.
    [[nodiscard]] std::size_t first_halves() const;
    /// Of the halves in [begin, end). Without an `output`, the last only fills its activations.
    void forward(std::size_t begin, std::size_t end, const Tensor& output = {}) const;
    void backward(std::size_t begin, std::size_t end, const Tensor& d_hidden, bool trains_below) const;
  };

  [[nodiscard]] Work work_on(const Chunk& chunk, const LayerMemory& memory, const Tensor& input,
                             bool has_passed_on) const;

  const Pass& pass_;
  const Layer& layer_;
  std::int64_t index_;
  UnitTensors weights_, gradients_;
  std::vector<std::optional<Linear>> linears_;  ///< by module
};

}  // namespace dpo
