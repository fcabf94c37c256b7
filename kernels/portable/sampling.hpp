#pragma once

#include "kernels/math/sampling.hpp"
#include "kernels/portable/launcher.hpp"

namespace dpo::portable {

/// A thread has whole rows.
struct OneLane {
  static constexpr int kCount = 1, kWidth = 1;
  using Sum = double;

  DPO_HOST_DEVICE static int index() { return 0; }
  template <typename T>
  DPO_HOST_DEVICE static T sum(T value) {
    return value;
  }
  DPO_HOST_DEVICE static math::Runner fastest(math::Runner own) { return own; }
};

inline void choose_tokens(const Launcher& launcher, const TokenChoice& choice) {
  launcher.tasks("choose_tokens", choice.logits.rows, choice.logits.columns, [=](std::int64_t row) {
    *choice.tokens.row<std::int32_t>(row) = math::ChoiceRow<OneLane>(choice, row).choose();
  });
}

}  // namespace dpo::portable
