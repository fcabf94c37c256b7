#pragma once

#include <cstdint>
#include <vector>

namespace dpo {

/// What `numpy.random.default_rng(seed).permutation(size)` gives. `datasets` shuffles and splits with that, so a seed
/// picks the same rows here as there.
std::vector<std::uint32_t> numpy_permutation(std::uint32_t size, std::uint64_t seed);

}  // namespace dpo
