#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "io/chat/value.hpp"

namespace dpo::jinja {

/// Python's `str` and `repr`.
std::string_view to_text(Workspace& space, const Value& value);
std::string_view to_repr(Workspace& space, const Value& value);

/// The options of Python's `json.dumps`.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string_view item_separator = ", ";
  std::string_view key_separator = ": ";
};

std::string_view to_json(Workspace& space, const Value& value, const JsonStyle& style);

}  // namespace dpo::jinja
