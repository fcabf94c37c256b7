#include "src/train/run_spec.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <cmath>

#include "kernels/errors.hpp"
#include "src/config/schedule.hpp"
#include "src/plan/explanation.hpp"
#include "src/plan/pieces.hpp"
#include "src/train/objective.hpp"

namespace dpo {
namespace {

/// A reward model can score an answer alone, but learns only from two.
void require_pairs(std::span<const Example> examples) {
  const auto single = std::ranges::find_if(examples, [](const Example& one) { return one.completions.size() < 2; });
  if (single == examples.end()) return;
  throw InputError(
      fmt::format("line {} of the data has one answer, and a reward model is trained on pairs. Give each row `chosen` "
                  "and `rejected`, or for labelled answers set objective: kto.",
                  single->line));
}

/// A dense judge or result takes the options of a run with experts, so only training refuses the option for one.
void check_expert_parallel(const Job& job, const Hardware& hardware, std::int64_t count) {
  const std::int64_t experts = job.experts();
  if (experts == 0 && count > 1 && job.trains)
    throw InputError("expert_parallel: the model has no experts to share out. Set expert_parallel: auto.");
  if (experts == 0 || (count <= experts && hardware.ranks % count == 0)) return;
  std::vector<int> counts;
  for (int other = 1; other <= std::min<std::int64_t>(experts, hardware.ranks); ++other) {
    if (hardware.ranks % other == 0) counts.push_back(other);
  }
  const std::string cause = count > experts ? fmt::format("is more than a layer's {} experts", experts)
                                            : fmt::format("does not divide the number of ranks, {}", hardware.ranks);
  throw InputError(
      fmt::format("expert_parallel: {} {}. Set it to auto or {}.", count, cause, fmt::join(counts, " or ")));
}

/// The rows that fill so many sequences of `max_length`, on average.
std::int64_t rows_in(std::int64_t sequences, std::int64_t max_length, std::span<const Example> examples) {
  double tokens = 0;
  for (const Example& example : examples) tokens += static_cast<double>(longest_sequence(example) + 1);
  const double rows_in_one = static_cast<double>(max_length) * static_cast<double>(examples.size()) / tokens;
  return std::llround(std::min(static_cast<double>(sequences) * std::max(rows_in_one, 1.0), 1e9));
}

}  // namespace

RunSpec RunSpec::make(Options options, Job job, Sources sources, std::span<const Example> training,
                      std::span<const Example> evaluation, const Hardware& hardware,
                      const std::optional<SamplingLoad>& sampling) {
  if (!options.global_batch_size) {
    options.global_batch_size =
        hardware.ranks * options.per_device_train_batch_size * options.gradient_accumulation_steps;
  }
  const auto sized = training.empty() ? evaluation : training;
  if (options.batch_unit == "sequence" && options.max_length && !sized.empty()) {
    options.global_batch_size = rows_in(*options.global_batch_size, *options.max_length, sized);
    options.batch_unit = "row";
  }
  Workload workload(job, sized, evaluation, make_objective(options, options)->group_size());
  workload.pairs_per_step =
      std::min(*options.global_batch_size, std::max(std::ssize(training), std::ssize(evaluation)));
  if (job.trains) {
    if (trains_on_pairs(options)) require_pairs(training);
    const Schedule schedule(options, std::ssize(training));
    workload.visits =
        std::max(1.0, static_cast<double>(schedule.total_steps()) / static_cast<double>(schedule.steps_per_epoch()));
  }
  workload.sampling = sampling;
  if (sampling) {
    workload.longest_tokens = std::max(workload.longest_tokens, sampling->longest_prompt + sampling->new_tokens);
    workload.longest = std::max(workload.longest, workload.longest_tokens - 1);
  }
  check_lengths(job, workload);
  check_expert_parallel(job, hardware, options.expert_parallel.value_or(1));
  check_context_parallel(hardware, options);
  const Plan plan = make_plan(job, workload, hardware, options);
  return {std::move(options), std::move(job), std::move(sources), training, evaluation, hardware, workload, plan};
}

void RunSpec::require_fit() const {
  if (plan.fits()) return;
  throw InputError(explain_refusal(plan, job, workload, hardware, options, options, options, options.eval_samples));
}

Options RunSpec::resolved_options() const {
  Options settled = options;
  static_cast<LayoutOptions&>(settled) = resolved(options, job, plan, hardware);
  return settled;
}

StepOrder RunSpec::training_order() const {
  const std::uint64_t seed = options.data_seed.value_or(options.seed);
  const bool reorders = options.shuffle && !is_kto(options);  // KTO's rows are shuffled once, before they are grouped
  return {std::ssize(training), *options.global_batch_size, reorders ? std::optional(seed) : std::nullopt};
}

StepOrder RunSpec::evaluation_order() const {
  return {std::ssize(evaluation), *options.global_batch_size, std::nullopt};
}

}  // namespace dpo
