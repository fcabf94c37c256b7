#include "src/run/run_folder.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "io/files.hpp"
#include "io/hub/settings.hpp"
#include "kernels/errors.hpp"
#include "src/config/run_yaml.hpp"
#include "src/run/checkpoint_folders.hpp"
#include "src/run/folder_claim.hpp"
#include "src/run/run_files.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWaysOut = "Choose another output_dir, or set overwrite_output_dir: true";

bool is_writable(const fs::path& folder) { return access(folder.c_str(), R_OK | W_OK | X_OK) == 0; }

void require_writable(const fs::path& folder) {
  fs::path existing = fs::absolute(folder);
  while (!is_taken(existing)) existing = existing.parent_path();
  std::error_code absent;
  if (!fs::is_directory(existing, absent)) {
    throw InputError(fmt::format("{}: is not a folder. Choose another output_dir.", existing.string()));
  }
  if (!is_writable(existing)) {
    throw InputError(
        fmt::format("{}: cannot be written ({}). Choose another output_dir.", existing.string(), std::strerror(errno)));
  }
}

void refuse_own_inputs(const fs::path& folder, const Inputs& inputs) {
  const auto refuse = [](const fs::path& path, const std::string& role) {
    if (role.empty()) return;
    throw InputError(fmt::format("{}: is this run's {}, and the run would write over it. Choose another output_dir.",
                                 path.string(), role));
  };
  refuse(folder, inputs.role_of(folder));
  for (const std::string& name : model_files_in(folder)) refuse(folder / name, inputs.role_within(folder / name));
  for (const char* name : kLogFiles) refuse(folder / name, inputs.role_within(folder / name));
  for (const std::int64_t step : checkpoint_steps(folder)) {
    const fs::path checkpoint = checkpoint_folder(folder, step);
    if (inputs.role_within(checkpoint).empty()) continue;
    for (const CheckedFile& file : files_of_checkpoint(checkpoint)) {
      refuse(checkpoint, inputs.role_within(checkpoint / file.name));
    }
  }
}

[[noreturn]] void refuse_foreign(const fs::path& file) {
  throw InputError(
      fmt::format("{}: was not written by a run of dpo_hpc, or has changed since, and this run could replace it. Move "
                  "it away, or choose another output_dir.",
                  file.string()));
}

/// What `folder` holds, but for the caches and logs that this run may have begun to fill there.
std::vector<fs::path> others_contents(const OutputOptions& options, const fs::path& folder) {
  const fs::path root = cache_root(options.cache_dir).value_or("");
  const fs::path hub = HubSettings::from_environment(options.cache_dir).cache;
  Inputs own;
  for (const char* cache : {"tokens", "reference", "weights"}) own.add("cache", root.empty() ? root : root / cache);
  for (const fs::path& entry : entries_of(hub)) {
    const std::string name = entry.filename();
    if (name.starts_with("models--") || name.starts_with("datasets--")) own.add("cache", entry);
  }
  std::error_code absent;
  for (const fs::path& place : {root, hub, fs::path(options.logging_dir)}) {
    if (!fs::equivalent(place, folder, absent)) own.add("cache", place);
  }
  std::vector<fs::path> contents = contents_of(folder);
  std::erase_if(contents, [&](const fs::path& entry) { return !own.role_within(entry).empty(); });
  return contents;
}

/// For a folder that holds no run.
void refuse_others_files(const OutputOptions& options, const fs::path& folder) {
  if (const fs::path file = foreign_model_file(folder, std::nullopt); !file.empty()) refuse_foreign(file);
  for (const fs::path& entry : entries_of(folder)) {
    if (has_checkpoint_name(entry) || std::ranges::count(kLogFiles, entry.filename().string()) > 0)
      refuse_foreign(entry);
  }
  const std::vector<fs::path> contents = others_contents(options, folder);
  if (contents.empty() || options.overwrite_output_dir) return;
  throw InputError(fmt::format("{}: holds files that are not a run's, such as '{}'. {} to write beside them.",
                               folder.string(), contents.front().filename().string(), kWaysOut));
}

}  // namespace

RunFolder::RunFolder(RunIdentity identity, Inputs inputs)
    : state_{std::move(identity), fs::current_path()},
      inputs_(std::move(inputs)),
      path_(state_.identity.options.output_dir) {
  if (is_half_published(path_)) {
    const FolderClaim claim(path_);
    finish_publishing(path_, kResultManifest, inputs_);
  }
  holds_ = inspect();
  if (!has_result()) require_writable(path_);
}

RunFolder::~RunFolder() = default;

RunFolder::Holds RunFolder::inspect() {
  const RunIdentity& identity = state_.identity;
  refuse_own_inputs(path_, inputs_);
  if (!holds_run(path_)) {
    refuse_others_files(identity.options, path_);
    return Holds::nothing_of_this_run;
  }
  const std::optional<StoredRun> stored = StoredRun::in(path_);
  const std::optional<Result> result = Result::in(path_);
  const bool is_named = stored && is_same_run(stored->identity, identity);
  state_.is_replacing = is_named && stored->is_replacing;
  if (!result || result->is_export || !is_same_run(result->identity, identity))
    return inspect_unfinished(stored, result);
  damage_ = result->damage();
  if (!damage_.empty()) return inspect_unfinished(stored, result);
  // A job that ends by itself gives up its claim.
  const bool was_cut_short = !stored || (is_named && (!stored->is_finished || is_taken(path_ / FolderClaim::kFile)));
  return was_cut_short && is_writable(path_) ? Holds::result_untidy : Holds::result;
}

RunFolder::Holds RunFolder::inspect_unfinished(const std::optional<StoredRun>& stored,
                                               const std::optional<Result>& result) {
  const bool may_replace = state_.identity.options.overwrite_output_dir;
  const auto changes = stored ? differences(stored->identity, state_.identity) : std::vector<std::string>();
  if (!changes.empty()) {
    replaced_ = fmt::to_string(fmt::join(changes, "; "));
    if (!may_replace) {
      throw InputError(
          fmt::format("{}: holds another run ({}). {} to replace it.", path_.string(), replaced_, kWaysOut));
    }
  } else if (!stored || (stored->is_from_checkpoint && !result && holds_weights(path_))) {  // they may be the result
    if (!may_replace) {
      throw InputError(fmt::format("{}: is damaged or missing, or from another version of dpo_hpc. To train again: {}.",
                                   (path_ / kRunState).string(), kWaysOut));
    }
    if (!stored) replaced_ = fmt::format("its {} is damaged", kRunState);
  }
  if (replaced_.empty()) return Holds::this_run;
  if (const fs::path file = foreign_model_file(path_, result); !file.empty()) refuse_foreign(file);
  state_.is_replacing = true;
  return Holds::nothing_of_this_run;
}

void RunFolder::begin() {
  std::error_code failure;
  fs::create_directories(path_, failure);
  if (failure) {
    throw InputError(
        fmt::format("{}: cannot be made ({}). Choose another output_dir.", path_.string(), failure.message()));
  }
  claim_ = std::make_unique<FolderClaim>(path_);
  for (const fs::path& draft : drafts_in(path_)) discard_draft(draft, inputs_);
  if (has_result()) return;
  // Another job may have used the folder while this one read its data.
  holds_ = inspect();
  if (has_result()) {
    throw InputError(
        fmt::format("{}: this run has been finished by another job. Use its result, or choose another output_dir.",
                    path_.string()));
  }
  const std::optional<Result> earlier = Result::in(path_);
  if (earlier) earlier->write_manifest(path_);  // it may be known only by the state, which is about to change
  if (holds_ != Holds::this_run) {
    const bool is_of_result = earlier && note_on_replacement(*earlier).empty() && is_taken(path_ / kMetricsFile);
    if (is_of_result) publish_file(path_ / kMetricsFile, path_ / kReplacedMetricsFile);
    remove_listed(path_, {{kMetricsFile}, {kTrackerId}, {kComparisonFile}}, inputs_);
  }
  remove_listed(path_, {{kWorstPairsFile}, {kReportPage}, {kEvalSamplesFile}}, inputs_);
  state_.write(path_);
  write_atomically(path_ / kRunYaml, to_yaml(state_.identity.options));
}

std::vector<std::string> RunFolder::publish(const fs::path& draft) {
  return Result{path_, state_.identity, state_.working_dir}.publish(draft, inputs_);
}

void RunFolder::finish() {
  const Result result = Result::in(path_).value();
  remove_listed(path_, {{kReplacedMetricsFile}}, inputs_);
  for (const char* name : kLogFiles) {
    if (is_taken(path_ / name)) sync_to_disk(path_ / name);
  }
  StoredRun{result.identity, result.working_dir, /*is_finished=*/true}.write(path_, result.files);
  holds_ = Holds::result;
}

}  // namespace dpo
