#pragma once

#include "src/config/data_settings.hpp"
#include "src/data/example.hpp"

namespace dpo {

/// Seeded tokens in the lengths that the lines of the file `options.lengths` give. Throws InputError for a bad line.
Examples pairs_of_lengths(const DataSettings& options, std::int64_t vocabulary);

}  // namespace dpo
