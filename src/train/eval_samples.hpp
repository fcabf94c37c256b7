#pragma once

#include <filesystem>
#include <vector>

#include "src/metrics/sample_log.hpp"
#include "src/train/prepared_run.hpp"

namespace dpo {

bool samples_in_evaluation(const Options& options);
SamplingLoad eval_sampling_load(const Options& options, std::span<const TokenIds> prompts, std::int64_t training_pairs);

/// What a run's model says to `eval_samples` fixed prompts, at each evaluation. Without that option nothing is sampled.
/// All ranks keep the log.
class EvalSamples {
 public:
  /// Reads the prompts, and makes room for them in the run's plan. Collective.
  EvalSamples(const World& world, PreparedRun& run);

  /// Takes up the log of the checkpoint that the run resumes from. Collective.
  void resume(const std::filesystem::path& checkpoint);
  /// After `step` steps. Before the first, the samples are the reference's, or of a run without one, the model's.
  /// Collective. Returns their metrics.
  Metrics take(Trainer& trainer, std::int64_t step);
  /// Writes nothing if there is no sample.
  void write_to(const std::filesystem::path& folder) const;

 private:
  const World& world_;
  const PreparedRun& run_;
  Prompts prompts_;
  SamplingSettings settings_;
  bool has_other_reference_ = false;
  std::vector<LoggedSample> log_;
};

}  // namespace dpo
