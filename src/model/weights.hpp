#pragma once

#include "src/model/parameters.hpp"

namespace dpo {

/// All that the decoder knows of where weights live. Every rank makes the same calls in the same order.
class Weights {
 public:
  virtual ~Weights() = default;

  /// Starts the unit on its way, behind the work on those that are acquired now.
  virtual void prefetch(int unit) = 0;
  /// The tensors hold for work that is queued before release(). One layer's units are acquired at a time.
  virtual UnitTensors acquire(int unit) = 0;
  /// The same, with a trained embedding in float32 too.
  virtual UnitTensors acquire_for_look_up(int unit) { return acquire(unit); }
  virtual void release(int unit) = 0;
};

/// The same for gradients, which are float32 and are added to.
class Gradients {
 public:
  virtual ~Gradients() = default;

  virtual UnitTensors open(int unit) = 0;
  /// A tied embedding is opened twice in a wave, and is complete only the second time.
  virtual void close(int unit, bool is_complete) = 0;
};

/// A base model, and an adapter on it if there is one.
class ModelWeights {
 public:
  explicit ModelWeights(Weights& base, Weights* adapter = nullptr, const Adapter* settings = nullptr)
      : stores_{&base}, adapter_(adapter != nullptr ? settings : nullptr) {
    if (adapter != nullptr) stores_.push_back(adapter);
  }

  [[nodiscard]] const Adapter* adapter() const { return adapter_; }

  /// `next` is prefetched.
  [[nodiscard]] UnitTensors acquire(UnitRange units, UnitRange next,
                                    UnitTensors (Weights::*way)(int) = &Weights::acquire) const {
    UnitTensors tensors;
    each(units, [&](Weights& store, int unit) { tensors.overlay((store.*way)(unit)); });
    each(next, [](Weights& store, int unit) { store.prefetch(unit); });
    return tensors;
  }

  void release(UnitRange units) const {
    each(units, [](Weights& store, int unit) { store.release(unit); });
  }

 private:
  template <typename Action>
  void each(UnitRange units, const Action& action) const {
    for (Weights* store : stores_) {
      for (int unit = units.first; unit < units.end(); ++unit) action(*store, unit);
    }
  }

  std::vector<Weights*> stores_;
  const Adapter* adapter_;
};

}  // namespace dpo
