#include "src/run/stored_run.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "kernels/errors.hpp"
#include "src/config/checkpoint_options.hpp"
#include "src/config/option_table.hpp"
#include "src/run/checkpoint_folders.hpp"
#include "src/run/run_files.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

std::optional<RunIdentity> run_of_checkpoints(const fs::path& folder) {
  for (const fs::path& checkpoint : checkpoints_at(folder)) {
    if (auto identity = identity_of_checkpoint(checkpoint)) return identity;
  }
  return std::nullopt;
}

std::optional<Result> result_of_run(const fs::path& folder) {
  std::optional<Result> result = Result::in(folder);
  return result && !result->is_export ? result : std::nullopt;
}

/// The runs that these options could continue, or have finished, as far as can be told before anything is checked.
std::vector<RunIdentity> earlier_runs(const Options& options) {
  std::vector<RunIdentity> runs;
  const std::string named = named_checkpoint(options);
  if (const auto run = named.empty() ? std::nullopt : run_of_checkpoints(named)) runs.push_back(*run);
  if (!holds_run(options.output_dir)) return runs;
  if (const auto run = StoredRun::in(options.output_dir)) runs.push_back(run->identity);
  if (const auto result = result_of_run(options.output_dir)) runs.push_back(result->identity);
  return runs;
}

/// Calls visit(name, value) for each option that can name a file or folder that a run reads.
template <typename AnyOptions, typename Visit>
void for_each_input(AnyOptions& options, const Visit& visit) {
  for (const OptionGroup& group : option_groups()) {
    for (const OptionSpec& spec : group.options) {
      const auto* member = std::get_if<std::string Options::*>(&spec.member);
      if (!spec.is_path || member == nullptr || spec.name == "output_dir" || spec.name == "cache_dir") continue;
      visit(std::string(spec.name), options.**member);
    }
  }
}

}  // namespace

std::optional<StoredRun> StoredRun::in(const fs::path& folder) {
  try {
    const Json state = read_json_object(folder / kRunState);
    return StoredRun{read_identity(state, folder / kRunState), state.value("working_dir", ""), state.at("finished"),
                     state.value("replacing", false)};
  } catch (const std::exception&) {
    const std::optional<RunIdentity> recovered = run_of_checkpoints(folder);
    if (!recovered) return std::nullopt;
    return StoredRun{.identity = *recovered, .is_from_checkpoint = true};
  }
}

void StoredRun::write(const fs::path& folder, const Manifest& result) const {
  Json state = {{"finished", is_finished},
                {"weights", Json::array()},
                {"replacing", is_replacing},
                {"working_dir", working_dir.string()}};
  for (const CheckedFile& file : result) {
    if (is_weights_file(file.name)) state["weights"].push_back(file.name);
  }
  add_identity(state, identity);
  write_durably(folder / kRunState, state.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

bool holds_run(const fs::path& folder) {
  if (folder.empty() || identity_of_checkpoint(folder)) return false;
  if (is_taken(folder / kRunState) || result_of_run(folder)) return true;
  // Checkpoints that were copied here do not make someone else's model a run's.
  return (is_taken(folder / kRunYaml) || is_taken(folder / kMetricsFile) || model_files_in(folder).empty()) &&
         run_of_checkpoints(folder);
}

bool holds_weights(const fs::path& folder) { return std::ranges::any_of(model_files_in(folder), is_weights_file); }

std::optional<Options> options_of_run(const fs::path& folder) {
  if (!holds_run(folder)) return std::nullopt;
  if (const auto run = StoredRun::in(folder)) return run->identity.options;
  if (const auto result = result_of_run(folder)) return result->identity.options;
  throw InputError(fmt::format("{}: is damaged, or from another version of dpo_hpc. Restore it, or train again.",
                               (folder / kRunState).string()));
}

std::optional<Result> finished_run(const fs::path& folder) {
  if (!holds_run(folder)) return std::nullopt;
  if (std::optional<Result> result = result_of_run(folder)) {
    result->require_whole();
    return result;
  }
  const std::optional<StoredRun> run = StoredRun::in(folder);
  if ((run && !run->is_from_checkpoint) || !holds_weights(folder)) return std::nullopt;
  throw InputError(
      fmt::format("{}: is damaged or missing, so the weights beside it may be newer or better than any checkpoint. Use "
                  "them as they are, or name a checkpoint-N.",
                  (folder / kRunState).string()));
}

std::string note_on_replacement(const Result& result) {
  const std::optional<StoredRun> run = StoredRun::in(result.folder);
  if (!run || is_same_run(run->identity, result.identity)) return "";
  return fmt::format(
      "note: {} still has the result of the earlier run, which is used: the run that replaces it has not finished",
      result.folder.string());
}

bool is_no_model_yet(const fs::path& folder) {
  const bool has_settings = is_taken(folder / "config.json") || is_taken(folder / kAdapterConfig);
  return identity_of_checkpoint(folder) ? !holds_weights(folder) : !has_settings && holds_run(folder);
}

void refuse_as_model(const fs::path& folder) {
  if (!is_no_model_yet(folder)) return;
  const bool is_checkpoint = identity_of_checkpoint(folder).has_value();
  throw InputError(fmt::format("{}: is {}, and no model yet. {} with dpo_hpc export, and name that folder.",
                               folder.string(), is_checkpoint ? "a checkpoint" : "a run that has not finished",
                               is_checkpoint ? "Write it out" : "Finish it, or write its newest checkpoint out"));
}

std::optional<std::int64_t> stored_batch_size(RunIdentity now) {
  const auto pairs_a_rank = [](const TrainingOptions& o) {
    return o.per_device_train_batch_size * o.gradient_accumulation_steps;
  };
  for (const RunIdentity& before : earlier_runs(now.options)) {
    now.options.global_batch_size = before.options.global_batch_size;
    if (pairs_a_rank(before.options) == pairs_a_rank(now.options) && is_same_run(before, now)) {
      return now.options.global_batch_size;
    }
  }
  return std::nullopt;
}

void adopt_stored_date(Options& options, const std::set<std::string>& given) {
  if (given.contains("template_date")) return;
  const std::vector<RunIdentity> runs = earlier_runs(options);
  if (runs.empty() || runs.front().options.template_date.empty()) return;
  options.template_date = runs.front().options.template_date;
}

Inputs inputs_named_by(const Options& options) {
  Inputs inputs;
  for_each_input(options, [&](const std::string& name, const std::string& path) {
    std::error_code absent;
    if (name != "chat_template" || fs::is_regular_file(path, absent)) inputs.add(name, path);  // else a built-in's name
  });
  return inputs;
}

void enter_working_dir_of(const Result& run, Options& options, const std::set<std::string>& given) {
  const fs::path output_dir = run.identity.options.output_dir;
  std::error_code absent;
  // A project that was moved or copied whole has its own inputs.
  const bool is_at_home = output_dir.is_relative() && fs::equivalent(output_dir, run.folder, absent);
  const bool has_lists = given.contains("data_files") || given.contains("datasets") ||
                         given.contains("eval_datasets") || given.contains("dataset_dir");
  if (is_at_home || has_lists || !fs::is_directory(run.working_dir, absent)) return;
  for_each_input(options, [&](const std::string& name, std::string& path) {
    const bool is_local = fs::exists(path, absent) || path.find_first_of("*?[") != std::string::npos;
    if (is_local && given.contains(name)) path = fs::absolute(path);
  });
  if (given.contains("cache_dir") && !options.cache_dir.empty()) options.cache_dir = fs::absolute(options.cache_dir);
  fs::current_path(run.working_dir);
}

}  // namespace dpo
