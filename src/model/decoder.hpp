#pragma once

#include <array>
#include <memory>

#include "kernels/backend.hpp"
#include "src/model/head.hpp"
#include "src/model/layer.hpp"
#include "src/model/layer_inputs.hpp"
#include "src/model/weights.hpp"

namespace dpo {

/// The one decoder of all families. A wave goes through it layer by layer, so each unit is fetched once a pass.
class Decoder {
 public:
  Decoder(Backend& backend, Architecture model, const DecoderBuffers& buffers);

  /// The TokenScore of each scored token: float32 [scored, kTokenScoreFloats]. It holds until the next pass.
  Tensor score(const Wave& wave, const ModelWeights& weights);
  /// The same, keeping what backward() will need.
  Tensor forward(const Wave& wave, const ModelWeights& weights, const Dropout& dropout);
  /// Where backward() reads the loss's derivative by each scored token's logp.
  [[nodiscard]] const Tensor& slopes() const { return buffers_.head.slopes; }
  void backward(const Wave& wave, const ModelWeights& weights, const Dropout& dropout, Gradients& gradients);

 private:
  /// What a layer holds for its backward pass. Without a record, that is its input alone.
  struct Kept {
    const LayerRecord* record = nullptr;
    bool is_lean = false;
  };

  Tensor run(const Wave& wave, const ModelWeights& weights, const Dropout& dropout, bool for_backward);
  [[nodiscard]] Pass pass_over(const Wave& wave, const ModelWeights& weights, const Dropout& dropout) const;
  void pace();
  [[nodiscard]] Kept kept_by(std::int64_t layer, const Wave& wave) const;
  [[nodiscard]] LayerRecord record_of(const Kept& kept, const Chunk& chunk) const;

  Backend& backend_;
  Architecture model_;
  DecoderBuffers buffers_;
  std::unique_ptr<Attention> attention_;
  LayerInputs inputs_;
  Head head_;
  std::array<Event, 3> paced_;
};

}  // namespace dpo
