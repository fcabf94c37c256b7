#include "io/chat/interpolation.hpp"

#include <fmt/printf.h>

#include <algorithm>
#include <charconv>

#include "io/chat/printing.hpp"
#include "io/chat/template_error.hpp"

namespace dpo::jinja {
namespace {

constexpr size_t kMissing = std::string_view::npos;
/// Holds "+08.3f", and bounds a width.
constexpr size_t kLongestSpecification = 7;

[[noreturn]] void refuse_field(std::string_view field) { fail("the format '{}' is not supported", field); }

/// A specification that ends in a number's type means the same to Python and to fmt.
std::string format_number(const Value& value, std::string_view specification, bool printf_style) {
  const bool whole = std::string_view("dxXo").find(specification.back()) != kMissing;
  const bool real = std::string_view("feEgG").find(specification.back()) != kMissing;
  if ((!whole && !real) || specification.size() > kLongestSpecification) refuse_field(specification);
  const auto format = [&](auto number) {
    if (printf_style) return fmt::sprintf(fmt::format("%{}", specification), number);
    return fmt::format(fmt::runtime(fmt::format("{{:{}}}", specification)), number);
  };
  try {
    return whole ? format(value.as_integer()) : format(value.as_number());
  } catch (const fmt::format_error&) {
    refuse_field(specification);
  }
}

/// `next` counts the fields that have no name.
Value field_argument(const Call& call, std::string_view name, size_t& next) {
  for (const Keyword& keyword : call.keywords) {
    if (keyword.name == name) return keyword.value;
  }
  size_t index = name.empty() ? next++ : kMissing;
  const char* end = name.data() + name.size();
  if (std::from_chars(name.data(), end, index).ptr != end || index >= call.positional.size()) {
    fail("the format field '{{{}}}' names no argument", name);
  }
  return call.positional[index];
}

std::string_view format_field(const Call& call, std::string_view field, size_t& next) {
  const std::string_view name = field.substr(0, field.find_first_of("!:"));
  const std::string_view style = field.substr(name.size());
  const Value value = field_argument(call, name, next);
  if (style.empty() || style == ":" || style == "!s") return to_text(call.space, value);
  if (style == "!r") return to_repr(call.space, value);
  if (style[0] != ':') refuse_field(field);
  return call.space.keep(format_number(value, style.substr(1), false));
}

}  // namespace

Value percent_format(Workspace& space, std::string_view pattern, const Value& arguments) {
  const Sequence* tuple = arguments.sequence();
  Values rest = tuple != nullptr && tuple->kind == Sequence::Kind::kTuple ? tuple->items : Values(&arguments, 1);
  std::string text;
  for (size_t sign = pattern.find('%'); sign != kMissing; sign = pattern.find('%')) {
    space.append(text, pattern.substr(0, sign));
    pattern.remove_prefix(sign + 1);
    if (pattern.starts_with('%')) {
      text += '%';
      pattern.remove_prefix(1);
      continue;
    }
    const Value* value = nullptr;
    if (const size_t close = pattern.starts_with('(') ? pattern.find(')') : kMissing; close != kMissing) {
      value = find_key(space, arguments.as_mapping(), Value(pattern.substr(1, close - 1)));
      pattern.remove_prefix(close + 1);
    } else if (!rest.empty()) {
      value = rest.data();
      rest = rest.subspan(1);
    }
    const size_t type = pattern.find_first_not_of("0123456789.+- ");
    if (value == nullptr || type == kMissing) fail("a % format is cut short or lacks an argument");
    const std::string_view specification = pattern.substr(0, type + 1);
    pattern.remove_prefix(type + 1);
    if (specification == "s") {
      space.append(text, to_text(space, *value));
    } else if (specification == "r") {
      space.append(text, to_repr(space, *value));
    } else {
      space.append(text, format_number(*value, specification, true));
    }
  }
  if (!rest.empty() && !arguments.is<Mapping*>()) fail("a % format has too many arguments");
  space.append(text, pattern);
  return make_text(space, text);
}

Value brace_format(const Call& call) {
  std::string_view pattern = call.subject.as_text();
  std::string text;
  size_t next = 0;
  for (size_t brace = pattern.find_first_of("{}"); brace != kMissing; brace = pattern.find_first_of("{}")) {
    call.space.append(text, pattern.substr(0, brace));
    pattern.remove_prefix(brace);
    if (pattern.starts_with("{{") || pattern.starts_with("}}")) {
      text += pattern[0];
      pattern.remove_prefix(2);
      continue;
    }
    const size_t close = pattern.find('}');
    if (close == 0 || close == kMissing) fail("a format has a brace without its partner");
    call.space.append(text, format_field(call, pattern.substr(1, close - 1), next));
    pattern.remove_prefix(close + 1);
  }
  call.space.append(text, pattern);
  return make_text(call.space, text);
}

}  // namespace dpo::jinja
