#include "src/train/trainer.hpp"

#include <fmt/core.h>

#include <chrono>
#include <cmath>
#include <numeric>

#include "kernels/math/hash.hpp"
#include "mpi/watchdog.hpp"

namespace dpo {

Trainer::Trainer(const Cluster& cluster, const Assignment& assignment, const std::function<void(std::string_view)>& say)
    : cluster_(cluster),
      assignment_(assignment),
      options_(assignment.options),
      schedule_(options_, std::max<std::int64_t>(1, std::ssize(assignment.training))),
      order_(
          std::ssize(assignment.training), *options_.global_batch_size,
          options_.shuffle ? std::optional<std::uint64_t>(options_.data_seed.value_or(options_.seed)) : std::nullopt),
      evaluation_order_(std::ssize(assignment.evaluation), *options_.global_batch_size, std::nullopt) {
  const Plan& plan = assignment.plan;
  if (plan.reference) {
    Engine alone(cluster, assignment.job.reference_alone(), {assignment.sources.reference}, *plan.reference,
                 assignment.workload, assignment.hardware, options_);
    score_reference(alone, say);
  }
  engine_.emplace(cluster, assignment.job, assignment.sources, plan.main, assignment.workload, assignment.hardware,
                  options_);
  if (plan.main.layout.precomputes_reference && !plan.reference) score_reference(*engine_, say);
}

void Trainer::score_reference(Engine& engine, const std::function<void(std::string_view)>& say) {
  using Clock = std::chrono::steady_clock;
  // In the batches that the policy will first meet them in, so that both round alike.
  const auto score = [&](std::span<const Pair> pairs, StepOrder& order, std::int64_t steps, ReferenceScores& scores) {
    scores.assign(pairs.size(), {NAN, NAN});
    steps = std::min(steps, ceil_div(std::ssize(pairs), *options_.global_batch_size));
    auto next_line = Clock::now() + std::chrono::seconds(30);
    for (std::int64_t step = 0; step < steps; ++step) {
      const std::vector<std::int64_t> indices = order.pairs_of(step);
      const std::vector<PairResult> results = engine.score_reference({pairs, indices});
      for (std::size_t i = 0; i < indices.size(); ++i) {
        scores[indices[i]] = {results[i].chosen.reference_logp, results[i].rejected.reference_logp};
      }
      if (Clock::now() < next_line) continue;
      say(fmt::format("reference: {} of {} batches scored", step + 1, steps));
      next_line = Clock::now() + std::chrono::seconds(30);
    }
  };
  score(assignment_.training, order_, schedule_.total_steps(), training_reference_);
  score(assignment_.evaluation, evaluation_order_, std::ssize(assignment_.evaluation), evaluation_reference_);
}

const ReferenceScores* Trainer::known(const ReferenceScores& scores) const {
  return assignment_.plan.main.layout.precomputes_reference ? &scores : nullptr;
}

StepRecord Trainer::step(std::int64_t step) {
  const Watchdog::Timed timed(/*is_step=*/true);
  StepRecord record{order_.pairs_of(step)};
  record.results = engine_->differentiate({assignment_.training, record.indices, known(training_reference_)},
                                          math::hash(options_.seed, step));
  const ProfilerRange range(cluster_.backend, "update");
  record.squares_by_unit = engine_->gradients().finish();
  record.grad_norm = std::sqrt(std::accumulate(record.squares_by_unit.begin(), record.squares_by_unit.end(), 0.0));
  record.learning_rate = schedule_.learning_rate(step);
  record.is_skipped = !std::isfinite(record.grad_norm);
  if (record.is_skipped) return record;

  Update update{record.learning_rate};
  if (options_.max_grad_norm > 0)
    update.gradient_scale = std::min(1.0, options_.max_grad_norm / (record.grad_norm + 1e-6));
  if (assignment_.job.reference_kind == ReferenceKind::synced && (step + 1) % options_.ref_model_sync_steps == 0) {
    update.average_mix = options_.ref_model_mixup_alpha;
  }
  engine_->optimizer().start(update);
  return record;
}

std::vector<PairResult> Trainer::evaluate(const std::function<void()>& before_batch) {
  std::vector<PairResult> all;
  for (std::int64_t step = 0; all.size() < assignment_.evaluation.size(); ++step) {
    before_batch();
    const Watchdog::Timed timed;
    const std::vector<std::int64_t> indices = evaluation_order_.pairs_of(step);
    const auto results = engine_->evaluate({assignment_.evaluation, indices, known(evaluation_reference_)});
    all.insert(all.end(), results.begin(), results.end());
  }
  return all;
}

std::vector<PairResult> Trainer::probe() {
  const std::vector<std::int64_t> indices = order_.pairs_of(schedule_.total_steps() - 1);
  return engine_->evaluate({assignment_.training, indices, known(training_reference_)});
}

Optimizer& Trainer::settle() {
  const Watchdog::Timed timed;
  engine_->optimizer().wait();
  cluster_.backend.synchronize(Stream::from_host);
  cluster_.backend.synchronize(Stream::compute);
  return engine_->optimizer();
}

}  // namespace dpo
