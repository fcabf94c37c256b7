#pragma once

#include <cstdint>

#include "kernels/tensor.hpp"

namespace dpo::math {

/// The threads that share one call of a formula: a warp on a GPU, and a single one on the CPU. Each takes every Size-th
/// value from its `lane` on. All of them call each function, and results do not depend on timing.
template <int Size>
struct Team {
  static constexpr int kSize = Size;
  int lane;

  template <typename T>
  [[nodiscard]] DPO_HOST_DEVICE T sum(T value) const {
    for (int distance = Size / 2; distance > 0; distance /= 2) value += of_lane(value, lane ^ distance);
    return value;
  }
  template <typename T>
  [[nodiscard]] DPO_HOST_DEVICE T largest(T value) const {
    for (int distance = Size / 2; distance > 0; distance /= 2) {
      const T other = of_lane(value, lane ^ distance);
      if (other > value) value = other;
    }
    return value;
  }
  /// Over the lanes below this one.
  [[nodiscard]] DPO_HOST_DEVICE std::int32_t sum_before(std::int32_t value) const {
    std::int32_t sum = value;
    for (int distance = 1; distance < Size; distance *= 2) {
      const std::int32_t other = of_lane(sum, lane - distance);
      if (lane >= distance) sum += other;
    }
    return sum - value;
  }
  /// After it, each sees what the others wrote.
  DPO_HOST_DEVICE void meet() const {
#ifdef __CUDA_ARCH__
    if constexpr (Size > 1) __syncwarp();
#endif
  }

 private:
  template <typename T>
  static DPO_HOST_DEVICE T of_lane(T value, [[maybe_unused]] int other) {
#ifdef __CUDA_ARCH__
    if constexpr (Size > 1) value = __shfl_sync(~0U, value, other);
#endif
    return value;
  }
};

template <typename Formula, int Size>
struct InTeams {
  Formula formula;

  DPO_HOST_DEVICE void operator()(std::int64_t thread) const {
    formula(thread / Size, Team<Size>{static_cast<int>(thread % Size)});
  }
};

/// Calls formula(index, team) for each index below `count`.
template <typename Launcher, typename Formula>
void in_teams(const Launcher& launcher, const char* label, std::int64_t count, const Formula& formula) {
  constexpr int kSize = Launcher::kWidth == 1 ? 1 : 32;
  launcher.each(label, count * kSize, InTeams<Formula, kSize>{formula});
}

}  // namespace dpo::math
