#pragma once

#include <cstdint>

#include "kernels/tensor.hpp"

namespace dpo::math {

/// SplitMix64's output at place `counter` of stream `seed`. With no state, any rank can draw any value.
DPO_HOST_DEVICE std::uint64_t hash(std::uint64_t seed, std::uint64_t counter) {
  std::uint64_t bits = seed + (counter + 1) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31);
}

/// In [0, 1).
DPO_HOST_DEVICE float uniform(std::uint64_t bits) { return static_cast<float>(bits >> 40) * 0x1p-24F; }

}  // namespace dpo::math
