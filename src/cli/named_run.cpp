#include "src/cli/named_run.hpp"

#include <fmt/core.h>

#include "src/checkpoint/checkpoints.hpp"
#include "src/config/option_table.hpp"
#include "src/run/stored_run.hpp"

namespace dpo::cli {

Options with_defaults_of(const Result& run, const Invocation& invocation) {
  const Options& given = invocation.options;
  if (invocation.given.contains("config")) return given;
  Options options = run.identity.options;
  for (const std::string& name : invocation.given) {
    const OptionSpec* option = find_option(name);
    if (option != nullptr) std::visit([&](auto member) { options.*member = given.*member; }, option->member);
  }
  if (invocation.given.contains("eval_dataset_name")) options.eval_datasets = given.eval_datasets;
  if (invocation.given.contains("eval_datasets")) options.eval_dataset_name = given.eval_dataset_name;
  if (invocation.given.contains("dataset_name")) options.datasets = given.datasets;
  if (invocation.given.contains("datasets")) options.dataset_name = given.dataset_name;
  if (has_training_set(given)) {  // pairs that are named now are scored in place of the run's evaluation set
    options.eval_dataset_name = given.eval_dataset_name;
    options.eval_datasets = given.eval_datasets;
    options.dataset_train_split = given.dataset_train_split;
    options.dataset_test_split = given.dataset_test_split;
    options.test_split_size = given.test_split_size;
    options.max_samples = given.max_samples;
    options.eval_strategy = given.eval_strategy;
    options.eval_on_start = given.eval_on_start;
  }
  // The run's layout suited the machine that trained it.
  options.device = given.device;
  options.zero_stage = given.zero_stage;
  options.expert_parallel = given.expert_parallel;
  options.context_parallel = given.context_parallel;
  options.piece_tokens = given.piece_tokens;
  options.vocabulary_slices = given.vocabulary_slices;
  options.offload_param = given.offload_param;
  options.precompute_ref_log_probs = given.precompute_ref_log_probs;
  options.json = given.json;
  options.max_time = given.max_time;
  options.num_samples = given.num_samples;
  static_cast<JudgingOptions&>(options) = given;  // a folder from elsewhere must not bring a command to run
  enter_working_dir_of(run, options, invocation.given);
  return options;
}

std::optional<Result> run_in(const Call& call, const std::filesystem::path& folder) {
  bool is_run = false;
  call.world.on_leader([&] {
    refuse_as_model(folder);
    const std::optional<Result> run = finished_run(folder);
    is_run = run.has_value();
    if (const std::string note = run ? note_on_replacement(*run) : ""; !note.empty()) call.say(note);
  });
  return call.world.max(is_run ? 1 : 0) == 1 ? Result::in(folder) : std::nullopt;
}

NamedModel::NamedModel(const Call& call) : options(call.invocation.options) {
  const std::filesystem::path folder = options.model_name_or_path;
  bool is_unfinished = false;
  call.world.on_leader([&] { is_unfinished = is_no_model_yet(folder); });
  if (call.world.max(is_unfinished ? 1 : 0) == 1) {
    checkpoint = first_whole(call.world, checkpoints_at(std::filesystem::absolute(folder)), 0, call.speaker());
  }
  if (checkpoint) {
    const std::filesystem::path home = checkpoint->folder / "..";
    const std::optional<StoredRun> stored = StoredRun::in(home);
    run = Result{home, checkpoint->identity, stored ? stored->working_dir : ""};
    call.say(fmt::format("model: the checkpoint of step {}", checkpoint->position.step));
  } else {
    run = run_in(call, folder);
  }
  if (run) options = with_defaults_of(*run, call.invocation);
}

}  // namespace dpo::cli
