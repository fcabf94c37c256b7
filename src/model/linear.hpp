#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/backend.hpp"
#include "src/model/dora.hpp"
#include "src/model/fp8_matmul.hpp"
#include "src/model/module.hpp"

namespace dpo {

/// One adapted projection of a module.
struct AdaptedProjection {
  std::int64_t first_output, outputs, rank;
  float scale;
};

/// What is as an earlier Linear of the same weights left it.
struct Prepared {
  bool forward = false;   ///< the LoRA columns, DoRA's norms and the weight's FP8 copy
  bool backward = false;  ///< the transposed FP8 copy
};

/// y = x W' + b, with LoRA if it has an adapter, and DoRA if that has magnitudes.
///
/// The frozen weight and its activations have spare rows and columns, the LoRA columns. The adapter is written there,
/// [W B; A 0], and t = scale x A' beside x. Then y = [x t] [W B]' is one matmul, and so is dx = [dy dt] [W; A]. Adding
/// the adapter's share in a matmul of its own would read and write each of y and dx once more, and round twice.
class Linear {
 public:
  /// Writes the adapter beside the weight and measures DoRA's norms, unless those are `prepared`. `identity` tells this
  /// module's dropout masks from all others'. The adapter's own thin matmuls are never FP8.
  Linear(Backend& backend, const ModuleTensors& weights, const std::vector<AdaptedProjection>& adapted,
         std::uint64_t identity, const Fp8Buffers& fp8, const DoraBuffers* dora = nullptr, Prepared prepared = {});

  /// y also gets `addend`, if there is one. Without `y` it only fills the LoRA columns of `x`, for backward().
  void forward(const Tensor& x, const Tensor& y, const Tensor& addend, const std::optional<LoraDropout>& dropout) const;
  /// Adds to `gradients`, uses the LoRA columns of `dy`, and writes `dx` if there is one.
  void backward(const Tensor& x, const Tensor& dy, const Tensor& dx, const ModuleTensors& gradients,
                const std::optional<LoraDropout>& dropout) const;

  /// Where the kernel that produces the next forward()'s `x` is to write it in FP8 too, which spares a pass over it.
  /// Nowhere if that product is not FP8.
  [[nodiscard]] Operand room_for_x(const Tensor& x) const { return forward_.room_for(x, adapter_.columns); }

  /// forward() into `y`, which is `glu`'s gate and up, and then Backend::glu(); see Backend::matmul_glu().
  void forward_glu(const Tensor& x, const Tensor& y, const Glu& glu, const Tensor& out, bool keeps,
                   const std::optional<LoraDropout>& dropout) const;
  /// backward() for an `x` that came from `glu`, whose tensors then become their gradients. `dx` is scratch.
  void backward_glu(const Tensor& x, const Tensor& dy, const Tensor& dx, const Glu& glu, const ModuleTensors& gradients,
                    const std::optional<LoraDropout>& dropout) const;

 private:
  /// The two large matmuls, with their operands rounded if they are FP8.
  [[nodiscard]] Matmul forward_product(const Tensor& x, const Tensor& y, const Tensor& addend) const;
  [[nodiscard]] Matmul backward_product(const Tensor& dy, const Tensor& dx, bool has_adapter) const;
  [[nodiscard]] Tensor lora_columns_of(const Tensor& tensor) const;
  [[nodiscard]] Tensor placed_a() const;
  [[nodiscard]] Tensor widened(const Tensor& tensor) const;
  /// The LoRA columns, or the rows of A, that belong to one adapted projection.
  [[nodiscard]] Tensor columns_of(const Tensor& lora_columns, int part) const;
  [[nodiscard]] Tensor rows_of(const Tensor& a, int part) const;
  [[nodiscard]] LoraDropout dropout_of(const std::optional<LoraDropout>& dropout, int part) const;
  /// Zeroes the LoRA columns that belong to no projection.
  void pad(const Tensor& lora_columns) const;
  void adapter_forward(const Tensor& x, const std::optional<LoraDropout>& dropout) const;
  /// What DoRA's gains act on: [x t] [W B]', in float32. Under dropout, each projection has its own dropped x.
  [[nodiscard]] Tensor scaled_product(const Tensor& x, const std::optional<LoraDropout>& dropout) const;
  [[nodiscard]] Tensor weight_of(int part) const;
  [[nodiscard]] Tensor outputs_of(const Tensor& y, int part) const;
  /// Adds to all `gradients`, and returns that of the large product: `dy`, unless DoRA scales it.
  Tensor add_gradients(const Tensor& x, const Tensor& dy, const ModuleTensors& gradients,
                       const std::optional<LoraDropout>& dropout) const;
  void weight_backward(const Tensor& x, const Tensor& dy, const Tensor& d_weight) const;
  void adapter_backward(const Tensor& x, const Tensor& dy, const ModuleTensors& gradients,
                        const std::optional<LoraDropout>& dropout) const;

  Backend& backend_;
  Tensor weight_, bias_;
  AdapterPlacement adapter_;
  int parts_ = 0;
  float scale_ = 0;  ///< of the first; the others' A is placed with a gain that makes up the difference
  bool has_one_scale_ = true;
  std::uint64_t identity_;
  std::optional<Dora> dora_;
  Fp8Buffers fp8_;
  mutable WeightOperands forward_, backward_;
};

}  // namespace dpo
