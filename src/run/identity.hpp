#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "io/json.hpp"
#include "src/config/options.hpp"

namespace dpo {

class World;
struct WeightSource;

/// What a model or an adapter is known by. 0 is what is not known, as the first release's hashes are not.
struct ModelIdentity {
  std::uint64_t fingerprint = 0;  ///< of its settings, and of a sample of each tensor
  std::uint64_t hash = 0;         ///< of every byte of its tensors
  std::uint64_t merged_hash = 0;  ///< likewise, of an adapter that is merged into it as it loads
};

/// Collective. `settings` is its config.json or adapter_config.json.
ModelIdentity identify_model(const World& world, const std::filesystem::path& settings, const WeightSource& weights,
                             const std::string& cache_dir);

/// Which has changed: the model's `folder`, or that of the adapter `merged` into it. Empty if neither has.
std::string changed_part(const ModelIdentity& before, const ModelIdentity& after, const std::string& folder,
                         const std::string& merged = "");

/// What decides a run's result: its options, and what they name. 0 is a fingerprint that is not known.
struct RunIdentity {
  Options options;
  std::uint64_t data = 0;
  ModelIdentity model, adapter, reference;
  std::uint64_t evaluation = 0;  ///< only if it chooses the best model

  /// For scoring the run's result against another reference, which is then not checked for changes.
  void set_reference(const std::string& name) {
    if (name != options.ref_model_name_or_path) reference = {};
    options.ref_model_name_or_path = name;
  }
};

/// One entry, such as "beta: 0.1 -> 0.05", for each thing that makes them different runs.
std::vector<std::string> differences(const RunIdentity& before, const RunIdentity& after);
inline bool is_same_run(const RunIdentity& before, const RunIdentity& after) {
  return differences(before, after).empty();
}

/// Adds the keys `options`, `..._fingerprint` and `..._hash`.
void add_identity(Json& object, const RunIdentity& identity);
/// Throws if they are missing from `object`, which came from `file`.
RunIdentity read_identity(const Json& object, const std::filesystem::path& file);

}  // namespace dpo
