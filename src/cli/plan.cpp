#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "src/cli/commands.hpp"
#include "src/config/option_table.hpp"
#include "src/config/option_value.hpp"
#include "src/config/schedule.hpp"
#include "src/data/dataset.hpp"
#include "src/data/lengths.hpp"
#include "src/plan/explanation.hpp"
#include "src/plan/time_model.hpp"
#include "src/train/assignment.hpp"
#include "src/train/machine.hpp"

namespace dpo::cli {
namespace {

namespace fs = std::filesystem;
using Report = nlohmann::ordered_json;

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
std::optional<std::vector<Pair>> known_pairs(const Call& call, const Setup& setup, std::int64_t vocabulary) {
  const Options& options = call.invocation.options;
  if (!options.lengths.empty()) return pairs_of_lengths(options, vocabulary);
  if (!fs::exists(options.dataset_name)) return std::nullopt;
  const fs::path tokenizer = setup.tokenizer_folder();
  if (!fs::exists(tokenizer / "tokenizer_config.json") && !fs::exists(tokenizer / "tokenizer.json"))
    return std::nullopt;
  return PairSource(options, tokenizer, vocabulary).training(call.world).pairs;
}

Report as_json(const Options& options) {
  Report all;
  for (const OptionGroup& group : option_groups()) {
    for (const OptionSpec& spec : group.options) {
      const std::string text = value_text(options, spec);
      const Report value = Report::parse(text, nullptr, false);
      all[std::string(spec.name)] = value.is_discarded() ? Report(text) : value;
    }
  }
  return all;
}

/// The result, and one checkpoint: float32 weights with Adam's two moments.
std::int64_t disk_bytes(const Job& job) {
  const JobUnits units(job);
  std::int64_t floats = 0;
  for (const UnitLayout& unit : units.trained_floats->units) floats += unit.bytes / size_of(DType::float32);
  return floats * (size_of(job.policy.adapter ? DType::float32 : job.policy.source_type) + 3 * size_of(DType::float32));
}

}  // namespace

void plan(const Call& call) {
  Options options = call.invocation.options;
  const Hardware hardware = hardware_of(call.world, options);
  Setup setup(call.world, options, false);
  const Job job = setup.job(hardware, true);
  call.note(setup.notes);
  const auto known = known_pairs(call, setup, job.policy.architecture.vocabulary);
  const std::vector<Pair> pairs = known ? *known : longest_pairs(options);
  Assignment assignment = Assignment::make(options, job, {}, pairs, {}, hardware);
  if (!known) {  // there are as many pairs as a step wants
    assignment.workload.pairs_per_step = *assignment.options.global_batch_size;
    assignment.workload.visits = options.max_steps > 0 ? 1 : std::max(1.0, options.num_train_epochs);
    assignment.plan = make_plan(job, assignment.workload, hardware, assignment.options);
  }

  const Plan& chosen = assignment.plan;
  const Workload& workload = assignment.workload;
  double tokens = 0;
  for (const Pair& pair : pairs) tokens += static_cast<double>(pair.tokens());
  const double tokens_per_s = tokens / static_cast<double>(pairs.size()) *
                              static_cast<double>(workload.pairs_per_step) / chosen.main.step_seconds;
  if (options.json) {
    Report report = {{"fits", chosen.fits()},
                     {"gpu_bytes", hardware.is_gpu ? chosen.gpu_bytes() : 0},
                     {"host_bytes", chosen.host_bytes()}};
    for (int part = 0; part < kParts; ++part)
      report["parts"][kPartNames[part]] = chosen.main.footprint.of(static_cast<Part>(part));
    report["disk_bytes"] = disk_bytes(job);
    report["options"] = as_json(resolved(assignment.options, job, chosen, hardware));
    report["tokens_per_s"] = tokens_per_s;
    call.print(report.dump(-1, ' ', false, Report::error_handler_t::replace));
  } else if (chosen.fits()) {
    call.print(describe(chosen, job, workload, hardware));
    call.print(fmt::format("      disk: {} for the result and one checkpoint", in_units(disk_bytes(job))));
    const double steps = static_cast<double>(Schedule(assignment.options, std::ssize(pairs)).total_steps());
    call.print(fmt::format("      time: an estimated {:.3g} s a step of {} pairs, {:.0f} tokens/s{}",
                           chosen.main.step_seconds, workload.pairs_per_step, tokens_per_s,
                           known || options.max_steps > 0
                               ? fmt::format(", {:.3g} hours in all", steps * chosen.main.step_seconds / 3600)
                               : ""));
    call.print(fmt::format("      assumes: {}", assumed_speeds(hardware)));
    if (!known)
      call.print(fmt::format("      assumes: both answers of every pair fill {} tokens, as the data is not here",
                             workload.longest + 1));
  }
  assignment.require_fit();
}

}  // namespace dpo::cli
