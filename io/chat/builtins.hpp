#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "io/chat/value.hpp"

/// The filters, tests, methods and functions that a template can name.
namespace dpo::jinja {

using Function = Value (*)(const Call&);

struct Builtin {
  std::string_view name;
  Function function;
};

/// Each gives null for a name that is not supported.
inline Function find_builtin(std::span<const Builtin> table, std::string_view name) {
  for (const Builtin& builtin : table) {
    if (builtin.name == name) return builtin.function;
  }
  return nullptr;
}
Function find_filter(std::string_view name);
Function find_sequence_filter(std::string_view name);
Function find_test(std::string_view name);
Function find_string_method(std::string_view name);

/// The method, bound to its owner, if Python's type has one of this name.
std::optional<Value> find_method(Workspace& space, const Value& owner, std::string_view name);

/// `range`, `namespace`, `raise_exception` and the like; undefined for any other name.
Value find_global(Workspace& space, std::string_view name);

/// A callable value that runs `function` on `subject`.
Value bind_function(Workspace& space, Function function, const Value& subject);

}  // namespace dpo::jinja
