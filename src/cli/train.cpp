#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "io/chat/chat_template.hpp"
#include "src/cli/commands.hpp"
#include "src/data/dataset.hpp"
#include "src/plan/explanation.hpp"
#include "src/run/companions.hpp"
#include "src/run/run_folder.hpp"
#include "src/train/export.hpp"
#include "src/train/journal.hpp"
#include "src/train/machine.hpp"

namespace dpo::cli {
namespace {

namespace fs = std::filesystem;

DType export_type(const Options& options, const Job& job) {
  if (options.export_dtype == "float32") return DType::float32;
  if (options.export_dtype == "bfloat16") return DType::bfloat16;
  if (options.export_dtype == "float16") return DType::float16;
  return job.policy.adapter ? DType::float32 : job.policy.source_type;
}

Metrics run_steps(const World& world, const Assignment& assignment, Trainer& trainer) {
  const Schedule schedule(assignment.options, std::ssize(assignment.training));
  Journal journal(world, assignment, schedule);
  for (std::int64_t done = 0;; ++done) {
    if (schedule.evaluates_after(done)) {
      const Stopwatch watch;
      const std::vector<PairResult> results = trainer.evaluate();
      journal.add_evaluation(done, results, watch.seconds());
    }
    if (done == schedule.total_steps()) return journal.finish();
    const Stopwatch watch;
    const StepRecord record = trainer.step(done);
    journal.add_step(done, record, watch.seconds());
  }
}

void save_result(const Cluster& cluster, const Assignment& assignment, Trainer& trainer, const fs::path& tokenizer,
                 const Dataset& training) {
  const Options& options = assignment.options;
  const ModelSpec& policy = assignment.job.policy;
  Companions companions{policy.adapter.has_value(), export_type(options, assignment.job), training.end_token};
  export_masters(cluster, trainer.settle().buffers(), options.output_dir, companions.is_adapter,
                 companions.weights_type);
  cluster.world.on_leader([&] {
    if (!options.chat_template.empty()) companions.chat_template = ChatTemplate::named(options.chat_template).source();
    write_companions(options.output_dir, policy.folder, tokenizer, companions);
    const std::string& base = options.model_name_or_path;
    if (policy.adapter)
      write_adapter_config(options.output_dir, policy.architecture, *policy.adapter,
                           fs::exists(base) ? fs::canonical(base).string() : base);
  });
}

}  // namespace

void train(const Call& call) {
  const World& world = call.world;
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
  const Assignment assignment =
      Assignment::make(options, job, sources, training.pairs, evaluation.pairs, machine.hardware());

  std::optional<RunFolder> folder;
  world.on_leader([&] {
    folder.emplace(resolved(assignment.options, job, assignment.plan, assignment.hardware), training.fingerprint);
  });
  nlohmann::ordered_json summary = {{"output_dir", options.output_dir}};
  if (world.max(folder && folder->finished() ? 1 : 0) == 1) {
    call.say(fmt::format("this run has already finished, in {}", options.output_dir));
  } else {
    assignment.require_fit();
    call.say(fmt::format("data: {} pairs, {} a step", training.pairs.size(), *assignment.options.global_batch_size));
    call.say(describe(assignment.plan, job, assignment.workload, assignment.hardware));
    const Cluster cluster = machine.start();
    world.on_leader([&] { folder->begin(); });
    Trainer trainer(cluster, assignment, [&](std::string_view line) { call.say(line); });
    for (const auto& metric : run_steps(world, assignment, trainer)) summary[metric.first] = metric.second;
    save_result(cluster, assignment, trainer, tokenizer, training);
    world.on_leader([&] { folder->finish(); });
    call.say(fmt::format("saved the {} in {}", job.policy.adapter ? "adapter" : "model", options.output_dir));
  }
  if (options.json) call.print(summary.dump());
}

}  // namespace dpo::cli
