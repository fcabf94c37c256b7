#pragma once

#include <cstdint>

#include "io/chat/value.hpp"

namespace dpo::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

/// For kAdd to kPower. Integers have 64 bits; a result that needs more is refused.
Value compute(Workspace& space, Operator operation, const Value& left, const Value& right);
Value negate(Workspace& space, const Value& number);

/// For kEqual to kNotIn.
bool compare(Workspace& space, Operator operation, const Value& left, const Value& right);

}  // namespace dpo::jinja
