#pragma once

#include <string_view>

#include "io/chat/syntax.hpp"

namespace dpo::jinja {

/// Throws TemplateError for a syntax error or an unsupported construct.
Program parse(std::string_view source);

}  // namespace dpo::jinja
