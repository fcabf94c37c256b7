#include "src/train/prepared_run.hpp"

#include <fmt/core.h>

#include "kernels/errors.hpp"
#include "mpi/watchdog.hpp"
#include "src/data/lengths.hpp"
#include "src/plan/explanation.hpp"
#include "src/run/run_files.hpp"
#include "src/run/stored_run.hpp"
#include "src/train/end_token.hpp"

namespace dpo {

Options PreparedRun::model_options(const Result& trained, const Options& now) {
  Options run = trained.identity.options;
  run.bf16 = now.bf16;
  run.dtype = now.dtype;
  if (!now.tokenizer_name_or_path.empty()) run.tokenizer_name_or_path = now.tokenizer_name_or_path;
  return run;
}

PreparedRun::PreparedRun(const World& world, Options options, Use use, Say say, const Result* trained,
                         const Checkpoint* checkpoint)
    : world_(world), options_(std::move(options)), say_(std::move(say)), machine_(world, options_) {
  const Watchdog::Reading reading;
  if (use == Use::sample || use == Use::sample_training || use == Use::sample_both || use == Use::bench_sampling) {
    prepare_sampling(use, trained, checkpoint);
    return;
  }
  const Hardware& hardware = machine_.hardware();
  const Options of_models = trained != nullptr ? model_options(*trained, options_) : options_;
  Setup setup(world, of_models, true);
  Job job = trained != nullptr ? setup.job_after(options_.model_name_or_path, hardware)
                               : setup.job(hardware, use == Use::train || use == Use::bench);
  const Sources sources = setup.open(job);
  for (const std::string& note : setup.notes) say_("note: " + note);
  if (trained != nullptr) require_unchanged(trained->identity, job, sources);
  if (use != Use::bench) tokenizer_folder_ = setup.tokenizer_folder();
  read_data(use, job);
  if (use == Use::score) {
    spec_ = RunSpec{options_, job, sources, {}, {}, hardware, Workload(job, {}, {}, 1)};  // planned by set_evaluation()
    return;
  }
  spec_ = RunSpec::make(options_, job, sources, training_.pairs, evaluation_.pairs, hardware);
  if (data_)
    spec_->origin = {&data_->tokenizer(), training_.files,
                     training_.rows - training_.filtered - std::ssize(training_.pairs), evaluation_.trained_on};
}

void PreparedRun::read_data(Use use, const Job& job) {
  const std::int64_t vocabulary = job.policy.architecture.vocabulary;
  if (use == Use::bench) {
    training_.pairs = pairs_of_lengths(options_, vocabulary);
    return;
  }
  data_.emplace(options_, tokenizer_folder_, vocabulary);
  if (use == Use::score) return;
  if (use != Use::evaluate) training_ = data_->training(world_);
  evaluation_ = data_->evaluation(world_, &training_).value_or(Dataset{});
  training_.prompts.clear();
  if (use == Use::evaluate && !has_evaluation_set(options_)) evaluation_ = data_->training(world_);
  for (const Dataset* dataset : {&training_, &evaluation_}) {
    for (const std::string& line : dataset->summary) say_(line);
    for (const std::string& note : dataset->notes) say_("note: " + note);
  }
  warn_of_end_token(job, data_->tokenizer(), training_.end_token, say_);
}

void PreparedRun::require_unchanged(const RunIdentity& run, const Job& job, const Sources& sources) const {
  const auto check = [&](const char* option, const std::filesystem::path& settings, const WeightSource& weights,
                         const std::optional<MergedAdapter>& merged, const ModelIdentity& was) {
    const std::string changed = changed_part(was, identify_model(world_, settings, weights, options_.cache_dir),
                                             settings.parent_path(), merged ? merged->folder : "");
    if (changed.empty()) return;
    throw InputError(
        fmt::format("{}: has changed since the run used it as {}, so the scores would not be the run's. Restore it.",
                    changed, option));
  };
  const ModelSpec &policy = job.policy, &reference = job.reference;
  const bool is_other = !run.options.ref_model_name_or_path.empty();
  if (policy.adapter)
    check("model_name_or_path", policy.folder / "config.json", sources.policy.base, policy.merged, run.model);
  if (job.reference_kind == ReferenceKind::none) return;
  if (is_other || !policy.adapter) {
    check(is_other ? "ref_model_name_or_path" : "model_name_or_path", reference.folder / "config.json",
          sources.reference.base, reference.merged, is_other ? run.reference : run.model);
  }
  if (reference.adapter_folder.empty()) return;
  check("adapter_name_or_path", reference.adapter_folder / kAdapterConfig, sources.reference.adapter, {}, run.adapter);
}

Inputs PreparedRun::inputs() const {
  Inputs inputs = inputs_named_by(options_);
  const auto add_model = [&](const char* option, const ModelSpec& model) {
    inputs.add(model.merged ? fmt::format("{}'s base", option) : option, model.folder);
    if (model.merged) inputs.add(option, model.merged->folder);
    inputs.add("adapter_name_or_path", model.adapter_folder);
  };
  add_model("model_name_or_path", spec_->job.policy);
  add_model("ref_model_name_or_path", spec_->job.reference);
  inputs.add("tokenizer", tokenizer_folder_);
  for (const Dataset* dataset : {&training_, &evaluation_}) {
    for (const std::string& file : dataset->files) inputs.add("data", file);
  }
  return inputs;
}

RunIdentity PreparedRun::identity() const {
  const Job& job = spec_->job;
  const Sources& sources = spec_->sources;
  const auto identify = [&](const std::filesystem::path& settings, const WeightSource& weights) {
    return identify_model(world_, settings, weights, options_.cache_dir);
  };
  RunIdentity identity{spec_->resolved_options(), training_.fingerprint,
                       identify(job.policy.folder / "config.json", sources.policy.base)};
  if (!job.policy.adapter_folder.empty()) {
    identity.adapter = identify(job.policy.adapter_folder / kAdapterConfig, sources.policy.adapter);
  }
  if (job.reference_kind != ReferenceKind::none && !options_.ref_model_name_or_path.empty()) {
    identity.reference = identify(job.reference.folder / "config.json", sources.reference.base);
  }
  if (options_.load_best_model_at_end || options_.early_stopping_patience > 0)
    identity.evaluation = evaluation_.fingerprint;
  return identity;
}

void PreparedRun::set_batch_size(std::int64_t pairs) {
  const RunSpec old = *spec_;
  options_.global_batch_size = pairs;
  options_.batch_unit = "row";
  spec_ =
      RunSpec::make(options_, old.job, old.sources, old.training, old.evaluation, old.hardware, old.workload.sampling);
  spec_->origin = old.origin;
}

void PreparedRun::set_evaluation(Examples examples) {
  const RunSpec old = *spec_;
  evaluation_.pairs = std::move(examples);
  spec_ = RunSpec::make(options_, old.job, old.sources, old.training, evaluation_.pairs, old.hardware,
                        old.workload.sampling);
  spec_->origin = old.origin;
}

const RankContext& PreparedRun::context() {
  if (context_) return *context_;
  if (machine_.hidden_gpus()) say_("warning: " + *machine_.hidden_gpus());
  const int split = spec_->plan.main.layout.expert_parallel, sharers = spec_->plan.main.layout.context_ranks();
  std::vector<GroupUse> groups;
  if (split > 1) groups = {{Group::consecutive(split), /*with_all_to_all=*/true}, {Group::strided(split)}};
  if (sharers > 1) groups.push_back({Group::consecutive(sharers)});
  context_.emplace(machine_.start(groups));
  // Any later plan must do with the groups that are open.
  if (spec_->job.experts() > 0) options_.expert_parallel = spec_->options.expert_parallel = split;
  if (spec_->hardware != machine_.hardware()) {
    spec_->hardware = machine_.hardware();
    Options alike = spec_->options;
    if (sharers > 1) alike.context_parallel = sharers;
    spec_->plan = make_plan(spec_->job, spec_->workload, spec_->hardware, alike);
    say_(fmt::format("note: NCCL took {} of a GPU, which is more than was planned", in_units(machine_.nccl_bytes())));
    if (spec_->plan.fits()) say_(describe(spec_->plan, spec_->job, spec_->workload, spec_->hardware));
  }
  return *context_;
}

Trainer PreparedRun::load() {
  spec_->require_fit();
  const RankContext& started = context();
  spec_->require_fit();  // it may have been made again
  return {started, *spec_, say_};
}

}  // namespace dpo
