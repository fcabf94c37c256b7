#pragma once

#include <cstdint>
#include <vector>

#include "src/cli/commands.hpp"
#include "src/train/assignment.hpp"

namespace dpo::cli {

/// The plan of a run whose hardware, weights and data need not be here.
class Forecast {
 public:
  /// Collective. Plans for the hardware that `options` describe, or else for this job's. The plan may not fit.
  Forecast(const Call& call, const Options& options);
  Forecast(const Forecast&) = delete;
  Forecast& operator=(const Forecast&) = delete;

  [[nodiscard]] const Assignment& assignment() const { return assignment_; }
  /// If not, both answers of every pair are taken to fill `max_length`.
  [[nodiscard]] bool knows_pairs() const { return knows_pairs_; }
  /// The options, with the step's size and the layout settled.
  [[nodiscard]] Options resolved_options() const;
  [[nodiscard]] double tokens_per_second() const;
  [[nodiscard]] std::int64_t checkpoint_bytes() const;
  [[nodiscard]] std::int64_t result_bytes() const;

 private:
  Assignment assign(const Call& call, const Options& options);

  bool knows_pairs_ = false;
  std::vector<Pair> pairs_;
  Assignment assignment_;  // refers to pairs_
};

}  // namespace dpo::cli
