#include "src/train/train.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <thread>

#include "kernels/errors.hpp"
#include "mpi/stop.hpp"
#include "src/config/checkpoint_options.hpp"
#include "src/export/outlets.hpp"
#include "src/export/rounding.hpp"
#include "src/plan/explanation.hpp"
#include "src/train/prepared_run.hpp"
#include "src/train/training_loop.hpp"

namespace dpo {
namespace {

void check_best_metric(const Options& options) {
  std::vector<std::string> names;
  for (const auto& metric : summarize({}, options, options)) names.push_back(metric.first);
  if (!tracks_best(options) || std::ranges::find(names, best_metric(options)) != names.end()) return;
  throw InputError(fmt::format("metric_for_best_model: evaluation gives no '{}'. Choose among {}.",
                               options.metric_for_best_model, fmt::join(names, ", ")));
}

/// A run that resumes on another number of ranks keeps its pairs a step.
void keep_batch_size(const World& world, PreparedRun& run, RunIdentity& identity, const Say& say) {
  std::int64_t stored = 0;
  world.on_leader([&] { stored = stored_batch_size(identity).value_or(0); });
  stored = world.max(stored);
  if (stored == 0 || stored == run.spec().options.global_batch_size) return;
  say(fmt::format("note: the run began with {} {}s a step, and keeps that on any number of ranks", stored,
                  example_noun(identity.options)));
  run.set_batch_size(stored);
  identity.options = run.spec().resolved_options();
}

void describe_plan(const World& world, const RunSpec& spec, const Say& say) {
  say(fmt::format("data: {} {}s, {} a step", spec.training.size(), example_noun(spec.options),
                  *spec.options.global_batch_size));
  say(describe(spec.plan, spec.job, spec.workload, spec.hardware));
  const bool has_more_cores = world.max(std::thread::hardware_concurrency()) > 1;
  if (!spec.plan.main.layout.offload_optimizer || spec.hardware.threads > 1 || !has_more_cores) return;
  say("warning: the optimizer runs on the host, where a rank has only one core. Give it more, with mpirun --bind-to "
      "none or srun --cpus-per-task.");
}

/// Claims the folder, and says what becomes of what it holds.
void begin(RunFolder& folder, const Options& options, const Checkpoints& checkpoints, const Say& say) {
  const bool mends = !folder.damage().empty() && folder.replaced().empty();
  if (mends && !checkpoints.start() && !options.overwrite_output_dir) {
    throw InputError(
        fmt::format("{}: this run has finished, but its result is damaged ({}), and no checkpoint is left to mend it. "
                    "Restore the file, or set overwrite_output_dir: true to train again.",
                    options.output_dir, folder.damage()));
  }
  folder.begin();
  if (mends) {
    say(fmt::format("warning: this run has finished, but its result is damaged ({}), and is made again",
                    folder.damage()));
  }
  if (folder.replaced().empty()) return;
  say(
      fmt::format("warning: overwrite_output_dir replaces the earlier run in {}, with its checkpoints ({}). They stay "
                  "until this run has saved, and its result until this run's is whole.",
                  options.output_dir, folder.replaced()));
}

/// What a 16-bit result loses. Nothing may be saved afterwards.
void note_rounding(const RankContext& context, const RunSpec& spec, Trainer& trainer, std::int64_t steps,
                   const Say& say) {
  const DType type = result_type(spec.options, spec.job.policy);
  if (type == DType::float32) return;
  const ModelSources& sources = spec.sources.policy;
  const auto score = [&] {
    std::vector<ExampleResult> results = trainer.probe(steps - 1, *spec.options.global_batch_size);
    trainer.synchronize();
    return results;
  };
  say("note: " + measure_rounding(context, spec.job, spec.job.policy.adapter ? sources.adapter : sources.base,
                                  trainer.synchronize(), score, type));
}

}  // namespace

Metrics train(const World& world, Options options, const std::set<std::string>& given, const Say& say) {
  std::optional<UnsavedWork> unsaved;  // first, so that it lasts while all else is freed
  check_best_metric(options);
  world.on_leader([&] { adopt_stored_date(options, given); });
  world.broadcast(options.template_date);
  PreparedRun run(world, options, PreparedRun::Use::train, say);
  EvalSamples samples(world, run);
  RunIdentity identity = run.identity();
  if (!options.global_batch_size) keep_batch_size(world, run, identity, say);
  const RunSpec& spec = run.spec();
  const std::int64_t steps = Schedule(spec.options, std::ssize(spec.training)).total_steps();

  std::unique_ptr<RunFolder> folder;
  world.on_leader([&] { folder = std::make_unique<RunFolder>(identity, run.inputs()); });
  if (world.max(folder && folder->has_result() ? 1 : 0) == 1) {
    if (world.max(folder && folder->is_untidy() ? 1 : 0) == 1) {
      world.on_leader([&] { folder->begin(); });
      Checkpoints(world, identity, folder.get(), steps, say).finish();
      world.on_leader([&] { folder->finish(); });
    }
    say(fmt::format("this run has already finished, in {}", options.output_dir));
    world.on_leader([&] { Outlets(options, say).finish(); });
    return {};
  }

  spec.require_fit();
  describe_plan(world, spec, say);
  const ResultWriter result(world, spec.options, spec.job.policy, spec.sources.policy.base, run.tokenizer_folder(),
                            run.training().end_token, std::ssize(spec.training));
  const RankContext& context = run.context();
  Checkpoints checkpoints(world, identity, folder.get(), steps, say);
  world.on_leader([&] { begin(*folder, options, checkpoints, say); });
  require_shared_folder(world, options.output_dir);
  std::optional<Outlets> outlets;
  world.on_leader([&] { outlets.emplace(options, say); });
  Trainer trainer = run.load();
  unsaved.emplace();
  Metrics metrics = TrainingLoop(context, spec, trainer, checkpoints, result, samples).run(folder.get());
  say(fmt::format("saved the {} in {}", spec.job.policy.adapter ? "adapter" : "model", options.output_dir));
  note_rounding(context, spec, trainer, steps, say);
  say("to serve it: " + result.vllm_command());
  world.on_leader([&] { outlets->finish(); });
  return metrics;
}

}  // namespace dpo
