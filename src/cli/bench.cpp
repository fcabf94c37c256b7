#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "mpi/stop.hpp"
#include "src/cli/commands.hpp"
#include "src/plan/explanation.hpp"
#include "src/plan/time_model.hpp"
#include "src/train/prepared_run.hpp"

namespace dpo::cli {
namespace {

nlohmann::ordered_json time_sampling(const Call& call) {
  PreparedRun run(call.world, call.invocation.options, PreparedRun::Use::bench_sampling, call.speaker());
  const RunSpec& spec = run.spec();
  spec.require_fit();
  call.say(describe(spec.plan, spec.job, spec.workload, spec.hardware));
  Trainer trainer = run.load();
  const std::span<const TokenIds> prompts = run.prompts().ids;
  const SamplingSettings settings{spec.options, static_cast<std::uint64_t>(spec.options.seed)};
  SamplingSettings warm_up = settings;
  warm_up.options.max_new_tokens = 1;
  trainer.sample(Speaker::policy, prompts.first(1), warm_up, [](const Sample&) {});
  const double started = seconds_running();
  std::int64_t tokens = 0;
  trainer.sample(Speaker::policy, prompts, settings,
                 [&](const Sample& sample) { tokens += std::ssize(sample.tokens); });
  return {{"tokens", tokens},
          {"tokens_per_s", static_cast<double>(tokens) / (seconds_running() - started)},
          {"peak_gpu_bytes", call.world.max(run.context().backend.bytes_in_use())},
          {"peak_host_bytes", call.world.max(peak_host_bytes())},
          {"card", spec.hardware.name}};
}

/// The most tokens that an expert took, over the mean of its layer. `load` is [layers, experts].
double imbalance_of(std::span<const double> load, std::size_t experts) {
  double most = 0;
  for (; !load.empty(); load = load.subspan(experts)) {
    const auto layer = load.first(experts);
    const double mean = std::accumulate(layer.begin(), layer.end(), 0.0) / static_cast<double>(experts);
    if (mean > 0) most = std::max(most, std::ranges::max(layer) / mean);
  }
  return most;
}

nlohmann::ordered_json time_training(const Call& call) {
  const World& world = call.world;
  const Options& options = call.invocation.options;
  PreparedRun run(world, options, PreparedRun::Use::bench, call.speaker());
  const RunSpec& spec = run.spec();
  const Job& job = spec.job;
  const auto pairs = spec.training;
  spec.require_fit();
  call.say(describe(spec.plan, job, spec.workload, spec.hardware));
  Trainer trainer = run.load();
  const double first_loss = value_of(summarize(trainer.step(0).results, options, options), "loss");
  trainer.synchronize();
  const double started = seconds_running();
  double imbalance = 0;
  for (std::int64_t step = 0; step < ceil_div(std::ssize(pairs), *spec.options.global_batch_size); ++step) {
    const StepRecord record = trainer.step(step);
    if (record.is_skipped) throw std::runtime_error("a gradient was not finite, so the step was not a real one");
    imbalance = std::max(imbalance, imbalance_of(record.expert_load, router_of(job.policy.architecture).experts));
  }
  trainer.synchronize();
  const std::int64_t gpu_bytes = world.max(run.context().backend.bytes_in_use());  // also waits for the slowest rank
  const double seconds = seconds_running() - started;

  std::int64_t tokens = 0;
  for (const Example& pair : pairs) tokens += pair.tokens();
  nlohmann::ordered_json result = {{"tokens", tokens},
                                   {"tokens_per_s", static_cast<double>(tokens) / seconds},
                                   {"pairs_per_s", static_cast<double>(pairs.size()) / seconds},
                                   {"tflops", needed_operations(job, spec.workload.work, spec.workload.reference_work,
                                                                !spec.plan.main.layout.precomputes_reference) /
                                                  seconds / 1e12},
                                   {"peak_gpu_bytes", gpu_bytes},
                                   {"peak_host_bytes", world.max(peak_host_bytes())},
                                   {"first_loss", first_loss},
                                   {"card", spec.hardware.name}};
  if (imbalance > 0) result["expert_imbalance"] = imbalance;
  return result;
}

}  // namespace

void bench(const Call& call) {
  const Options& options = call.invocation.options;
  const nlohmann::ordered_json result = options.generate ? time_sampling(call) : time_training(call);
  if (options.json) return call.print(result.dump());
  for (const auto& field : result.items()) {
    const auto& value = field.value();
    call.print(fmt::format("{:<16} {}", field.key(),
                           value.is_string()                 ? value.get<std::string>()
                           : field.key().ends_with("_bytes") ? in_units(value)
                                                             : fmt::format("{:.6g}", value.get<double>())));
  }
}

}  // namespace dpo::cli
