#include "src/cli/forecast.hpp"

#include "src/data/dataset.hpp"
#include "src/data/lengths.hpp"
#include "src/data/sources.hpp"
#include "src/train/machine.hpp"

namespace dpo::cli {
namespace {

namespace fs = std::filesystem;

constexpr double kAssumedGpuGib = 79.1;  // what an "80 GB" H100 has
constexpr double kAssumedHostGibPerGpu = 128;
constexpr int kAssumedCoresPerGpu = 12;
constexpr std::int64_t kAssumedLength = 4096;
constexpr std::int64_t kAssumedPairs = 64;

/// The hardware that the options describe, or else this job's.
Hardware hardware_of(const World& world, const Options& options) {
  if (!options.nodes && !options.gpus_per_node && !options.gpu_memory_gib) return Machine(world, options).hardware();
  Hardware hardware{.is_gpu = options.device != "cpu", .threads = world.threads()};
  hardware.ranks_in_node = static_cast<int>(options.gpus_per_node.value_or(world.ranks_in_node()));
  hardware.ranks = static_cast<int>(options.nodes.value_or(world.nodes())) * hardware.ranks_in_node;
  hardware.gpu_bytes = from_gib(options.gpu_memory_gib.value_or(kAssumedGpuGib));
  hardware.host_bytes = from_gib(options.host_memory_gib.value_or(kAssumedHostGibPerGpu * hardware.ranks_in_node));
  if (hardware.is_gpu) {
    hardware.name = "H100";
    hardware.capability = 90;
    hardware.threads = kAssumedCoresPerGpu;
  }
  hardware.threads = static_cast<int>(options.cpus_per_task.value_or(hardware.threads));
  return hardware;
}

/// Pairs that take as much memory as any can: both answers fill `max_length`.
std::vector<Pair> longest_pairs(const Options& options) {
  const auto answer =
      static_cast<std::int32_t>(std::max<std::int64_t>(1, options.max_length.value_or(kAssumedLength) - 1));
  const Branch branch{TokenIds(answer), {{0, answer}}};
  return std::vector<Pair>(kAssumedPairs, {TokenIds(1), branch, branch});
}

/// The real pairs, where they are at hand: a plan downloads no data.
std::optional<std::vector<Pair>> known_pairs(const World& world, const Options& options, const Setup& setup,
                                             std::int64_t vocabulary) {
  if (!options.lengths.empty()) return pairs_of_lengths(options, vocabulary);
  if (!is_local(options)) return std::nullopt;
  const fs::path tokenizer = setup.tokenizer_folder();
  if (!fs::exists(tokenizer / "tokenizer_config.json") && !fs::exists(tokenizer / "tokenizer.json"))
    return std::nullopt;
  return PairSource(options, tokenizer, vocabulary).training(world).pairs;
}

std::int64_t trained_values(const Job& job) {
  const JobUnits units(job);
  std::int64_t floats = 0;
  for (const UnitLayout& unit : units.trained_floats->units) floats += unit.bytes / size_of(DType::float32);
  return floats;
}

}  // namespace

Forecast::Forecast(const Call& call, const Options& options) : assignment_(assign(call, options)) {}

Assignment Forecast::assign(const Call& call, const Options& options) {
  const Hardware hardware = hardware_of(call.world, options);
  Setup setup(call.world, options, false);
  const Job job = setup.job(hardware, true);
  call.note(setup.notes);
  auto known = known_pairs(call.world, options, setup, job.policy.architecture.vocabulary);
  knows_pairs_ = known.has_value();
  pairs_ = known ? std::move(*known) : longest_pairs(options);
  Assignment assignment = Assignment::make(options, job, {}, pairs_, {}, hardware);
  if (!knows_pairs_) {  // there are as many pairs as a step wants
    assignment.workload.pairs_per_step = *assignment.options.global_batch_size;
    assignment.workload.visits = options.max_steps > 0 ? 1 : std::max(1.0, options.num_train_epochs);
    assignment.plan = make_plan(job, assignment.workload, hardware, assignment.options);
  }
  return assignment;
}

Options Forecast::resolved_options() const {
  return resolved(assignment_.options, assignment_.job, assignment_.plan, assignment_.hardware);
}

double Forecast::tokens_per_second() const {
  double tokens = 0;
  for (const Pair& pair : pairs_) tokens += static_cast<double>(pair.tokens());
  return tokens / static_cast<double>(pairs_.size()) * static_cast<double>(assignment_.workload.pairs_per_step) /
         assignment_.plan.main.step_seconds;
}

std::int64_t Forecast::checkpoint_bytes() const {
  // The weights and Adam's two moments, and a reference that follows the weights.
  const int copies = assignment_.job.reference_kind == ReferenceKind::synced ? 4 : 3;
  return trained_values(assignment_.job) * copies * size_of(DType::float32);
}

std::int64_t Forecast::result_bytes() const {
  const ModelSpec& policy = assignment_.job.policy;
  return trained_values(assignment_.job) * size_of(policy.adapter ? DType::float32 : policy.source_type);
}

}  // namespace dpo::cli
