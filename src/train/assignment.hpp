#pragma once

#include <span>

#include "src/plan/plan.hpp"
#include "src/train/setup.hpp"

namespace dpo {

/// All that is settled before a weight is read.
struct Assignment {
  Options options;
  Job job;
  Sources sources;
  std::span<const Pair> training, evaluation;
  Hardware hardware;
  Workload workload;
  Plan plan;

  /// Settles the step's size and makes the plan, which may not fit. Throws InputError for what no layout could do.
  static Assignment make(Options options, Job job, Sources sources, std::span<const Pair> training,
                         std::span<const Pair> evaluation, const Hardware& hardware);
  /// Throws InputError, with the nearest settings that fit, unless the plan does.
  void require_fit() const;
};

}  // namespace dpo
