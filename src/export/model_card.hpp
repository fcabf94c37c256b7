#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "src/config/options.hpp"

namespace dpo {

/// The result of a run, in `options.output_dir`.
struct TrainedModel {
  const Options& options;
  std::int64_t adapter_rank = 0;  ///< 0 if all weights were trained
  std::int64_t pairs = 0;         ///< 0 if not known
  bool needs_merge = false;       ///< the adapter is DoRA or has `modules_to_save`, which vLLM does not load
  bool is_multimodal = false;
};

/// What a result says of itself. Only the constructor looks at the file system.
class ModelCard {
 public:
  explicit ModelCard(const TrainedModel& model);

  /// `README.md`, with the metadata that the Hub reads.
  [[nodiscard]] std::string text(std::span<const std::pair<std::string, double>> metrics) const;
  /// The shell command that serves the model with vLLM.
  [[nodiscard]] const std::string& vllm_command() const { return vllm_command_; }

 private:
  std::string before_metrics_, after_metrics_, vllm_command_;
};

}  // namespace dpo
