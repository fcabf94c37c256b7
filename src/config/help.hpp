#pragma once

#include <string>

namespace dpo {

/// What `--help` prints.
std::string help_text();

/// The tables of `docs/options.md`.
std::string options_markdown();

}  // namespace dpo
