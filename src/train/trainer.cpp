#include "src/train/trainer.hpp"

#include <cmath>
#include <numeric>

#include "kernels/math/hash.hpp"
#include "mpi/watchdog.hpp"

namespace dpo {

Trainer::Trainer(const Cluster& cluster, const Assignment& assignment, const Say& say)
    : cluster_(cluster),
      assignment_(assignment),
      options_(assignment.options),
      schedule_(options_, std::max<std::int64_t>(1, std::ssize(assignment.training))),
      order_(assignment.training_order()),
      evaluation_order_(assignment.evaluation_order()) {
  const Plan& plan = assignment.plan;
  std::optional<ReferencePass> reference;
  if (plan.main.layout.precomputes_reference) reference.emplace(cluster.world, assignment, say);
  if (plan.reference) reference->complete_alone(cluster, *plan.reference);
  engine_.emplace(cluster, assignment.job, assignment.sources, plan.main, assignment.workload, assignment.hardware,
                  options_);
  if (!reference) return;
  reference->complete(*engine_);
  cluster.backend.take_delays();  // they are no part of the first step
  training_reference_ = reference->scores_of(assignment.training);
  evaluation_reference_ = reference->scores_of(assignment.evaluation);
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
  record.delays = cluster_.backend.take_delays();
  record.gpu_bytes = cluster_.backend.bytes_in_use();
  record.grad_norm = std::sqrt(std::accumulate(record.squares_by_unit.begin(), record.squares_by_unit.end(), 0.0));
  record.learning_rate = schedule_.learning_rate(step);
  record.is_skipped = !std::isfinite(record.grad_norm);
  if (record.is_skipped) {
    engine_->optimizer().skip();
    return record;
  }

  Update update{record.learning_rate};
  if (options_.max_grad_norm > 0)
    update.gradient_scale = std::min(1.0, options_.max_grad_norm / (record.grad_norm + 1e-6));
  if (assignment_.job.reference_kind == ReferenceKind::synced && (step + 1) % options_.ref_model_sync_steps == 0) {
    update.average_mix = options_.ref_model_mixup_alpha;
  }
  const Delayed delayed(cluster_.backend, Delay::optimizer);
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
    cluster_.backend.take_delays();  // they are no part of the next step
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
