#pragma once

#include <optional>

#include "kernels/backend.hpp"
#include "src/model/decoder_buffers.hpp"
#include "src/model/linear.hpp"

namespace dpo {

/// What all layers share during one pass over a wave.
struct Pass {
  Backend& backend;
  Attention& attention;
  const Architecture& model;
  const LayerScratch& scratch;
  const WaveTables& tables;
  const Adapter* adapter;
  Dropout dropout;  ///< without row keys; a probability of 0 is off
};

/// A decoder layer, for as long as its weights are acquired. Tensors are the rows of `chunk`.
class Layer {
 public:
  Layer(const Pass& pass, std::int64_t index, const UnitTensors& weights);

  /// `output` may be `input`. Without an `output`, it only fills the record, which may save the last product.
  void forward(const Chunk& chunk, const Tensor& input, const LayerRecord& record, const Tensor& output) const;
  /// Computes again what a lean record left out.
  void complete(const Chunk& chunk, const Tensor& input, const LayerRecord& record) const;
  /// Turns `d_hidden` from the output's gradient into the input's, unless nothing below is trained.
  void backward(const Chunk& chunk, const Tensor& input, const LayerRecord& record, const Tensor& d_hidden,
                const UnitTensors& gradients, bool trains_below) const;

 private:
  [[nodiscard]] Linear linear(Module module) const;
  /// The tokens whose outputs matter. Of the others, the last layer needs only the keys and values.
  [[nodiscard]] Chunk wanted_part(const Chunk& chunk) const;
  void attend(const Chunk& chunk, const Tensor& input, const LayerRecord& record) const;
  /// All that follows attention, on the wanted tokens.
  void finish(const Chunk& chunk, const Tensor& input, const LayerRecord& record, const Tensor& output) const;
  void finish_backward(const Chunk& chunk, const LayerRecord& record, const Tensor& d_hidden, const Tensor& d_context,
                       const UnitTensors& gradients) const;
  [[nodiscard]] Tensor gradient_for(const Tensor& x) const;
  void gather_context(const Chunk& chunk, const LayerRecord& record) const;
  void activate(const LayerRecord& record) const;
  /// The input of attention or the MLP: the residual stream, through the family's norm if it has one.
  void enter_branch(const Norm& input_norm, const Tensor& out) const;
  void enter_branch_backward(const Norm& input_norm, const Tensor& d_out, const Tensor& d_hidden,
                             const Tensor& d_weight) const;
  /// out = residual + the branch's last product, through the family's norm if it has one. `out` is optional.
  void leave_branch(const Linear& last, const Tensor& x, const Norm& output_norm, const Tensor& residual,
                    const Tensor& out, const std::optional<AdapterDropout>& masks) const;
  /// The gradient of that product.
  [[nodiscard]] Tensor leave_branch_backward(const Norm& output_norm, const Tensor& d_hidden,
                                             const Tensor& d_weight) const;
  [[nodiscard]] Norm norm(Module module, const Tensor& input, const Tensor& scales) const;
  [[nodiscard]] Tensor queries_of(const Tensor& qkv) const;
  [[nodiscard]] Tensor keys_of(const Tensor& qkv) const;
  /// `step` is Backend::rotate or its backward.
  void rotate(void (Backend::*step)(const Rotation&), const Chunk& chunk, const Tensor& packed,
              const Tensor& spread) const;
  [[nodiscard]] AttentionCall attention_call(const Chunk& chunk, const LayerRecord& record) const;
  [[nodiscard]] std::optional<AdapterDropout> dropout(const Chunk& chunk) const;

  const Pass& pass_;
  Backend& backend_;
  std::int64_t index_;
  UnitTensors weights_;
  Linear qkv_, output_, gate_up_, down_;
};

}  // namespace dpo
