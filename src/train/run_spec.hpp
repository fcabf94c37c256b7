#pragma once

#include <span>

#include "src/batch/steps.hpp"
#include "src/metrics/logged_run.hpp"
#include "src/plan/plan.hpp"
#include "src/train/setup.hpp"

namespace dpo {

/// All that is settled before a weight is read.
struct RunSpec {
  Options options;
  Job job;
  Sources sources;
  std::span<const Example> training, evaluation;
  Hardware hardware;
  Workload workload;
  Plan plan;
  Origin origin;

  /// Settles the step's size and makes the plan, which may not fit. Throws InputError for what no layout could do.
  static RunSpec make(Options options, Job job, Sources sources, std::span<const Example> training,
                      std::span<const Example> evaluation, const Hardware& hardware,
                      const std::optional<SamplingLoad>& sampling = {});
  /// Throws InputError, with the nearest settings that fit, unless the plan does.
  void require_fit() const;
  /// With the layout that the plan chose.
  [[nodiscard]] Options resolved_options() const;

  [[nodiscard]] StepOrder training_order() const;
  [[nodiscard]] StepOrder evaluation_order() const;
};

}  // namespace dpo
