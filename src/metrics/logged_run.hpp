#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "src/config/parts/objective.hpp"
#include "src/config/parts/output.hpp"
#include "src/config/parts/training.hpp"
#include "src/plan/plan.hpp"

namespace dpo {

class Tokenizer;

/// Where the training pairs came from, so that a report can name and quote them.
struct Origin {
  const Tokenizer* tokenizer = nullptr;
  std::vector<std::string> files;
  std::int64_t dropped_pairs = 0;
  std::int64_t eval_pairs_trained_on = 0;  ///< whose prompt is also in the training set
};

/// Without the answer that KTO borrows from another row.
inline std::span<const Completion> own_answers(const Example& example, const ObjectiveOptions& options) {
  return trains_on_pairs(options) ? example.completions : example.completions.first(1);
}

/// What the log must know of its run.
struct LoggedRun {
  const ObjectiveOptions& objective;
  const TrainingOptions& steps;
  const OutputOptions& output;
  std::optional<std::int64_t> max_length;
  bool names_reference;
  const Job& job;
  const Hardware& hardware;
  const Workload& workload;
  const Plan& plan;
  std::span<const Example> training, evaluation;
  const Origin& origin;
};

}  // namespace dpo
