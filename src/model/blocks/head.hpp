#pragma once

#include <vector>

#include "kernels/arena.hpp"
#include "kernels/backend.hpp"
#include "src/model/architecture.hpp"
#include "src/model/decoder_shape.hpp"

namespace dpo {

inline constexpr const char* kHeadWeight = "lm_head.weight";

struct HeadBuffers {
  HeadBuffers() = default;
  HeadBuffers(Arena& arena, const Architecture& model, const DecoderShape& shape);

  Tensor selected;  ///< [scored, hidden_size]
  Tensor scales;    ///< float32 [scored]
  Tensor normed;    ///< [scored, hidden_size]
  Tensor logits;    ///< float32 [head rows, vocabulary]
  Tensor scores;    ///< float32 [scored, kTokenScoreFloats]
  Tensor d_logp;    ///< float32 [scored]
  Tensor d_logits;  ///< [scored or head rows, vocabulary], of each row's logp
  Tensor d_normed;  ///< [scored, hidden_size]
  Tensor weighted;  ///< [scored, hidden_size]: normed x d_logp, if lm_head trains
};

/// The final norm, lm_head and the log-softmax, on scored tokens only and a block of them at a time. A reward model
/// has `score` for lm_head, with a vocabulary of one, and no softmax.
class Head {
 public:
  Head(Backend& backend, const Architecture& model, const DecoderShape& shape, const HeadBuffers& buffers)
      : backend_(backend), model_(model), shape_(shape), buffers_(buffers) {}

  /// A tied lm_head is absent: it is the embedding.
  static std::vector<Module> modules(const Architecture& model);
  /// Fills the buffers' scores.
  void forward(const Wave& wave, const UnitTensors& weights, const Tensor& hidden, bool for_backward) const;
  /// From the buffers' d_logp.
  void backward(const Wave& wave, const UnitTensors& weights, const UnitTensors& gradients,
                const Tensor& d_hidden) const;

 private:
  [[nodiscard]] Norm norm(const Wave& wave, const UnitTensors& weights) const;
  void score(const Wave& wave, const Tensor& lm_head, std::int64_t first, std::int64_t count,
             const Tensor& d_logits) const;

  Backend& backend_;
  const Architecture& model_;
  DecoderShape shape_;
  HeadBuffers buffers_;
};

}  // namespace dpo
