#pragma once

#include <vector>

#include "kernels/arena.hpp"
#include "kernels/backend.hpp"
#include "src/model/decoder_shape.hpp"
#include "src/model/module.hpp"

namespace dpo {

/// A linear module's memory for DoRA. The gains are its own, and a layer's modules take turns in the rest.
struct DoraBuffers {
  RowGains gains;          ///< float32 [outputs]
  Tensor by_a;             ///< float32 [outputs + LoRA columns, LoRA columns]
  Tensor product;          ///< float32 [tokens, outputs]
  Tensor dropped_product;  ///< likewise, with dropout
  Tensor d_product;        ///< [tokens, outputs], with LoRA columns
  Tensor d_magnitudes;     ///< float32 [outputs]
};

/// By module, for a layer that has `modules`. The gains come from `prepared`.
std::vector<DoraBuffers> take_dora_buffers(Arena& arena, Arena& prepared, const std::vector<Module>& modules,
                                           const DecoderShape& shape);

/// What DoRA adds to a Linear. With V = W + scale B A, output j of the product z = x V' is multiplied by
/// magnitude j / |row j of V|. As in PEFT, no gradient passes through that norm.
class Dora {
 public:
  Dora(Backend& backend, const AdapterPlacement& adapter, const DoraBuffers& buffers)
      : backend_(backend), adapter_(adapter), buffers_(buffers) {}

  /// Sets the gains, once the adapter has been placed.
  void measure_rows(float scale, const Tensor& magnitudes) const;

  /// Room for z, in float32: a gain near 1 would be lost on a rounded product.
  [[nodiscard]] Tensor product(std::int64_t tokens) const { return buffers_.product.top(tokens); }
  /// Room for z of the dropped inputs.
  [[nodiscard]] Tensor dropped_product(std::int64_t tokens) const { return buffers_.dropped_product.top(tokens); }

  /// y = z + (gain - 1) scaled + bias + addend, where `scaled` is z, or that of the dropped inputs.
  void forward(const Tensor& y, const Tensor& z, const Tensor& scaled, const Tensor& bias, const Tensor& addend) const {
    backend_.magnify(y, z, scaled, buffers_.gains.excess, bias, addend);
  }
  /// Adds to `d_magnitudes`, overwrites `scaled`, and returns gain x dy, with LoRA columns.
  [[nodiscard]] Tensor backward(const Tensor& dy, const Tensor& scaled, const Tensor& d_magnitudes) const;
  /// Makes that (gain - 1) x dy, and leaves its LoRA columns.
  void keep_excess(const Tensor& dy) const;

 private:
  Backend& backend_;
  AdapterPlacement adapter_;
  DoraBuffers buffers_;
};

}  // namespace dpo
