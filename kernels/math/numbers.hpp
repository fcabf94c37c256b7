#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "kernels/tensor.hpp"

namespace dpo::math {

struct BFloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

template <typename To, typename From>
DPO_HOST_DEVICE To same_bits(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

/// A product that is rounded before anything is added to it. The host build turns contraction off instead.
DPO_HOST_DEVICE float rounded_product(float left, float right) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(left, right);
#else
  return left * right;
#endif
}

DPO_HOST_DEVICE float widen(float value) { return value; }
DPO_HOST_DEVICE float widen(BFloat16 value) { return same_bits<float>(std::uint32_t{value.bits} << 16); }
DPO_HOST_DEVICE float widen(Float16 value) {
  const std::uint32_t magnitude = (value.bits & 0x7FFFU) << 13;
  // Multiplying moves the exponent's bias, and gets subnormal values right too.
  const float size =
      magnitude >= 0x0F800000U ? same_bits<float>(magnitude | 0x7F800000U) : same_bits<float>(magnitude) * 0x1p112F;
  return (value.bits & 0x8000U) != 0 ? -size : size;
}

// Each rounds to nearest, ties to even.
DPO_HOST_DEVICE void narrow(float& to, float value) { to = value; }
DPO_HOST_DEVICE void narrow(BFloat16& to, float value) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
#else
  const auto bits = same_bits<std::uint32_t>(value);
  to.bits = std::isnan(value) ? 0x7FC0U : (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
#endif
}
DPO_HOST_DEVICE void narrow(Float16& to, float value) {
  const auto bits = same_bits<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  std::uint32_t half = 0;
  if (magnitude >= 0x47800000U) {
    half = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
  } else if (magnitude < 0x38800000U) {  // subnormal: adding 0.5 makes the hardware round at the right bit
    half = same_bits<std::uint32_t>(same_bits<float>(magnitude) + 0.5F) - 0x3F000000U;
  } else {
    half = (magnitude - 0x38000000U + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
  }
  to.bits = half | ((bits >> 16) & 0x8000U);
}

/// `Width` neighbours in float32. A GPU thread moves 8, since loads under 16 bytes waste over half its bandwidth.
template <int Width>
struct Floats {
  float at[Width];
};

template <typename T, int Width>
struct alignas(sizeof(T) * Width < 16 ? sizeof(T) * Width : 16) Stored {
  T at[Width];
};

/// Whole words, or nvcc splits a load into 2-byte ones.
template <typename T, int Width>
using Words = std::conditional_t<Width == 1, Stored<T, 1>, Stored<std::uint32_t, sizeof(T) * Width / 4>>;

/// Neighbours that a GPU thread has loaded, and widens later: its next loads need not wait for them.
template <typename T, int Width>
struct Packed {
  Words<T, Width> words;

  static DPO_HOST_DEVICE Packed from(const T* first) { return {*reinterpret_cast<const Words<T, Width>*>(first)}; }
  static DPO_HOST_DEVICE Packed of(const Floats<Width>& values) {
    Stored<T, Width> stored;
    for (int i = 0; i < Width; ++i) narrow(stored.at[i], values.at[i]);
    return {same_bits<Words<T, Width>>(stored)};
  }
  [[nodiscard]] DPO_HOST_DEVICE Floats<Width> floats() const {
    const auto stored = same_bits<Stored<T, Width>>(words);
    Floats<Width> values;
    for (int i = 0; i < Width; ++i) values.at[i] = widen(stored.at[i]);
    return values;
  }
};

template <int Width, typename T>
DPO_HOST_DEVICE Floats<Width> load(const T* from) {
#ifdef __CUDA_ARCH__
  return Packed<T, Width>::from(from).floats();
#else
  Floats<Width> values;
  for (int i = 0; i < Width; ++i) values.at[i] = widen(from[i]);
  return values;
#endif
}

template <int Width, typename T>
DPO_HOST_DEVICE void store(T* to, const Floats<Width>& values) {
#ifdef __CUDA_ARCH__
  Stored<T, Width> stored;
  for (int i = 0; i < Width; ++i) narrow(stored.at[i], values.at[i]);
  if constexpr (sizeof stored == 16) {
    // One integer, since nvcc often splits a struct's store. Cast as a whole, it would pass through local memory.
    const auto halves = same_bits<Stored<std::uint64_t, 2>>(stored);
    *reinterpret_cast<__uint128_t*>(to) = __uint128_t{halves.at[1]} << 64 | halves.at[0];
  } else {
    *reinterpret_cast<Words<T, Width>*>(to) = same_bits<Words<T, Width>>(stored);
  }
#else
  for (int i = 0; i < Width; ++i) narrow(to[i], values.at[i]);
#endif
}

/// Calls `action` with a value of the C++ type that a model computes in.
template <typename Action>
void with_compute_type(DType type, const Action& action) {
  if (type == DType::float32) return action(float{});
  if (type == DType::bfloat16) return action(BFloat16{});
  throw std::logic_error("an operation was given a tensor of the wrong type");
}

/// The same for the types that checkpoints hold.
template <typename Action>
void with_stored_type(DType type, const Action& action) {
  if (type == DType::float16) return action(Float16{});
  with_compute_type(type, action);
}

}  // namespace dpo::math
