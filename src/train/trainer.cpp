#include "src/train/trainer.hpp"

#include <cmath>
#include <numeric>

#include "kernels/math/hash.hpp"
#include "mpi/watchdog.hpp"

namespace dpo {

Trainer::Trainer(const RankContext& context, const RunSpec& spec, const Say& say)
    : context_(context),
      spec_(spec),
      options_(spec.options),
      schedule_(options_, std::max<std::int64_t>(1, std::ssize(spec.training))),
      order_(spec.training_order()),
      evaluation_order_(spec.evaluation_order()) {
  const Plan& plan = spec.plan;
  std::optional<ReferencePass> reference;
  if (plan.main.layout.precomputes_reference) reference.emplace(context.world, spec, say);
  if (plan.reference) reference->complete_alone(context, *plan.reference);
  engine_.emplace(context, spec.job, spec.sources, plan.main, spec.workload, spec.hardware, options_);
  if (!reference) return;
  Watchdog::expect_steps_of(plan.main.step_seconds / 3);  // a forward pass is at most that much of a step
  reference->complete(*engine_);
  Watchdog::expect_steps_of(plan.main.step_seconds);
  context.backend.take_delays();  // they are no part of the first step
  training_reference_ = reference->scores_of(spec.training);
  evaluation_reference_ = reference->scores_of(spec.evaluation);
}

const ReferenceScores* Trainer::known(const ReferenceScores& scores) const {
  return spec_.plan.main.layout.precomputes_reference ? &scores : nullptr;
}

std::vector<ExampleResult> Trainer::marked(std::vector<ExampleResult> results) {
  const std::int64_t updates = spec_.job.trains ? engine_->optimizer().steps() : 0;
  const bool has_moved = updates > 1 || (updates == 1 && schedule_.learning_rate(0) != 0);  // a warm-up starts at 0
  for (ExampleResult& result : results) result.is_of_reference = spec_.job.starts_as_reference && !has_moved;
  return results;
}

StepRecord Trainer::step(std::int64_t step) {
  const Watchdog::Timed timed(/*is_step=*/true);
  StepRecord record{order_.pairs_of(step)};
  record.results = marked(engine_->differentiate({spec_.training, record.indices, known(training_reference_)},
                                                 math::hash(options_.seed, step)));
  const ProfilerRange range(context_.backend, "update");
  record.squares_by_unit = engine_->gradients().finish();
  record.expert_load = engine_->expert_load();
  record.delays = context_.backend.take_delays();
  record.gpu_bytes = context_.backend.bytes_in_use();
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
  if (spec_.job.reference_kind == ReferenceKind::synced && (step + 1) % options_.ref_model_sync_steps == 0) {
    update.average_mix = options_.ref_model_mixup_alpha;
  }
  const Delayed delayed(context_.backend, Delay::optimizer);
  engine_->optimizer().start(update);
  return record;
}

std::vector<ExampleResult> Trainer::evaluate(const std::function<void()>& before_batch) {
  std::vector<ExampleResult> all;
  for (std::int64_t step = 0; all.size() < spec_.evaluation.size(); ++step) {
    before_batch();
    const Watchdog::Timed timed;
    const std::vector<std::int64_t> indices = evaluation_order_.pairs_of(step);
    const auto results = marked(engine_->evaluate({spec_.evaluation, indices, known(evaluation_reference_)}));
    all.insert(all.end(), results.begin(), results.end());
    context_.backend.take_delays();  // they are no part of the next step
  }
  return all;
}

std::vector<ExampleResult> Trainer::probe(std::int64_t step, std::int64_t count) {
  const Watchdog::Timed timed;
  std::vector<std::int64_t> indices = order_.pairs_of(step);
  indices.resize(std::min(count, std::ssize(indices)));
  std::vector<ExampleResult> results = marked(engine_->evaluate({spec_.training, indices, known(training_reference_)}));
  context_.backend.take_delays();  // they are no part of the next step
  return results;
}

Optimizer& Trainer::synchronize() {
  const Watchdog::Timed timed;
  engine_->optimizer().wait();
  context_.backend.synchronize(Stream::from_host);
  context_.backend.synchronize(Stream::compute);
  return engine_->optimizer();
}

}  // namespace dpo
