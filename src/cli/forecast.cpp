#include "src/cli/forecast.hpp"

#include <array>
#include <limits>

#include "src/data/dataset.hpp"
#include "src/data/lengths.hpp"
#include "src/run/run_files.hpp"
#include "src/train/end_token.hpp"
#include "src/train/eval_samples.hpp"
#include "src/train/machine.hpp"

namespace dpo::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kAssumedLength = 4096;
constexpr std::int64_t kAssumedPairs = 64;

/// Pairs that take as much memory as any can: both answers fill `max_length`. They say what is scored, which is all
/// that a plan reads, and have no tokens.
Examples longest_pairs(const Options& options) {
  struct Storage {
    std::int32_t prompt = 0;
    Completion::Range scored;
    std::array<Completion, 2> answers;
  };
  const auto storage = std::make_shared<Storage>();
  storage->scored.end = static_cast<std::int32_t>(std::clamp<std::int64_t>(
      options.max_length.value_or(kAssumedLength) - 1, 1, std::numeric_limits<std::int32_t>::max() - 1));
  if (is_reward(options)) storage->scored = {storage->scored.end, storage->scored.end + 1};
  storage->answers.fill({{}, {&storage->scored, 1}});
  return {std::vector(
              kAssumedPairs,
              Example{{&storage->prompt, 1},
                      std::span(storage->answers).first(trains_on_pairs(options) || estimates_kl(options) ? 2 : 1)}),
          storage};
}

/// The real pairs, where they are at hand: a plan downloads no data.
std::optional<Dataset> known_pairs(const Call& call, const Options& options, const Setup& setup, const Job& job,
                                   Effort effort) {
  const std::int64_t vocabulary = job.policy.architecture.vocabulary;
  if (!options.lengths.empty()) return Dataset{pairs_of_lengths(options, vocabulary)};
  if (!is_local(options) || has_judge(options)) return std::nullopt;
  const fs::path tokenizer = setup.tokenizer_folder();
  if (!has_vocabulary(tokenizer)) return std::nullopt;
  const PairSource source(options, tokenizer, vocabulary);
  Dataset dataset = effort == Effort::quick ? source.training_or_sample(call.world) : source.training(call.world);
  warn_of_end_token(job, source.tokenizer(), dataset.end_token, call.speaker());
  return dataset;
}

/// A plan reads no evaluation set, so its prompts are taken to be as long as any that training may have.
std::int64_t longest_prompt(const RunSpec& spec, bool knows_all_pairs) {
  std::int64_t longest = knows_all_pairs ? 1 : spec.workload.longest_tokens - spec.options.max_new_tokens;
  for (const Example& pair : spec.training) longest = std::max(longest, std::ssize(pair.prefix) + 1);
  return longest;
}

}  // namespace

Forecast::Forecast(const Call& call, const Options& options, Effort effort) : spec_(assign(call, options, effort)) {}

RunSpec Forecast::assign(const Call& call, const Options& options, Effort effort) {
  const Hardware hardware = hardware_to_plan_for(call.world, options);
  Setup setup(call.world, options, false);
  const Job job = setup.job(hardware, true);
  call.note(setup.notes);
  std::optional<Dataset> known = known_pairs(call, options, setup, job, effort);
  pairs_ = known ? std::move(known->pairs) : longest_pairs(options);
  if (known) pair_count_ = std::ssize(pairs_);
  if (known && known->stands_for > 0) {
    pair_count_ = known->stands_for * std::ssize(pairs_) / known->rows;
    longest_ = longest_pairs(options);
  }
  RunSpec spec = RunSpec::make(options, job, {}, pairs_, longest_, hardware);
  if (samples_in_evaluation(options)) {
    const std::vector prompts(options.eval_samples, TokenIds(longest_prompt(spec, known && !is_from_sample())));
    spec = RunSpec::make(options, job, {}, pairs_, longest_, hardware,
                         eval_sampling_load(spec.options, prompts, pair_count_.value_or(kAssumedPairs)));
  }
  if (known && !is_from_sample()) return spec;

  Workload& workload = spec.workload;
  const std::int64_t batch = *spec.options.global_batch_size;
  workload.pairs_held = pair_count_.value_or(workload.pairs_held);
  workload.pairs_per_step = std::min(batch, pair_count_.value_or(batch));
  workload.visits = options.max_steps > 0 ? 1 : std::max(1.0, options.num_train_epochs);
  if (pair_count_ && options.max_steps > 0) {
    workload.visits =
        std::max(1.0, static_cast<double>(options.max_steps) / static_cast<double>(ceil_div(*pair_count_, batch)));
  }
  spec.plan = make_plan(job, workload, hardware, spec.options);
  return spec;
}

Options Forecast::resolved_options() const { return spec_.resolved_options(); }

double Forecast::tokens_per_second() const {
  const Extent& total = spec_.workload.total;
  const double of_pair =
      static_cast<double>(total.tokens) / static_cast<double>(total.examples) + 1;  // its last is no input
  return of_pair * static_cast<double>(spec_.workload.pairs_per_step) / spec_.plan.main.step_seconds;
}

}  // namespace dpo::cli
