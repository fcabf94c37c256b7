#pragma once

#include <optional>
#include <span>

#include "src/batch/balance.hpp"
#include "src/generate/sampler.hpp"
#include "src/model/decoder.hpp"
#include "src/plan/plan.hpp"
#include "src/train/models.hpp"
#include "src/train/objective.hpp"
#include "src/train/wave_feed.hpp"
#include "src/zero/context_ranks.hpp"
#include "src/zero/expert_group.hpp"

namespace dpo {

/// Some examples of a data set, each at most once.
struct Batch {
  std::span<const Example> examples;
  std::span<const std::int64_t> indices;
  const ReferenceScores* reference = nullptr;  ///< null if the reference is live
};

/// A job, allocated and loaded on all ranks. Every call is collective, and gives all ranks all results, in the
/// batch's order.
class Engine {
 public:
  Engine(const RankContext& context, const Job& job, const Sources& sources, const Phase& phase,
         const Workload& workload, const Hardware& hardware, const Options& options);

  /// Fills in `reference_logp` alone.
  std::vector<ExampleResult> score_reference(const Batch& batch) { return run(batch, Task::score_reference); }
  std::vector<ExampleResult> evaluate(const Batch& batch) { return run(batch, Task::evaluate); }
  /// Also adds up the gradients of the batch's mean loss.
  std::vector<ExampleResult> differentiate(const Batch& batch, std::uint64_t dropout_seed) {
    return run(batch, Task::differentiate, dropout_seed);
  }

  /// See Sampler. The plan must have room for it.
  void sample(Speaker speaker, std::span<const TokenIds> prompts, const SamplingSettings& settings,
              const TakeSample& take) {
    sampler_.value().sample(speaker, speaker == Speaker::policy ? models_.policy() : models_.reference(), prompts,
                            settings, take);
  }
  /// [layers, experts]: the tokens that each took in that call. Empty for a dense model.
  std::vector<double> expert_load();

  [[nodiscard]] GradientStore& gradients() { return models_.gradients(); }
  [[nodiscard]] Optimizer& optimizer() { return models_.optimizer(); }
  /// Pinned memory that is free once the weights are loaded.
  [[nodiscard]] const Tensor& stage() const { return buffers_.loading_stage; }

 private:
  enum class Task : std::uint8_t { score_reference, evaluate, differentiate };

  std::vector<ExampleResult> run(const Batch& batch, Task task, std::uint64_t dropout_seed = 0);
  [[nodiscard]] std::vector<WavePlan> waves_of(std::span<const Example> examples,
                                               std::span<const std::int64_t> indices) const;
  /// `has_prepared` starts false for each run of waves through the same weights.
  Wave send(const WavePlan& plan, bool& has_prepared);
  void score_references_ahead(std::vector<WavePlan>& waves);
  void run_reference(const Wave& wave);
  void run_policy(const Wave& wave, Task task, const Dropout& dropout, std::int64_t examples);
  std::vector<ExampleResult> share_results(const Batch& batch, const std::vector<WavePlan>& waves);

  RankContext context_;
  Job job_;
  std::unique_ptr<Objective> objective_;
  ModelCost cost_;
  Balancing balancing_;
  JobUnits units_;
  ContextRanks context_ranks_;
  Arena arena_;
  Buffers buffers_;
  Models models_;
  Decoder decoder_;
  std::optional<Decoder> reference_decoder_;
  std::optional<Sampler> sampler_;
  WaveFeed feed_;
  ExpertGroup expert_group_;
};

}  // namespace dpo
