#include "src/run/run_folder.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>
#include <system_error>

#include "io/files.hpp"
#include "io/json.hpp"
#include "kernels/errors.hpp"
#include "kernels/handle.hpp"
#include "src/config/option_table.hpp"
#include "src/config/run_yaml.hpp"
#include "src/run/folder_claim.hpp"
#include "src/run/run_files.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWaysOut = "Choose another output_dir, or set overwrite_output_dir: true";

/// `run_state.json`. It has its own copy of the options, since people edit `run.yaml` to start the next run.
struct StoredRun {
  Options options;
  std::string data_fingerprint;
  bool finished;
  std::vector<std::string> weights;
};

bool holds_run(const fs::path& folder) {
  std::error_code unreadable;
  return !folder.empty() && fs::exists(folder / kRunState, unreadable);
}

StoredRun read_stored_run(const fs::path& folder) {
  const fs::path file = folder / kRunState;
  try {
    const Json state = read_json_object(file);
    return {parse_options(state.at("options").get<std::string>(), file),
            state.at("data_fingerprint").get<std::string>(), state.at("finished").get<bool>(),
            state.at("weights").get<std::vector<std::string>>()};
  } catch (const std::exception&) {
    throw InputError(fmt::format("{}: is damaged, or from another version of dpo_hpc. To train again: {}.",
                                 file.string(), kWaysOut));
  }
}

std::string hexadecimal(std::uint64_t value) { return fmt::format("{:016x}", value); }

void require_writable(const fs::path& folder) {
  fs::path existing = fs::absolute(folder);
  std::error_code absent;
  while (!fs::exists(fs::symlink_status(existing, absent))) existing = existing.parent_path();
  if (!fs::is_directory(existing, absent)) {
    throw InputError(fmt::format("{}: is not a folder. Choose another output_dir.", existing.string()));
  }
  if (access(existing.c_str(), R_OK | W_OK | X_OK) != 0) {
    throw InputError(
        fmt::format("{}: cannot be written ({}). Choose another output_dir.", existing.string(), std::strerror(errno)));
  }
}

void refuse_own_inputs(const Options& options, const fs::path& folder) {
  std::vector<fs::path> replaced = run_files_in(folder);
  replaced.push_back(folder);
  for (const OptionGroup& group : option_groups()) {
    for (const OptionSpec& spec : group.options) {
      const auto* member = std::get_if<std::string Options::*>(&spec.member);
      if (!spec.is_path || member == nullptr || spec.name == "output_dir" || spec.name == "cache_dir") continue;
      const std::string& input = options.**member;
      std::error_code absent;
      const auto is_input = [&](const fs::path& path) { return fs::equivalent(path, input, absent); };
      if (std::none_of(replaced.begin(), replaced.end(), is_input)) continue;
      throw InputError(fmt::format("{}: is this run's {}, and the run would write over it. Choose another output_dir.",
                                   input, spec.name));
    }
  }
}

/// For a folder that holds no run.
void refuse_others_files(const Options& options, const fs::path& folder) {
  for (const fs::path& file : run_files_in(folder)) {
    if (file.extension() == ".partial") continue;
    throw InputError(
        fmt::format("{}: was not written by a run of dpo_hpc, and this run could replace it. Move it away, "
                    "or choose another output_dir.",
                    file.string()));
  }
  const std::vector<fs::path> contents = contents_of(folder);
  if (contents.empty() || options.overwrite_output_dir) return;
  throw InputError(fmt::format("{}: holds files that are not a run's, such as '{}'. {} to write beside them.",
                               folder.string(), contents.front().filename().string(), kWaysOut));
}

/// A run must not count as finished while its weights could still be lost with the node.
void sync_to_disk(const fs::path& path) {
  const Handle<int, close, -1> file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (fsync(file.get()) != 0) throw std::system_error(errno, std::generic_category(), path.string());
}

}  // namespace

RunFolder::RunFolder(const Options& resolved, std::uint64_t data_fingerprint)
    : options_(resolved),
      data_fingerprint_(data_fingerprint),
      path_(resolved.output_dir),
      finished_(holds_this_run_finished()) {
  if (!finished_) require_writable(path_);
}

RunFolder::~RunFolder() = default;

bool RunFolder::holds_this_run_finished() const {
  refuse_own_inputs(options_, path_);
  if (!holds_run(path_)) {
    refuse_others_files(options_, path_);
    return false;
  }
  try {
    const StoredRun stored = read_stored_run(path_);
    std::vector<std::string> differences = result_changing_differences(stored.options, options_);
    if (differences.empty() && stored.data_fingerprint != hexadecimal(data_fingerprint_)) {
      differences.emplace_back("the data or its tokens have changed");
    }
    if (!differences.empty()) {
      throw InputError(fmt::format("{}: holds another run ({}). {} to replace it.", path_.string(),
                                   fmt::join(differences, "; "), kWaysOut));
    }
    const auto is_there = [this](const std::string& name) { return fs::exists(path_ / name); };
    return stored.finished && std::all_of(stored.weights.begin(), stored.weights.end(), is_there);
  } catch (const InputError&) {
    if (!options_.overwrite_output_dir) throw;
    return false;
  }
}

void RunFolder::begin() {
  std::error_code failure;
  fs::create_directories(path_, failure);
  if (failure) {
    throw InputError(
        fmt::format("{}: cannot be made ({}). Choose another output_dir.", path_.string(), failure.message()));
  }
  claim_ = std::make_unique<FolderClaim>(path_);
  // Another job may have used the folder while this one loaded its model.
  if (holds_this_run_finished()) {
    throw InputError(
        fmt::format("{}: this run has been finished by another job. Use its result, or choose another output_dir.",
                    path_.string()));
  }
  write_state(false);
  for (const fs::path& file : run_files_in(path_)) {
    if (file.filename() != kRunState && file.filename() != kRunYaml) fs::remove(file);
  }
  rmdir((path_ / kMoreTemplates).c_str());  // only if nothing else is in it
  write_atomically(path_ / kRunYaml, to_yaml(options_));
}

void RunFolder::finish() {
  for (const fs::path& file : run_files_in(path_)) sync_to_disk(file);
  write_state(true);
  finished_ = true;
}

void RunFolder::write_state(bool finished) const {
  Json weights = Json::array();
  for (const fs::path& file : run_files_in(path_)) {
    if (finished && file.extension() == ".safetensors") weights.push_back(file.filename().string());
  }
  const Json state = {{"finished", finished},
                      {"data_fingerprint", hexadecimal(data_fingerprint_)},
                      {"weights", weights},
                      {"options", to_yaml(options_)}};
  write_atomically(path_ / kRunState, state.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

std::optional<Options> options_of_run(const fs::path& folder) {
  if (!holds_run(folder)) return std::nullopt;
  return read_stored_run(folder).options;
}

void adopt_stored_date(Options& options, const std::set<std::string>& given) {
  if (given.contains("template_date")) return;
  try {
    const std::optional<Options> stored = options_of_run(options.output_dir);
    if (stored && !stored->template_date.empty()) options.template_date = stored->template_date;
  } catch (const InputError&) {
    return;  // RunFolder decides what becomes of a damaged run
  }
}

}  // namespace dpo
