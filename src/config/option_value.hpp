#pragma once

#include <string>

#include "src/config/option_table.hpp"
#include "src/config/options.hpp"
#include "src/config/settings.hpp"

namespace dpo {

/// Whether the flag alone means true.
bool is_switch(const OptionSpec& spec);
bool is_list(const OptionSpec& spec);

/// Such as "a number above 0" or "nf4 or fp4".
std::string accepted_values(const OptionSpec& spec);

/// Throws InputError, with the setting's place, unless the value is of the option's kind and within its limits.
void assign(Options& options, const OptionSpec& spec, const Setting& setting);

/// The value as one line of YAML, which assign() and Python's YAML readers take for the same value.
std::string value_text(const Options& options, const OptionSpec& spec);

}  // namespace dpo
