#pragma once

#include <string_view>

namespace dpo::cli {

// cmake/BuildFacts.cmake defines these, in the one small file that a new commit recompiles.

/// The version and the commit, then a line each for the compiler and the libraries.
extern const std::string_view kBuildDescription;
/// The files in jobs/.
extern const std::string_view kSlurmTemplate;
extern const std::string_view kPbsTemplate;

}  // namespace dpo::cli
