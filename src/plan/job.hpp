#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "kernels/format.hpp"
#include "src/batch/waves.hpp"
#include "src/model/parameters.hpp"
#include "src/plan/hardware.hpp"
#include "src/plan/sampling.hpp"

namespace dpo {

/// An adapter that was given as the model. It is added into its base's weights as they load, before any quantizing.
struct MergedAdapter {
  std::filesystem::path folder;
  Adapter settings;
  AdapterBase base;
};

struct ModelSpec {
  std::filesystem::path folder;
  Architecture architecture;
  Format format = Format::dense;
  DType source_type = DType::float32;
  std::optional<Adapter> adapter;
  std::filesystem::path adapter_folder;   ///< empty for a new adapter
  std::optional<MergedAdapter> merged;    ///< then `folder` is its base's
  bool is_untied = false;                 ///< the checkpoint's head is tied, and here starts as a copy of the embedding
  std::optional<Architecture> as_stored;  ///< where the checkpoint is a language model, and the score head is new

  /// The base's. What a merge changes cannot keep the checkpoint's FP8 or MXFP4.
  [[nodiscard]] ParameterList parameters() const;
  [[nodiscard]] bool has_dora() const { return adapter && adapter->is_dora; }
  /// Whether its score head is new, and no adapter brings a trained one.
  [[nodiscard]] bool draws_score_head() const {
    return as_stored && !(merged && merged->base.has_score_head) && adapter_folder.empty();
  }
  /// Makes a reward model of it, unless it is one.
  void add_score_head() {
    if (architecture.has_score_head) return;
    as_stored = architecture;
    architecture.take_score_head();
  }
  /// Parts a tied head from the embedding if `added` replaces only one of them, or each by its own copy.
  void untie_for(const Adapter& added) {
    if (!architecture.tied_head || !added.unties(architecture)) return;
    architecture.tied_head = false;
    is_untied = true;
  }
  void attach(Adapter added) {
    untie_for(added);
    adapter = std::move(added);
  }
};

enum class ReferenceKind : std::uint8_t {
  none,
  shared_base,  ///< the policy's frozen base, with the reference's own adapter if it has one
  own_copy,
  synced  ///< a copy that follows the policy
};

/// The loss that balances a mixture of experts.
struct RouterLoss {
  double weight = 0;
  std::int64_t group_size = 1;   ///< it is taken over so many examples, as over one micro-batch of TRL
  std::int32_t completions = 0;  ///< that it counts of each; 0 without the loss

  /// `example` as the engine runs it.
  [[nodiscard]] Example counting(Example example) const {
    example.counted_completions = completions;
    return example;
  }
};

/// What is computed, whatever the layout.
struct Job {
  ModelSpec policy;
  ReferenceKind reference_kind = ReferenceKind::none;
  ModelSpec reference;
  bool trains = false;
  DType compute_type = DType::float32;
  Fp8Products fp8;
  float dropout = 0;
  RouterLoss router_loss;
  bool starts_as_reference = false;  ///< until its first update, the policy computes what the reference does
  int expert_parallel = 1;           ///< see with_experts_on()

  [[nodiscard]] bool trains_all() const { return trains && !policy.adapter; }
  [[nodiscard]] bool trains_head() const { return trains && (!policy.adapter || policy.adapter->saves_head()); }
  /// In a layer of the model that has the most.
  [[nodiscard]] std::int64_t experts() const;
  /// The job as a layout runs it, in which so many ranks share out the experts of each model that has enough.
  [[nodiscard]] Job with_experts_on(int ranks) const;
  /// The job that scores an own copy of the reference before the policy is loaded.
  [[nodiscard]] Job reference_alone() const {
    return {
        .policy = reference, .compute_type = compute_type, .fp8 = {.forward = fp8.forward}, .router_loss = router_loss};
  }
};

/// What a plan must know of the data.
struct Workload {
  struct Octave {
    Extent extent;
    double work = 0;
  };

  /// `group_size` pairs stay together.
  Workload(const Job& job, std::span<const Example> training, std::span<const Example> evaluation,
           std::int64_t group_size);

  /// About the part of `total` that is in groups of more than so many tokens.
  [[nodiscard]] Extent longer_than(std::int64_t tokens) const;
  /// The pairs that stay together, on one rank or in one context group.
  [[nodiscard]] std::int64_t group_size() const { return std::max<std::int64_t>(1, largest.examples); }
  [[nodiscard]] std::int64_t groups_per_step() const { return ceil_div(pairs_per_step, group_size()); }
  /// Of a step, what the busiest of so many ranks or context groups has.
  [[nodiscard]] std::int64_t pairs_of_busiest(std::int64_t takers) const {
    return std::min(pairs_per_step, ceil_div(groups_per_step(), takers) * group_size());
  }

  ModelCost cost, reference_cost;
  Extent total;                                     ///< of the training pairs
  ForwardWork work, reference_work;                 ///< likewise
  std::map<int, Octave, std::greater<>> by_octave;  ///< their parts, by the bit width of an example's tokens
  Extent largest;                                   ///< what any group fits in
  std::int64_t longest = 1;                         ///< rows of a sequence
  std::int64_t longest_tokens = 2;                  ///< with a last one that is not fed
  std::int64_t typical_length = 1;                  ///< of the sequence that a token is in
  std::int64_t pairs_per_step = 1;
  std::int64_t pairs_held = 0;  ///< for training and evaluation; where `total` is of a sample, of all the data
  double visits = 1;            ///< how often training sees a pair
  std::optional<SamplingLoad> sampling;
};

}  // namespace dpo
