#include "io/chat/operators.hpp"

#include <cmath>

#include "io/chat/interpolation.hpp"
#include "io/chat/template_error.hpp"
#include "io/chat/text.hpp"

namespace dpo::jinja {
namespace {

[[noreturn]] void refuse_overflow() { fail("an integer passes the limit of 64 bits"); }

int64_t product(int64_t left, int64_t right) {
  int64_t result = 0;
  if (__builtin_mul_overflow(left, right, &result)) refuse_overflow();
  return result;
}

int64_t power(int64_t base, int64_t exponent) {
  if (exponent == 0) return 1;
  const int64_t root = power(base, exponent / 2);
  return product(product(root, exponent % 2 == 0 ? 1 : base), root);
}

/// Division rounds down and a remainder has the divisor's sign, unlike in C++.
int64_t compute_integers(Operator operation, int64_t left, int64_t right) {
  int64_t result = 0;
  switch (operation) {
    case Operator::kAdd:
      if (__builtin_add_overflow(left, right, &result)) refuse_overflow();
      return result;
    case Operator::kSubtract:
      if (__builtin_sub_overflow(left, right, &result)) refuse_overflow();
      return result;
    case Operator::kMultiply: return product(left, right);
    case Operator::kPower: return power(left, right);
    default: break;
  }
  if (right == 0) fail("a number is divided by zero");
  if (right == -1) return operation == Operator::kModulo ? 0 : product(left, right);
  const int64_t remainder = left % right;
  const bool rounded_up = remainder != 0 && (remainder < 0) != (right < 0);
  if (operation == Operator::kModulo) return rounded_up ? remainder + right : remainder;
  return left / right - (rounded_up ? 1 : 0);
}

double compute_floats(Operator operation, double left, double right) {
  switch (operation) {
    case Operator::kAdd: return left + right;
    case Operator::kSubtract: return left - right;
    case Operator::kMultiply: return left * right;
    case Operator::kPower: return std::pow(left, right);
    default: break;
  }
  if (right == 0) fail("a number is divided by zero");
  if (operation == Operator::kDivide) return left / right;
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  return operation == Operator::kModulo ? std::copysign(remainder, right) : std::round((left - remainder) / right);
}

Value compute_numbers(Operator operation, const Value& left, const Value& right) {
  const bool fractional = operation == Operator::kDivide || (operation == Operator::kPower && right.as_number() < 0);
  if (left.is<HugeInteger>() || right.is<HugeInteger>()) refuse_overflow();
  if (fractional || !left.is_integer() || !right.is_integer()) {
    return Value(compute_floats(operation, left.as_number(), right.as_number()));
  }
  return Value(compute_integers(operation, left.as_integer(), right.as_integer()));
}

Value add_texts(Workspace& space, const Value& left, const Value& right) {
  if (!left.is<Markup>() && !right.is<Markup>()) return Value(space.join(left.as_text(), right.as_text()));
  const auto escaped = [&](const Value& side) {
    return side.is<Markup>() ? side.as_text() : space.keep(html_escape(side.as_text()));
  };
  return Value(Markup{space.join(escaped(left), escaped(right))});
}

bool is_list_or_tuple(const Value& value) {
  return value.is<Sequence*>() && value.get<Sequence*>()->is_list_or_tuple();
}

Value add(Workspace& space, const Value& left, const Value& right) {
  if (left.is_text() && right.is_text()) return add_texts(space, left, right);
  const Sequence* a = left.sequence();
  const Sequence* b = right.sequence();
  if (a == nullptr || b == nullptr || a->kind != b->kind || !a->is_list_or_tuple()) {
    fail("{} cannot be added to {}", right.description(), left.description());
  }
  return Value(space.make<Sequence>(a->kind, space.join(a->items, b->items)));
}

Value repeat(Workspace& space, const Value& value, int64_t times) {
  if (value.is_text()) {
    std::string text;
    space.append_repeated(text, value.as_text(), times);
    return make_text(space, text);
  }
  if (!is_list_or_tuple(value)) value.fail_as("a number, a string or a list");
  const Sequence& list = *value.get<Sequence*>();
  const auto count = static_cast<size_t>(product(std::max<int64_t>(times, 0), std::ssize(list.items)));
  space.spend(count);
  const std::span<Value> items = space.make_array<Value>(count);
  for (size_t i = 0; i < count; ++i) items[i] = list.items[i % list.items.size()];
  return Value(space.make<Sequence>(list.kind, items));
}

}  // namespace

Value compute(Workspace& space, Operator operation, const Value& left, const Value& right) {
  if (operation == Operator::kModulo && left.is_text()) return percent_format(space, left.as_text(), right);
  left.require_defined();
  right.require_defined();
  if (left.is_number() && right.is_number()) return compute_numbers(operation, left, right);
  if (operation == Operator::kAdd) return add(space, left, right);
  if (operation != Operator::kMultiply) (left.is_number() ? right : left).fail_as("a number");
  return left.is_number() ? repeat(space, right, left.as_integer()) : repeat(space, left, right.as_integer());
}

Value negate(Workspace& space, const Value& number) {
  if (number.is<double>()) return Value(-number.as_number());
  return compute(space, Operator::kSubtract, Value::integer(0), number);
}

bool compare(Workspace& space, Operator operation, const Value& left, const Value& right) {
  const auto before = [&](const Value& first, const Value& second) { return less(space, first, second); };
  switch (operation) {
    case Operator::kEqual: return equal(space, left, right);
    case Operator::kNotEqual: return !equal(space, left, right);
    case Operator::kLess: return before(left, right);
    case Operator::kLessOrEqual: return before(left, right) || equal(space, left, right);
    case Operator::kGreater: return before(right, left);
    case Operator::kGreaterOrEqual: return before(right, left) || equal(space, left, right);
    default: return contains(space, right, left) == (operation == Operator::kIn);
  }
}

}  // namespace dpo::jinja
