#pragma once

#include <cstdint>

#include "src/config/learning_rate.hpp"
#include "src/config/options.hpp"

namespace dpo {

/// How long a run is, and when it logs, evaluates and saves, by the rules of Transformers' Trainer.
class Schedule {
 public:
  /// `options.global_batch_size` must be set. Throws InputError if the options do not suit a run of this length.
  Schedule(const Options& options, std::int64_t pairs);

  [[nodiscard]] std::int64_t steps_per_epoch() const { return steps_per_epoch_; }
  [[nodiscard]] std::int64_t total_steps() const { return total_steps_; }
  /// `step` counts from 0.
  [[nodiscard]] double learning_rate(std::int64_t step) const { return learning_rate_.at(step); }
  /// Unlike the Trainer's, also true after the last step, so that a short run prints something.
  [[nodiscard]] bool logs_after(std::int64_t steps_done) const;
  /// With `steps_done` 0, this is `eval_on_start`. Never true without an evaluation set; with one, always true at
  /// the end.
  [[nodiscard]] bool evaluates_after(std::int64_t steps_done) const;
  /// With `save_strategy` steps or epoch, also true after the last step, as the Trainer's is.
  [[nodiscard]] bool saves_after(std::int64_t steps_done) const;
  /// How often that is true.
  [[nodiscard]] std::int64_t saves() const {
    return save_every_ > 0 ? (total_steps_ + save_every_ - 1) / save_every_ : 0;
  }

 private:
  std::int64_t steps_per_epoch_;
  std::int64_t total_steps_;
  LearningRate learning_rate_;
  std::int64_t log_every_;       ///< 0 is never.
  std::int64_t evaluate_every_;  ///< 0 is never.
  std::int64_t save_every_;      ///< 0 is never.
  double first_evaluation_;      ///< In steps.
  bool logs_first_step_;
  bool has_evaluation_set_;
  bool evaluates_on_start_;
};

}  // namespace dpo
