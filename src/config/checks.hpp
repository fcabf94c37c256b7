#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "src/config/command_line.hpp"
#include "src/config/settings.hpp"

namespace dpo {

/// Throws InputError, with a setting that works, if the options contradict each other or `command` lacks one.
void check_combination(const CommandSpec& command, const Applied& applied);

/// What was set but changes nothing, or is taken to mean something else.
std::vector<std::string> notes_on(const CommandSpec& command, const Applied& applied);

}  // namespace dpo
