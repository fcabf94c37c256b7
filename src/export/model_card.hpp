#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "io/json.hpp"
#include "src/config/options.hpp"
#include "src/metrics/results.hpp"

namespace dpo {

/// What a result says of itself. Only the constructor looks at the file system.
class ModelCard {
 public:
  /// Of the result in `options.output_dir`. `adapter` is its adapter_config.json, or null; `pairs` is 0 if not known.
  ModelCard(Options options, const Json& adapter, std::int64_t pairs);

  /// `README.md`, with the metadata that the Hub reads.
  [[nodiscard]] std::string text(const Metrics& metrics) const;
  /// The shell command that serves the model with vLLM.
  [[nodiscard]] const std::string& vllm_command() const { return vllm_command_; }

 private:
  std::string before_metrics_, after_metrics_, vllm_command_;
};

/// Null if `folder` holds a whole model.
Json adapter_config_in(const std::filesystem::path& folder);
/// Whether the adapter is DoRA or has `modules_to_save`, which vLLM does not load.
bool is_served_merged(const Json& adapter);

/// The last values in a run's log.
struct FinalFigures {
  Metrics metrics;
  std::int64_t pairs = 0;

  /// None if the log cannot be read: the weights are no worse for that.
  static FinalFigures in(const std::filesystem::path& run);
};

}  // namespace dpo
