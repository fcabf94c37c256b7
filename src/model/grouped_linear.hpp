#pragma once

#include "kernels/arena.hpp"
#include "kernels/backend.hpp"
#include "src/model/decoder_shape.hpp"
#include "src/model/module.hpp"

namespace dpo {

/// What the products of experts work in. All are vectors.
struct GroupedBuffers {
  GroupedBuffers() = default;
  /// For so many `rows`, and `experts` whose matrices have at most `values`, and `outputs`.
  GroupedBuffers(Arena& arena, const DecoderShape& shape, std::int64_t rows, std::int64_t experts, std::int64_t values,
                 std::int64_t outputs);

  Tensor dequantized;  ///< the matrices of a few experts
  Tensor t;            ///< [rows, rank], or its gradient
  Tensor b, d_b;       ///< [experts x rank, outputs], as A is stacked. `d_b` is float32
};

/// y = x W', where each row has the W of its expert. With LoRA, t B' for t = scale x A' is a few more terms of the
/// same sums, so W + B A is never formed, and y is written once.
class GroupedLinear {
 public:
  /// `offsets` are those of a GroupedMatmul.
  GroupedLinear(Backend& backend, const Stack& stack, const ModuleTensors& weights, const Tensor& offsets,
                const GroupedBuffers& buffers)
      : backend_(backend), stack_(stack), weights_(weights), offsets_(offsets), buffers_(buffers) {}

  /// `biases` and their `weights` are optional, as in a GroupedMatmul.
  void forward(const Tensor& x, const Tensor& y, const Tensor& biases, const Tensor& weights) const;
  /// Adds to `gradients`, and writes `dx`, which may be `x`. It reads `x` only if is_trained(gradients).
  void backward(const Tensor& x, const Tensor& dy, const Tensor& dx, const ModuleTensors& gradients) const;
  [[nodiscard]] static bool is_trained(const ModuleTensors& gradients) { return gradients.weight || gradients.lora_a; }

 private:
  /// Its right operand is the weights, which may have to be dequantized.
  void multiply(const GroupedMatmul& product) const;
  [[nodiscard]] std::int64_t rank() const { return weights_.lora_a.rows / stack_.experts; }
  /// Of the experts whose matrices are here. Only they may have rows.
  [[nodiscard]] Tensor held_offsets() const {
    return offsets_.row_range(weights_.first_expert, weights_.weight.rows / stack_.rows + 1);
  }
  /// scale x factors', in the buffer t.
  [[nodiscard]] Tensor project(const Tensor& x, const Tensor& factors) const;
  [[nodiscard]] Tensor stack_b(std::int64_t outputs) const;

  Backend& backend_;
  Stack stack_;
  const ModuleTensors& weights_;
  Tensor offsets_;
  const GroupedBuffers& buffers_;
};

}  // namespace dpo
