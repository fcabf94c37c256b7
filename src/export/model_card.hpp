#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "io/json.hpp"
#include "src/config/options.hpp"
#include "src/metrics/results.hpp"

namespace dpo {

/// What a card tells that neither the options nor the adapter's settings do.
struct Provenance {
  std::int64_t pairs = 0;             ///< 0 if not known
  bool is_stacked = false;            ///< whether the run started from an adapter, which a trained one then includes
  std::filesystem::path source;       ///< of an export: the run or the checkpoint
  std::filesystem::path working_dir;  ///< of an export: where the run's relative paths start
  std::int64_t checkpoint_step = 0;   ///< 0 for a run's result
};

/// What a result says of itself. Only the constructor looks at the file system.
class ModelCard {
 public:
  /// Of the result in `options.output_dir`. `adapter` is its adapter_config.json, or null.
  ModelCard(Options options, const Json& adapter, const Provenance& provenance);

  /// `README.md`, with the metadata that the Hub reads.
  [[nodiscard]] std::string text(const Metrics& metrics) const;
  /// The shell command that serves the model with vLLM.
  [[nodiscard]] const std::string& vllm_command() const { return vllm_command_; }

 private:
  std::string before_metrics_, after_metrics_, vllm_command_;
};

/// Null if `folder` holds a whole model.
Json adapter_config_in(const std::filesystem::path& folder);

/// The last values in a run's log.
struct FinalFigures {
  Metrics metrics;
  std::int64_t pairs = 0;

  /// None if the log cannot be read: the weights are no worse for that.
  static FinalFigures in(const std::filesystem::path& run);
};

}  // namespace dpo
