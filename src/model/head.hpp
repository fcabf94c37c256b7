#pragma once

#include "kernels/backend.hpp"
#include "src/model/decoder_buffers.hpp"
#include "src/model/parameters.hpp"

namespace dpo {

/// The final norm, the output table and the log-softmax, on scored tokens only and a block of them at a time.
class Head {
 public:
  Head(Backend& backend, const Architecture& model, const DecoderBuffers& buffers)
      : backend_(backend),
        epsilon_(model.norm_epsilon),
        norm_offset_(model.norm_offset),
        shape_(buffers.shape),
        buffers_(buffers.head) {}

  /// Fills the buffers' scores.
  void forward(const Wave& wave, const UnitTensors& weights, const Tensor& hidden, bool for_backward) const;
  /// From the buffers' slopes.
  void backward(const Wave& wave, const UnitTensors& weights, const UnitTensors& gradients,
                const Tensor& d_hidden) const;

 private:
  [[nodiscard]] Norm norm(const Wave& wave, const UnitTensors& weights) const;
  void score(const Wave& wave, const Tensor& table, std::int64_t first, std::int64_t count,
             const Tensor& d_logits) const;

  Backend& backend_;
  float epsilon_, norm_offset_;
  DecoderShape shape_;
  HeadBuffers buffers_;
};

}  // namespace dpo
