#include "src/plan/job.hpp"

#include <bit>

namespace dpo {

ParameterList ModelSpec::parameters() const {
  ParameterList units = list_parameters(architecture, format);
  if (!merged || !is_native(format)) return units;
  for (auto& unit : units) {
    for (Parameter& parameter : unit) {
      for (Piece& piece : parameter.pieces) {
        if (is_adapted(merged->settings, piece)) piece.format = Format::dense;
      }
    }
  }
  return units;
}

std::int64_t Job::experts() const {
  const std::int64_t of_reference =
      reference_kind == ReferenceKind::none ? 0 : router_of(reference.architecture).experts;
  return std::max(router_of(policy.architecture).experts, of_reference);
}

Job Job::with_experts_on(int ranks) const {
  Job job = *this;
  job.expert_parallel = ranks;
  for (ModelSpec* model : {&job.policy, &job.reference}) {
    for (LayerSpec& layer : model->architecture.layers) {
      for (SublayerSpec& sublayer : layer) {
        auto* block = std::get_if<ExpertsSpec>(&sublayer.block);
        if (block != nullptr) block->ranks = block->router.experts >= ranks ? ranks : 1;
      }
    }
  }
  return job;
}

Workload::Workload(const Job& job, std::span<const Example> training, std::span<const Example> evaluation,
                   std::int64_t group_size)
    : cost(job.policy.architecture),
      reference_cost(job.reference.architecture),
      pairs_held(std::ssize(training) + std::ssize(evaluation)) {
  double lengths = 0;
  for (const Example& stored : training) {
    const Example pair = job.router_loss.counting(stored);
    total = total + extent_of(pair);
    Octave& alike = by_octave[static_cast<int>(std::bit_width(static_cast<std::uint64_t>(extent_of(pair).tokens)))];
    alike = {alike.extent + extent_of(pair), alike.work + work_of(pair, cost).total()};
    work += work_of(pair, cost);
    reference_work += work_of(pair, reference_cost);
    lengths += static_cast<double>(extent_of(pair).tokens) * static_cast<double>(longest_sequence(pair));
  }
  if (total.tokens > 0) typical_length = static_cast<std::int64_t>(lengths / static_cast<double>(total.tokens));
  for (const auto pairs : {training, evaluation}) {
    for (const Example& stored : pairs) {
      const Example pair = job.router_loss.counting(stored);
      largest = largest.at_least(extent_of(pair) * std::max(group_size, job.router_loss.group_size));
      longest = std::max(longest, longest_sequence(pair));
      longest_tokens = std::max(longest_tokens, longest_sequence(stored) + 1);
    }
  }
}

Extent Workload::longer_than(std::int64_t tokens) const {
  Extent sum;
  for (const auto& [width, octave] : by_octave) {
    const Extent& part = octave.extent;
    if (part.tokens * largest.examples > tokens * part.examples) sum = sum + part;
  }
  return sum;
}

}  // namespace dpo
