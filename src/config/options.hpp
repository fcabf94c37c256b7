#pragma once

#include <string>
#include <vector>

#include "src/config/parts/checkpoint.hpp"
#include "src/config/parts/commands.hpp"
#include "src/config/parts/data.hpp"
#include "src/config/parts/judging.hpp"
#include "src/config/parts/layout.hpp"
#include "src/config/parts/model.hpp"
#include "src/config/parts/objective.hpp"
#include "src/config/parts/output.hpp"
#include "src/config/parts/sampling.hpp"
#include "src/config/parts/training.hpp"

namespace dpo {

/// Every option, under the name of its YAML key and flag. An empty optional is `auto` or "not set".
/// The table in this room gives each one's meaning and limits. The whole is for code that composes a run, or that
/// stores, compares or prints all of its options. The rooms data, plan and metrics take only the parts that they read.
struct Options : ModelOptions,
                 DataOptions,
                 ObjectiveOptions,
                 TrainingOptions,
                 SamplingOptions,
                 JudgingOptions,
                 LayoutOptions,
                 CheckpointOptions,
                 OutputOptions,
                 ClusterOptions,
                 JobOptions,
                 SweepOptions,
                 ExportOptions,
                 InspectOptions,
                 BenchOptions {
  /// No aggregate: within another, GCC 12 would destroy its bases twice if a later initializer threw.
  Options() = default;

  // Recipes. Once translated, these hold `trl` and no files, so that run.yaml is not translated again.
  std::string recipe_format = "auto";
  std::string deepspeed;
  std::string accelerate_config;
  /// How other tools' keys became these options, a line each. Not an option itself.
  std::vector<std::string> translation;

  /// The file that `--config` named, if any. Not an option itself.
  std::string config;

  bool operator==(const Options&) const = default;
};

/// Whether there are pairs to evaluate on: a set of their own, a held-out share, or a split of `dataset_name`.
/// Reads no file, so every rank gets the same answer.
bool has_evaluation_set(const Options& options);

}  // namespace dpo
