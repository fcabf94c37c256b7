#pragma once

#include <string_view>

#include "io/chat/value.hpp"

namespace dpo::jinja {

/// Python's `pattern % arguments`.
Value percent_format(Workspace& space, std::string_view pattern, const Value& arguments);

/// Python's `str.format`; the pattern is the subject.
Value brace_format(const Call& call);

}  // namespace dpo::jinja
