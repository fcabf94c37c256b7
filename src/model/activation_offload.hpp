#pragma once

#include <array>
#include <vector>

#include "kernels/device.hpp"

namespace dpo {

/// One tensor of each layer, from the forward pass until the backward pass.
struct LayerTensors {
  std::vector<Tensor> device;  ///< by layer; or two that take turns, one travelling while a layer works on the other
  std::vector<Tensor> host;    ///< by layer, if they travel

  [[nodiscard]] const Tensor& of(std::int64_t layer) const { return device[layer % device.size()]; }
};

/// Moves LayerTensors to the host and back, if they have a place there. `rows` are the layer's that are in use.
class ActivationOffload {
 public:
  ActivationOffload(Device& device, const LayerTensors& tensors)
      : device_(device),
        tensors_(tensors),
        computed_(device.make_event()),
        moved_{device.make_event(), device.make_event()} {}

  /// Call when the layer's tensor is whole, and before the next layer's is written.
  void save(std::int64_t layer, std::int64_t rows) const {
    if (tensors_.host.empty()) return;
    if (rows > 0) move(tensors_.host[layer], tensors_.of(layer).top(rows), layer);
    device_.wait(Stream::compute, moved_[(layer + 1) % 2]);  // the next one's buffer is free once that has left
  }

  /// Call before the layer's backward. It sends for that of the layer below.
  void restore(std::int64_t layer, std::int64_t rows_below) const {
    if (tensors_.host.empty()) return;
    device_.wait(Stream::compute, moved_[layer % 2]);
    if (layer > 0 && rows_below > 0) move(tensors_.of(layer - 1), tensors_.host[layer - 1].top(rows_below), layer - 1);
  }

 private:
  void move(const Tensor& to, const Tensor& from, std::int64_t layer) const {
    device_.record(computed_, Stream::compute);
    device_.wait(Stream::offload, computed_);
    device_.copy(to, from, Stream::offload);
    device_.record(moved_[layer % 2], Stream::offload);
  }

  Device& device_;
  const LayerTensors& tensors_;
  Event computed_;
  std::array<Event, 2> moved_;
};

}  // namespace dpo
