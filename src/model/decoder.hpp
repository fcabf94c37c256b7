#pragma once

#include <array>

#include "kernels/backend.hpp"
#include "src/model/blocks/embedding.hpp"
#include "src/model/decoder_buffers.hpp"
#include "src/model/layer_pass.hpp"
#include "src/model/weights.hpp"

namespace dpo {

/// The one decoder of all families. A wave goes through it layer by layer, so each unit is fetched once a pass.
class Decoder {
 public:
  Decoder(Backend& backend, Architecture model, const DecoderBuffers& buffers);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  /// The TokenScore of each scored token: float32 [scored, kTokenScoreFloats]. It holds until the next pass. Ranks that
  /// share a wave all get those of its whole examples.
  Tensor score(const Wave& wave, const ModelWeights& weights);
  /// The same, saving what backward() will need.
  Tensor forward(const Wave& wave, const ModelWeights& weights, const Dropout& dropout);
  /// Where backward() reads the loss's derivative by each scored token's logp.
  [[nodiscard]] const Tensor& d_logp(const Wave& wave) const {
    return wave.is_shared() ? buffers_.pieces.d_logp : buffers_.head.d_logp;
  }
  /// After the policy's pass, sets each example's router_loss. backward() adds `weight` times the gradient of their
  /// sum.
  void balance_routers(const Wave& wave, double weight);
  void backward(const Wave& wave, const ModelWeights& weights, const Dropout& dropout, Gradients& gradients);

 private:
  Tensor run(const Wave& wave, const ModelWeights& weights, const Dropout& dropout, bool for_backward);
  [[nodiscard]] Pass pass_over(const Wave& wave, const ModelWeights& weights, const Dropout& dropout);
  void pace();

  Backend& backend_;
  Architecture model_;
  DecoderBuffers buffers_;
  Layers layers_;
  Embedding embedding_;
  Head head_;
  ActivationOffload inputs_, attention_;
  PieceExchange pieces_;
  std::array<Event, 3> paced_;
};

}  // namespace dpo
