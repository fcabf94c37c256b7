#pragma once

#include <span>
#include <vector>

#include "src/config/parts/objective.hpp"
#include "src/config/parts/training.hpp"
#include "src/metrics/results.hpp"

namespace dpo {

/// A metric that lines for the user show beside the loss.
struct Headline {
  const char* label;
  const char* metric;
};

/// What an objective's results mean. The trainer, the log and the commands know nothing else of them.
struct ObjectiveMetrics {
  /// Of a step or an evaluation, under TRL's names. Of no results, every name.
  Metrics (*summary)(std::span<const ExampleResult>, const ObjectiveOptions&, const TrainingOptions&);
  /// Of one example, for `/pairs` in the log. The lower its `margin`, if it has one, the more the model disagrees.
  Metrics (*record)(const ExampleResult&, const ObjectiveOptions&);
  /// Of one example, for `eval --json`.
  Metrics (*line)(const ExampleResult&, const ObjectiveOptions&);
  std::vector<Headline> headlines;
};

const ObjectiveMetrics& metrics_of(const ObjectiveOptions& options);

/// The objective's summary, with the routers' loss if there is one.
Metrics summarize(std::span<const ExampleResult> results, const ObjectiveOptions& objective,
                  const TrainingOptions& training);

}  // namespace dpo
