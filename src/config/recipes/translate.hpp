#pragma once

#include <string>
#include <vector>

#include "src/config/option_table.hpp"
#include "src/config/settings.hpp"

namespace dpo {

/// The rows of the option table that say whose keys a file has.
std::vector<OptionSpec> recipe_options();

struct Translation {
  Applied applied;
  std::string version;  ///< the tool and the version whose keys and defaults were taken
  std::vector<std::string> notes;
  std::int64_t gpus_per_row = 1;  ///< see Recipe
};

/// A file's settings, then the flags, in any tool's dialect, over `defaults`. Throws InputError for a key that would
/// change the result and is not honoured, and where a doubt about the dialect would.
Translation translate(Options defaults, std::vector<Setting> settings);

}  // namespace dpo
