#pragma once

#include <vector>

#include "kernels/arena.hpp"
#include "kernels/backend.hpp"
#include "src/model/layer.hpp"

namespace dpo {

class Gradients;
class ModelWeights;

inline constexpr const char* kHeadWeight = "lm_head.weight";

struct HeadBuffers {
  HeadBuffers() = default;
  HeadBuffers(Arena& arena, const Architecture& model, const DecoderShape& shape);

  Tensor selected;  ///< [scored, hidden_size]
  Tensor scales;    ///< float32 [scored]
  Tensor normed;    ///< [scored, hidden_size]
  Tensor logits;    ///< float32 [head rows, a slice of the vocabulary]; in sampling, all of it
  Tensor scores;    ///< float32 [scored, kTokenScoreFloats]
  Tensor d_logp;    ///< float32 [scored]
  Tensor d_logits;  ///< [scored or head rows, a slice], of each row's logp
  Tensor d_normed;  ///< [scored, hidden_size]
  Tensor weighted;  ///< [scored, hidden_size]: normed x d_logp, if lm_head trains
  // Of several slices:
  Tensor sums;          ///< float32 [scored, LogitSlice::kSumFloats]
  Tensor d_normed_sum;  ///< float32 [scored, hidden_size]
};

/// The final norm, lm_head and the log-softmax, on scored tokens only: a slice of the vocabulary at a time, and a block
/// of tokens within it. A reward model has `score` for lm_head, with a vocabulary of one, and no softmax.
///
/// The norm is in the last slice's unit. So the forward pass takes the slices from the last to the first, and the
/// backward pass starts with those that are still at hand.
class Head {
 public:
  Head(Backend& backend, const Architecture& model, const Layers& layers, const DecoderShape& shape,
       const HeadBuffers& buffers)
      : backend_(backend),
        model_(model),
        slices_(layers.head()),
        last_layer_(layers.units_of(layers.size() - 1)),
        shape_(shape),
        buffers_(buffers) {}

  /// A tied lm_head is absent: it is the embedding.
  static std::vector<Module> modules(const Architecture& model);
  /// By forward().
  [[nodiscard]] UnitRange first_needed() const { return {slices_.units.last(), 1}; }
  /// Fills the buffers' scores.
  void forward(const Wave& wave, const ModelWeights& weights, const Tensor& hidden, bool for_backward) const;
  /// From the buffers' d_logp. Leaves the last layer's weights on their way. `is_complete` is as Gradients::close() has
  /// it.
  void backward(const Wave& wave, const ModelWeights& weights, Gradients& gradients, bool is_complete,
                const Tensor& d_hidden) const;

 private:
  /// Scored tokens [first, first + count), by the slice that `unit` holds.
  struct Tile {
    const Wave& wave;
    int unit;
    Tensor lm_head;
    std::int64_t first, count;

    [[nodiscard]] Tensor rows_of(const Tensor& tensor) const { return tensor.row_range(first, count); }
  };

  [[nodiscard]] Norm norm(const Wave& wave, const UnitTensors& weights) const;
  [[nodiscard]] LogitSlice slice_of(const Tile& tile) const;
  [[nodiscard]] Tensor logits_of(const Tile& tile, std::int64_t first_column = 0) const;
  void score(const Tile& tile, const Tensor& d_logits) const;
  void draw(const Tile& tile) const;
  void differentiate(const Tile& tile, const Tensor& d_lm_head) const;

  Backend& backend_;
  const Architecture& model_;
  VocabularyUnits slices_;
  UnitRange last_layer_;
  DecoderShape shape_;
  HeadBuffers buffers_;
};

}  // namespace dpo
