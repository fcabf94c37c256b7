#pragma once

#include <cstdint>

namespace dpo {

enum class DType : std::uint8_t { float32, bfloat16, float16, int32, uint8 };

constexpr std::int64_t size_of(DType type) {
  switch (type) {
    case DType::float32:
    case DType::int32: return 4;
    case DType::bfloat16:
    case DType::float16: return 2;
    case DType::uint8: break;
  }
  return 1;
}

}  // namespace dpo
