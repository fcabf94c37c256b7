#pragma once

#include "src/model/parameters.hpp"

namespace dpo {

/// All that the decoder knows of where weights live. Every rank makes the same calls in the same order.
class Weights {
 public:
  virtual ~Weights() = default;

  /// Starts the unit on its way, behind the work on the one that is acquired now.
  virtual void prefetch(int unit) = 0;
  /// The tensors hold for work that is queued before release(). One unit is acquired at a time.
  virtual UnitTensors acquire(int unit) = 0;
  virtual void release(int unit) = 0;
};

/// The same for gradients, which are float32 and are added to.
class Gradients {
 public:
  virtual ~Gradients() = default;

  virtual UnitTensors open(int unit) = 0;
  /// A tied table is opened twice in a wave, and is complete only the second time.
  virtual void close(int unit, bool is_complete) = 0;
};

/// A base model, and an adapter on it if there is one.
class ModelWeights {
 public:
  explicit ModelWeights(Weights& base, Weights* adapter = nullptr, const Adapter* settings = nullptr)
      : base_(&base), adapter_(adapter), settings_(settings) {}

  [[nodiscard]] const Adapter* adapter() const { return adapter_ != nullptr ? settings_ : nullptr; }

  /// `next` is prefetched; -1 is none.
  UnitTensors acquire(int unit, int next) const {
    UnitTensors tensors = base_->acquire(unit);
    if (adapter_ != nullptr) {
      const UnitTensors added = adapter_->acquire(unit);
      for (int module = 0; module < kModules; ++module) {
        const ModuleTensors& own = added.modules[module];
        if (own.weight || own.exact) tensors.modules[module] = own;  // a whole copy
        tensors.modules[module].lora_a = own.lora_a;
        tensors.modules[module].lora_b = own.lora_b;
      }
    }
    if (next >= 0) base_->prefetch(next);
    if (next >= 0 && adapter_ != nullptr) adapter_->prefetch(next);
    return tensors;
  }

  void release(int unit) const {
    base_->release(unit);
    if (adapter_ != nullptr) adapter_->release(unit);
  }

 private:
  Weights* base_;
  Weights* adapter_;
  const Adapter* settings_;
};

}  // namespace dpo
