#pragma once

#include <vector>

#include "kernels/backend.hpp"
#include "src/model/layer.hpp"

namespace dpo {

class Gradients;
class ModelWeights;

/// The modules of the embedding's units and of the head's, which are the same units in a tied model. The final norm is
/// in the last of them.
enum EndModules : std::uint8_t { kVocabularyMatrix, kFinalNorm };

/// From ids to the first layer's input, and to the rows of a per-layer embedding, a slice of the vocabulary at a time.
class Embedding {
 public:
  Embedding(Backend& backend, const Architecture& model, const Layers& layers, const SharedActivations& shared);

  static std::vector<Module> modules(const Architecture& model);

  /// Leaves the first layer's weights on their way.
  void forward(const Wave& wave, const ModelWeights& weights, const Tensor& hidden) const;
  /// Overwrites `d_hidden`, which is no tensor if the embedding is frozen.
  void backward(const Wave& wave, Gradients& gradients, const Tensor& d_hidden) const;

 private:
  void look_up(const Wave& wave, const ModelWeights& weights, const VocabularyUnits& table, const Tensor& rows) const;
  void add_gradients(const Wave& wave, Gradients& gradients, const VocabularyUnits& table, const Tensor& d_rows) const;

  Backend& backend_;
  const Architecture& model_;
  const Layers& layers_;
  SharedActivation per_layer_;  ///< no tensors without a per-layer embedding
};

}  // namespace dpo
