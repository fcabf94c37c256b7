#include "src/train/training_loop.hpp"

#include <fmt/core.h>

#include <cmath>

#include "mpi/stop.hpp"
#include "src/config/checkpoint_options.hpp"
#include "src/run/run_files.hpp"
#include "src/train/machine.hpp"

namespace dpo {

namespace fs = std::filesystem;

TrainingLoop::TrainingLoop(const RankContext& context, const RunSpec& spec, Trainer& trainer, Checkpoints& checkpoints,
                           const ResultWriter& result, EvalSamples& samples)
    : context_(context),
      world_(context.world),
      spec_(spec),
      options_(spec.options),
      trainer_(trainer),
      checkpoints_(checkpoints),
      result_(result),
      samples_(samples),
      schedule_(options_, std::ssize(spec.training)),
      logger_(world_,
              {options_, options_, options_, options_.max_length, !options_.ref_model_name_or_path.empty(), spec.job,
               spec.hardware, spec.workload, spec.plan, spec.training, spec.evaluation, spec.origin},
              schedule_),
      say_([this](std::string_view line) { logger_.say(line); }),
      saved_at_(seconds_running()) {
  if (checkpoints.start()) resume(*checkpoints.start());
}

void TrainingLoop::resume(const Checkpoint& start) {
  position_ = start.position;
  first_step_ = position_.step;
  load(start, !is_over());
  samples_.resume(start.folder);
  world_.together([&] {
    const fs::path log = world_.leads() ? log_of(start) : "";
    if (log.empty()) say_("note: this checkpoint was parted from its run's log, so metrics.h5 starts after its step");
    logger_.resume(log, position_.step, position_.is_evaluated, position_.skipped_in_a_row, spec_.training_order());
  });
  say_(fmt::format("resumed after step {}, from {}", position_.step, start.folder.string()));
}

void TrainingLoop::load(const Checkpoint& checkpoint, bool with_moments) {
  Optimizer& optimizer = trainer_.synchronize();
  world_.together([&] { Shards(context_, optimizer.state(), trainer_.stage()).read(checkpoint, with_moments); });
  optimizer.set_steps(checkpoint.position.adam_steps);
  optimizer.publish();
}

Metrics TrainingLoop::run(RunFolder* folder) {
  std::string log_failure;
  Metrics metrics;
  try {
    run_steps();
    load_best();
    require_sound(*options_.global_batch_size);
    metrics = logger_.finish();
    log_failure = logger_.try_flush();
    publish(metrics, folder);
  } catch (const Stopped&) {
    save();
    throw;
  } catch (const std::exception&) {
    logger_.try_flush();  // for the report on what went wrong
    throw;
  }
  checkpoints_.finish();
  world_.on_leader([&] {
    folder->finish();
    if (!log_failure.empty())
      throw std::runtime_error(log_failure + ". The result is saved, but its log is not whole.");
  });
  return metrics;
}

void TrainingLoop::run_steps() {
  if (position_.step == 0) samples_.take(trainer_, 0);
  for (;; step()) {
    if (schedule_.evaluates_after(position_.step) && !position_.is_evaluated) evaluate();
    if (is_save_due()) save();
    if (is_over()) break;
    if (position_.step - first_step_ == options_.stop_after_steps) throw Stopped("stop_after_steps");
  }
  if (position_.step == schedule_.total_steps()) return;
  say_(fmt::format("finished early, after step {} of {}: {} has not improved in {} evaluation{}", position_.step,
                   schedule_.total_steps(), best_metric(options_), position_.stale_evaluations,
                   position_.stale_evaluations == 1 ? "" : "s"));
}

bool TrainingLoop::is_save_due() const {
  const std::optional<double> minutes = options_.save_minutes;
  const bool is_old = minutes && world_.max(seconds_running() - saved_at_ >= *minutes * 60 ? 1 : 0) == 1;
  const bool keeps_best = options_.load_best_model_at_end || options_.save_strategy != "no";
  return is_old || schedule_.saves_after(is_over() ? schedule_.total_steps() : position_.step) ||
         (keeps_best && position_.best_step == position_.step);
}

void TrainingLoop::heed_stop() const {
  // Time runs out only after a step, so that running again always gets further.
  throw_if_stopped(world_, position_.step > first_step_ ? as_duration(options_.max_time).value_or(0) : 0);
}

void TrainingLoop::step() {
  heed_stop();
  const double started = seconds_running();
  const StepRecord record = trainer_.step(position_.step);
  logger_.add_step(position_.step, record, seconds_running() - started, peak_host_bytes());
  ++position_.step;
  position_.adam_steps += record.is_skipped ? 0 : 1;
  position_.skipped_in_a_row = record.is_skipped ? position_.skipped_in_a_row + 1 : 0;
  position_.is_evaluated = false;
}

void TrainingLoop::evaluate() {
  const double started = seconds_running();
  const std::vector<ExampleResult> results = trainer_.evaluate([this] { heed_stop(); });
  const Metrics of_samples =
      std::ranges::all_of(results, &ExampleResult::is_finite) ? samples_.take(trainer_, position_.step) : Metrics();
  logger_.add_evaluation(position_.step, results, of_samples, seconds_running() - started);
  position_.is_evaluated = true;
  if (!tracks_best(options_) || position_.step == 0) return;
  const double value = value_of(summarize(results, options_, options_), best_metric(options_));
  const double lead = (prefers_greater(options_) ? 1 : -1) * (value - position_.best_value);
  const auto leads_by = [&](double least) {
    return std::isfinite(value) && (position_.best_step == 0 || lead > least);
  };
  // As in Transformers, a lead below the threshold still makes a new best.
  position_.stale_evaluations = leads_by(options_.early_stopping_threshold) ? 0 : position_.stale_evaluations + 1;
  if (!leads_by(0)) return;
  position_.best_step = position_.step;
  position_.best_value = value;
}

// A finite gradient says nothing of the weights after its update, and weights can be finite and yet score NaN.
void TrainingLoop::require_sound(std::int64_t examples) {
  const std::int64_t updated = position_.step - position_.skipped_in_a_row;
  if (updated == 0) return;
  if (std::ranges::all_of(trainer_.probe(updated - 1, examples), &ExampleResult::is_finite)) return;
  const std::int64_t good = checkpoints_.saved_step();
  throw std::runtime_error(fmt::format(
      "the weights have blown up: after step {} they give its {}s scores that are not finite, so they are not "
      "saved.{} "
      "Lower learning_rate.",
      updated, example_noun(options_),
      good > 0 ? fmt::format(" The last checkpoint is {}.", checkpoint_folder(options_.output_dir, good).string())
               : ""));
}

void TrainingLoop::save() {
  if (position_.step == checkpoints_.saved_step()) return;
  require_sound(world_.size() * options_.per_device_train_batch_size);
  const auto add_files = [&](const fs::path& folder) {
    logger_.flush();
    fs::copy_file(fs::path(options_.output_dir) / kMetricsFile, folder / kMetricsFile);
    samples_.write_to(folder);
    write_files(folder, result_.sidecar_files());
  };
  checkpoints_.save(position_, Shards(context_, trainer_.synchronize().state(), trainer_.stage()), add_files, say_);
  saved_at_ = seconds_running();
}

void TrainingLoop::load_best() {
  const std::int64_t best_step = position_.best_step;
  if (!options_.load_best_model_at_end || best_step == 0) return;
  say_(fmt::format("the best {} is {:.4f}, after step {}", best_metric(options_), position_.best_value, best_step));
  if (best_step == position_.step) return;
  save();  // so that a stop has nothing left to save, once the weights are another step's
  if (const std::optional<Checkpoint> best = checkpoints_.find(best_step, say_)) return load(*best, false);
  say_(fmt::format("warning: checkpoint-{} is lost, so the result has the last step's weights", best_step));
}

void TrainingLoop::publish(const Metrics& metrics, RunFolder* folder) {
  try {
    result_.publish(context_, trainer_.synchronize().state(), metrics, folder, say_);
  } catch (const Stopped&) {
    throw;
  } catch (const std::runtime_error& error) {
    std::string kept =
        fmt::format("The weights are kept in {}", checkpoint_folder(options_.output_dir, position_.step).string());
    try {
      save();
    } catch (const std::runtime_error&) {
      kept = "Nor could a checkpoint be saved";
    }
    throw std::runtime_error(fmt::format("writing the result: {}. {}.", error.what(), kept));
  }
}

}  // namespace dpo
