#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace dpo::jinja {

/// Holds the cause alone; ChatTemplate adds the place and the remedy.
struct TemplateError : std::runtime_error {
  enum class Kind : uint8_t { kFault, kRaised };

  explicit TemplateError(const std::string& cause, int at_line = 0, Kind of_kind = Kind::kFault)
      : std::runtime_error(cause), line(at_line), kind(of_kind) {}

  int line;
  Kind kind;
};

template <class... Parts>
[[noreturn]] void fail_at(int line, fmt::format_string<const Parts&...> cause, const Parts&... parts) {
  throw TemplateError(fmt::format(cause, parts...), line);
}

/// For code that runs under the evaluator, which knows the line.
template <class... Parts>
[[noreturn]] void fail(fmt::format_string<const Parts&...> cause, const Parts&... parts) {
  fail_at(0, cause, parts...);
}

}  // namespace dpo::jinja
