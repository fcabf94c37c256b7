#pragma once

#include <string>

#include "io/chat/syntax.hpp"

namespace dpo::jinja {

/// `globals` holds a value for each of `program.names`. Throws TemplateError, with the line.
std::string render(const Program& program, Workspace& space, Values globals);

}  // namespace dpo::jinja
