#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "io/json.hpp"
#include "src/config/options.hpp"

namespace dpo {

/// What decides a run's result: its options, and fingerprints of what they name. 0 is one that is not known.
struct RunIdentity {
  Options options;
  std::uint64_t data = 0;
  std::uint64_t model = 0;
  std::uint64_t adapter = 0;
  std::uint64_t reference = 0;
  std::uint64_t evaluation = 0;  ///< only if it chooses the best model
};

/// One entry, such as "beta: 0.1 -> 0.05", for each thing that makes them different runs.
std::vector<std::string> differences(const RunIdentity& before, const RunIdentity& after);

/// Adds the keys `options` and `..._fingerprint`.
void add_identity(Json& object, const RunIdentity& identity);
/// Throws if they are missing from `object`, which came from `file`.
RunIdentity read_identity(const Json& object, const std::filesystem::path& file);

std::string hexadecimal(std::uint64_t value);

}  // namespace dpo
