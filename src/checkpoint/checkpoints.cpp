#include "src/checkpoint/checkpoints.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <sstream>
#include <thread>

#include "io/files.hpp"
#include "io/hdf5/file.hpp"
#include "kernels/errors.hpp"
#include "mpi/stop.hpp"
#include "src/config/checkpoint_options.hpp"
#include "src/run/run_files.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

/// What `list` returns on rank 0.
std::vector<fs::path> from_leader(const World& world, const std::function<std::vector<fs::path>()>& list) {
  std::string names;
  world.on_leader([&] {
    for (const fs::path& path : list()) names += path.string() + '\0';
  });
  world.broadcast(names);
  std::vector<fs::path> paths;
  std::istringstream stream(names);
  for (std::string name; std::getline(stream, name, '\0');) paths.emplace_back(name);
  return paths;
}

Manifest gather(const World& world, const Manifest& mine) {
  std::string lines;
  for (const CheckedFile& file : mine) lines += fmt::format("{} {} {}\n", file.name, file.bytes, file.checksum.value());
  std::istringstream stream(fmt::format("{}", fmt::join(world.all_gather(lines), "")));
  Manifest all;
  for (CheckedFile file{.checksum = 0}; stream >> file.name >> file.bytes >> *file.checksum;) all.push_back(file);
  return all;
}

bool is_of_run(const fs::path& checkpoint, const RunIdentity& run) {
  const std::optional<RunIdentity> identity = identity_of_checkpoint(checkpoint);
  return identity && is_same_run(*identity, run);
}

}  // namespace

std::optional<Checkpoint> first_whole(const World& world, const std::vector<fs::path>& folders, std::int64_t last_step,
                                      const Say& say) {
  for (const fs::path& folder : folders) {
    std::optional<Checkpoint> checkpoint;
    try {
      world.together([&] {
        checkpoint = Checkpoint::open(folder);
        checkpoint->verify(world.rank(), world.size(),
                           !checkpoint->position.is_last(last_step, checkpoint->identity.options));
      });
      return checkpoint;
    } catch (const InputError&) {
      throw;
    } catch (const Stopped&) {
      throw;
    } catch (const std::runtime_error& damage) {
      say(fmt::format("warning: passed over {}, which is not whole: {}", folder.string(), damage.what()));
    }
  }
  return std::nullopt;
}

Checkpoints::Checkpoints(const World& world, RunIdentity identity, const RunFolder* folder, std::int64_t last_step,
                         const Say& say)
    : world_(world), identity_(std::move(identity)), folder_(folder), run_(identity_.options.output_dir) {
  const auto sort_out = [&] {
    std::vector<fs::path> candidates;
    for (const std::int64_t step : checkpoint_steps(run_)) {
      const std::optional<RunIdentity> owner = identity_of_checkpoint(checkpoint_folder(run_, step));
      const bool is_own = owner ? is_same_run(*owner, identity_) : !folder_->is_replacing();
      if (is_own) own_.insert(step);
      if (!is_own && folder_->is_replacing()) {
        replaced_.insert(step);
      } else {
        candidates.push_back(checkpoint_folder(run_, step));
      }
    }
    return candidates;
  };
  start_ = newest_of(from_leader(world, sort_out), last_step, say);
  if (start_) saved_ = start_->position;
  passed_over_.insert(own_.begin(), own_.lower_bound(saved_.step));
  const std::string named = named_checkpoint(identity_.options);
  if (start_ || named.empty() || world.max(folder != nullptr && folder->has_result() ? 1 : 0) == 1) return;
  start_ = newest_of(from_leader(world, [&] { return checkpoints_at(named); }), last_step, say);
  if (start_) return;
  throw InputError(fmt::format(
      "resume_from_checkpoint: {} is not a whole checkpoint of dpo_hpc, and holds none. Name a checkpoint-N "
      "or a run's folder. To start from another tool's weights, name them in model_name_or_path.",
      named));
}

std::optional<Checkpoint> Checkpoints::newest_of(const std::vector<fs::path>& folders, std::int64_t last_step,
                                                 const Say& say) const {
  std::optional<Checkpoint> found = first_whole(world_, folders, last_step, say);
  world_.on_leader([&] {
    const auto changes = found ? differences(found->identity, identity_) : std::vector<std::string>();
    if (changes.empty()) return;
    throw InputError(
        fmt::format("{}: belongs to another run ({}). Undo that to resume it. To start a new run from its weights, "
                    "write them out with dpo_hpc export.",
                    found->folder.string(), fmt::join(changes, "; ")));
  });
  return found;
}

void Checkpoints::save(const Position& position, const Shards& shards,
                       const std::function<void(const fs::path&)>& add_files, const Say& say) {
  const double started = seconds_running();
  const fs::path target = checkpoint_folder(run_, position.step);
  // All ranks write into it, so its name has no process id.
  Checkpoint draft{target.string() + ".partial", position, identity_, world_.size(), identity_.options.save_only_model};
  try {
    std::optional<Draft> unpublished;  // it may be what fills the disk
    world_.on_leader([&] {
      fs::create_directories(unpublished.emplace(draft.folder).path());
      add_files(draft.folder);
      draft.tensors = shards.tensors();
    });
    Manifest mine;
    world_.together([&] { mine = shards.write(draft); });
    draft.files = gather(world_, mine);
    world_.on_leader([&] {
      draft.write_manifest();
      remove(position.step);  // a damaged one that was passed over, or the replaced run's
      for (const std::string& note : publish_folder(draft.folder, target, kManifest, folder_->inputs())) {
        say("note: " + note);
      }
    });
  } catch (const std::exception& error) {
    throw std::runtime_error(
        fmt::format("saving step {}: {}. Earlier checkpoints are untouched. If the disk is full, make room and run the "
                    "same command again.",
                    position.step, error.what()));
  }
  saved_ = position;
  own_.insert(saved_.step);
  try {
    if (world_.leads()) prune();
  } catch (const std::runtime_error& error) {
    say(fmt::format("warning: an older checkpoint cannot be removed: {}", error.what()));
  }
  double bytes = 0;
  for (const CheckedFile& file : draft.files) bytes += static_cast<double>(file.bytes);
  say(fmt::format("saved {} ({:.1f} MiB in {:.2f} s)", target.string(), bytes / (1 << 20),
                  seconds_running() - started));
}

void Checkpoints::prune() {
  while (!replaced_.empty()) remove(*replaced_.begin());
  const std::int64_t limit = identity_.options.save_total_limit.value_or(0);
  std::int64_t kept = saved_.best_step > 0 && saved_.best_step < saved_.step ? 2 : 1;  // the best always stays
  for (const std::int64_t step : std::vector(own_.upper_bound(saved_.step), own_.end())) {
    const bool stays = limit == 0 || step == saved_.best_step || (!passed_over_.contains(step) && ++kept <= limit);
    if (!stays) remove(step);
    if (stays && thinned_.insert(step).second) thin(step, /*drops_log=*/true);
  }
}

void Checkpoints::remove(std::int64_t step) {
  const bool is_known = own_.erase(step) + replaced_.erase(step) > 0;
  passed_over_.erase(step);
  const fs::path checkpoint = checkpoint_folder(run_, step);
  if (is_known) remove_folder(checkpoint, files_of_checkpoint(checkpoint), folder_->inputs());
}

void Checkpoints::thin(std::int64_t step, bool drops_log) const {
  const fs::path folder = checkpoint_folder(run_, step);
  if (fs::is_symlink(folder) || !identity_of_checkpoint(folder)) return;
  const Checkpoint checkpoint = Checkpoint::open(folder);
  std::int64_t bytes = 0;
  for (const CheckedFile& file : checkpoint.files) bytes += file.bytes;
  Manifest spare;
  for (const CheckedFile& file : checkpoint.files) {
    const bool is_spare = checkpoint.may_lack_log() && file.name == kMetricsFile
                              ? drops_log && !keeps_log(file.bytes, bytes - file.bytes)
                              : identity_.options.save_only_model && has_only_moments(file);
    if (is_spare) spare.push_back({file.name});
  }
  remove_listed(folder, spare, folder_->inputs());
}

std::optional<Checkpoint> Checkpoints::find(std::int64_t step, const Say& say) const {
  const auto places = [&] {
    std::vector<fs::path> found = {checkpoint_folder(run_, step)};
    if (const fs::path named = named_checkpoint(identity_.options); !named.empty()) {
      found.insert(found.end(), {checkpoint_folder(named, step), checkpoint_folder(named / "..", step)});
    }
    std::erase_if(found, [&](const fs::path& place) { return !is_of_run(place, identity_); });
    return found;
  };
  return first_whole(world_, from_leader(world_, places), 0, say);
}

void Checkpoints::finish() {
  world_.on_leader([&] {
    prune();
    thin(saved_.step, /*drops_log=*/false);
  });
}

fs::path log_of(const Checkpoint& checkpoint) {
  if (is_taken(checkpoint.folder / kMetricsFile)) return checkpoint.folder / kMetricsFile;
  const fs::path run = checkpoint.folder / "..";
  std::vector<fs::path> places = checkpoints_at(run);
  std::erase_if(places, [&](const fs::path& place) {
    if (!is_taken(place / kMetricsFile) || !is_of_run(place, checkpoint.identity)) return true;
    const Checkpoint other = Checkpoint::open(place);
    const CheckedFile* log = find_file(other.files, kMetricsFile);
    return log == nullptr || !log->change_in(place).empty();
  });
  if (const auto stored = StoredRun::in(run); stored && is_same_run(stored->identity, checkpoint.identity)) {
    places.push_back(run);
  }
  for (const fs::path& place : places) {
    try {
      const std::vector<double> steps = read_series(place / kMetricsFile, "/train/step");
      if (std::ranges::count(steps, static_cast<double>(checkpoint.position.step)) > 0) return place / kMetricsFile;
    } catch (const InputError&) {
      continue;
    }
  }
  return {};
}

void require_shared_folder(const World& world, const fs::path& folder) {
  if (world.size() == 1) return;
  std::string name = draft_of(".seen");
  world.broadcast(name);
  std::optional<Draft> mark;
  world.on_leader([&] { write_atomically(mark.emplace(folder / name).path(), ""); });
  const double patience = seconds_running() + (world.nodes() > 1 ? 20 : 0);  // NFS shows others' changes late
  while (!is_taken(folder / name) && seconds_running() < patience) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  const std::int64_t blind = world.min(is_taken(folder / name) ? world.size() : world.rank());
  if (blind == world.size()) return;
  throw InputError(
      fmt::format("output_dir: rank {} does not see what rank 0 writes in {}, so no checkpoint could be whole. Choose "
                  "a folder on a file system that is shared by all nodes.",
                  blind, folder.string()));
}

}  // namespace dpo
