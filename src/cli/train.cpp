#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <thread>

#include "io/chat/chat_template.hpp"
#include "mpi/stop.hpp"
#include "src/cli/commands.hpp"
#include "src/config/checkpoint_options.hpp"
#include "src/data/dataset.hpp"
#include "src/plan/explanation.hpp"
#include "src/run/companions.hpp"
#include "src/run/model_card.hpp"
#include "src/run/run_files.hpp"
#include "src/run/run_folder.hpp"
#include "src/train/checkpoints.hpp"
#include "src/train/export.hpp"
#include "src/train/machine.hpp"
#include "src/train/rounding.hpp"
#include "src/train/stacked_adapter.hpp"

namespace dpo::cli {
namespace {

namespace fs = std::filesystem;

DType result_type(const Assignment& assignment) {
  const ModelSpec& policy = assignment.job.policy;
  return export_type(assignment.options, policy.adapter ? DType::float32 : policy.source_type);
}

/// What the result, and each checkpoint, has beside its weights.
void write_settings(const fs::path& folder, const Assignment& assignment, const fs::path& tokenizer,
                    const Dataset& training) {
  const Options& options = assignment.options;
  const ModelSpec& policy = assignment.job.policy;
  Companions companions{policy.adapter.has_value(), result_type(assignment), training.end_token};
  companions.is_untied = policy.is_untied;
  if (!options.chat_template.empty()) companions.chat_template = ChatTemplate::named(options.chat_template).source();
  write_companions(folder, policy.folder, tokenizer, companions);
  if (policy.adapter) write_adapter_settings(folder, policy, {options.model_name_or_path, options.model_revision});
}

void write_result(const Cluster& cluster, const Assignment& assignment, const OptimizerBuffers& optimizer) {
  const ModelSpec& policy = assignment.job.policy;
  const fs::path folder = assignment.options.output_dir;
  const DType type = result_type(assignment);
  if (!policy.adapter || !policy.merged)
    return export_masters(cluster, optimizer, folder, policy.adapter.has_value(), type);
  const fs::path own = folder / kTrainedAdapter;
  cluster.world.on_leader([&] { fs::create_directories(own); });
  export_masters(cluster, optimizer, own, true, type);
  cluster.world.on_leader([&] {
    const FloatTensors trained = weights_of(TensorFiles::open_adapter(own), cluster.host);
    write_weights(stacked_weights(policy, trained, cluster.host), cluster.host, folder, true, type);
  });
}

/// A run that resumes on another number of ranks keeps its pairs a step.
void keep_batch_size(const Call& call, Assignment& assignment, RunIdentity& identity) {
  std::int64_t stored = 0;
  call.world.on_leader([&] { stored = stored_batch_size(identity).value_or(0); });
  stored = call.world.max(stored);
  if (stored == 0 || stored == assignment.options.global_batch_size) return;
  call.say(fmt::format("note: the run began with {} pairs a step, and keeps that on any number of ranks", stored));
  Assignment& old = assignment;
  old.options.global_batch_size = stored;
  assignment = Assignment::make(old.options, old.job, old.sources, old.training, old.evaluation, old.hardware);
  identity.options = resolved(assignment.options, assignment.job, assignment.plan, assignment.hardware);
}

void warn_of_single_cores(const Call& call, const Assignment& assignment) {
  const bool has_more_cores = call.world.max(std::thread::hardware_concurrency()) > 1;
  if (!assignment.plan.main.layout.offload_optimizer || assignment.hardware.threads > 1 || !has_more_cores) return;
  call.say(
      "warning: the optimizer runs on the host, where a rank has only one core. Give it more, with mpirun --bind-to "
      "none or srun --cpus-per-task.");
}

void run_steps(const World& world, const Options& options, const Schedule& schedule, Trainer& trainer, Journal& journal,
               Checkpoints& checkpoints) {
  const Position& position = checkpoints.position();
  const std::int64_t first = position.step;
  // Time runs out only after a step, so that running again always gets further.
  const auto heed_stop = [&] {
    throw_if_stopped(world, position.step > first ? as_duration(options.max_time).value_or(0) : 0);
  };
  for (;;) {
    if (schedule.evaluates_after(position.step) && !position.is_evaluated) {
      const Stopwatch watch;
      const std::vector<PairResult> results = trainer.evaluate(heed_stop);
      journal.add_evaluation(position.step, results, watch.seconds());
      checkpoints.note_evaluation(summarize(results, options.beta));
    }
    checkpoints.save_if_due(schedule, trainer, journal);
    if (position.step == schedule.total_steps()) return;
    if (position.step - first == options.stop_after_steps) throw Stopped("stop_after_steps");
    heed_stop();
    const Stopwatch watch;
    const StepRecord record = trainer.step(position.step);
    journal.add_step(position.step, record, watch.seconds());
    checkpoints.note_step(record);
  }
}

/// Leaves the result's weights in `output_dir`, or saves a checkpoint and throws Stopped.
Metrics run_to_end(const Cluster& cluster, const Assignment& assignment, Trainer& trainer, Checkpoints& checkpoints) {
  const Schedule schedule(assignment.options, std::ssize(assignment.training));
  Journal journal(cluster.world, assignment, schedule);
  checkpoints.resume(trainer, journal);
  try {
    run_steps(cluster.world, assignment.options, schedule, trainer, journal, checkpoints);
    checkpoints.load_best(trainer, journal);
    Metrics last = journal.finish();
    write_result(cluster, assignment, trainer.settle().buffers());
    return last;
  } catch (const Stopped&) {
    checkpoints.save(trainer, journal);
    throw;
  }
}

/// The model card, what a 16-bit export loses, and how to serve the result. Nothing may be saved afterwards.
void describe_result(const Call& call, const Cluster& cluster, const Assignment& assignment, Trainer& trainer,
                     const Metrics& metrics) {
  const std::optional<Adapter>& adapter = assignment.job.policy.adapter;
  Options options = assignment.options;
  TrainedModel model{options, adapter ? adapter->rank : 0, std::ssize(assignment.training)};
  if (const auto& merged = assignment.job.policy.merged; merged && adapter) {  // the result holds both adapters
    options.model_name_or_path = merged->base.name;
    options.model_revision = merged->base.revision;
    model.adapter_rank += merged->settings.rank;
    model.has_copies = !merged->settings.copies.empty();
  }
  model.has_copies |= adapter && !adapter->copies.empty();
  call.world.on_leader([&] {
    if (!write_model_card(model, metrics))
      call.say("note: README.md is not this program's, so no model card replaces it.");
  });
  if (const DType type = result_type(assignment); type != DType::float32) {
    call.say("note: " + measure_rounding(cluster, assignment, trainer, type));
  }
  call.say("to serve it: " + vllm_command(model));
}

}  // namespace

void train(const Call& call) {
  const World& world = call.world;
  std::optional<UnsavedWork> unsaved;  // first, so that it lasts while all else is freed
  Options options = call.invocation.options;
  world.on_leader([&] { adopt_stored_date(options, call.invocation.given); });
  world.broadcast(options.template_date);

  Machine machine(world, options);
  Setup setup(world, options, true);
  Job job = setup.job(machine.hardware(), true);
  const Sources sources = setup.open(job);
  call.note(setup.notes);
  const fs::path tokenizer = setup.tokenizer_folder();
  const PairSource data(options, tokenizer, job.policy.architecture.vocabulary);
  const Dataset training = data.training(world);
  const Dataset evaluation = data.evaluation(world).value_or(Dataset{});
  for (const Dataset* dataset : {&training, &evaluation}) {
    for (const std::string& line : dataset->summary) call.say(line);
    call.note(dataset->notes);
  }
  Assignment assignment = Assignment::make(options, job, sources, training.pairs, evaluation.pairs, machine.hardware());
  RunIdentity identity = identify(world, assignment, training.fingerprint, evaluation.fingerprint);
  if (!options.global_batch_size) keep_batch_size(call, assignment, identity);
  assignment.origin = {&data.tokenizer(), training.files, training.rows - std::ssize(training.pairs)};

  std::optional<RunFolder> folder;
  world.on_leader([&] { folder.emplace(identity); });
  nlohmann::ordered_json summary = {{"output_dir", options.output_dir}};
  if (world.max(folder && folder->finished() ? 1 : 0) == 1) {
    call.say(fmt::format("this run has already finished, in {}", options.output_dir));
  } else {
    assignment.require_fit();
    call.say(fmt::format("data: {} pairs, {} a step", training.pairs.size(), *assignment.options.global_batch_size));
    call.say(describe(assignment.plan, job, assignment.workload, assignment.hardware));
    warn_of_single_cores(call, assignment);
    const Cluster cluster = machine.start();
    const Say say = [&](std::string_view line) { call.say(line); };
    const auto settings_in = [&](const fs::path& to) { write_settings(to, assignment, tokenizer, training); };
    Checkpoints checkpoints(cluster, identity, world.max(folder && folder->is_continued() ? 1 : 0) == 1, settings_in,
                            say);
    world.on_leader([&] {
      folder->begin();
      if (folder->replaced().empty()) return;
      say(fmt::format("warning: overwrite_output_dir removed the earlier run in {}, with its checkpoints ({})",
                      options.output_dir, folder->replaced()));
    });
    require_shared_folder(world, options.output_dir);
    Trainer trainer(cluster, assignment, say);
    unsaved.emplace();
    const Metrics metrics = run_to_end(cluster, assignment, trainer, checkpoints);
    for (const auto& metric : metrics) summary[metric.first] = metric.second;
    world.on_leader([&] {
      settings_in(options.output_dir);
      folder->finish();
    });
    checkpoints.finish();
    call.say(fmt::format("saved the {} in {}", job.policy.adapter ? "adapter" : "model", options.output_dir));
    describe_result(call, cluster, assignment, trainer, metrics);
  }
  if (options.json) call.print(summary.dump());
}

}  // namespace dpo::cli
