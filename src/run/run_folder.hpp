#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "src/run/identity.hpp"

namespace dpo {

class FolderClaim;

/// `output_dir`, and the rule that running a command again is always safe. For rank 0 alone.
class RunFolder {
 public:
  /// Writes nothing. Throws InputError if the folder is not writable, holds an input of this run, or (without
  /// `overwrite_output_dir`) holds another run or something that is not a run. Job logs and hidden files do not count.
  /// A file that no run wrote is never replaced, so one with the name of a run's file is refused in any case.
  explicit RunFolder(RunIdentity identity);
  ~RunFolder();

  /// Whether this very run has finished here, so that there is nothing to do.
  [[nodiscard]] bool finished() const { return holds_ == Holds::this_run_finished; }
  /// Whether it has begun here, so that the checkpoints in the folder are its own.
  [[nodiscard]] bool is_continued() const { return holds_ == Holds::this_run; }
  /// Why the run that is here is not this one, if `overwrite_output_dir` is to replace it; else empty.
  [[nodiscard]] const std::string& replaced() const { return replaced_; }
  /// Makes the folder, claims it until this object ends, removes an earlier run's files and writes `run.yaml`. A run
  /// that is continued keeps its checkpoints and metrics. Throws InputError if a live job has claimed it.
  void begin();
  /// Call once everything else is written.
  void finish();
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  enum class Holds : std::uint8_t { nothing_of_this_run, this_run, this_run_finished };

  [[nodiscard]] Holds inspect();
  void write_state(bool finished) const;

  RunIdentity identity_;
  std::filesystem::path path_;
  std::string replaced_;
  Holds holds_;
  std::unique_ptr<FolderClaim> claim_;
};

/// The options of the run in `folder`; empty if it is not a run folder.
std::optional<Options> options_of_run(const std::filesystem::path& folder);

/// Moves this process to where the run's relative paths start, having made absolute those that were `given`.
/// It stays if lists of data were given, whose paths start here.
void enter_working_dir_of(const std::filesystem::path& run, Options& options, const std::set<std::string>& given);

/// Throws InputError if `folder` has weights and checkpoints, but no record of whether the run finished.
void refuse_unrecorded_result(const std::filesystem::path& folder);

/// Throws InputError if `folder` is a checkpoint or an unfinished run, neither of which loads as a model.
void refuse_as_model(const std::filesystem::path& folder);

/// The run whose result is in `folder`; empty if there is none.
std::optional<RunIdentity> finished_run(const std::filesystem::path& folder);

/// The step size of the run that `now` would continue, if only the number of ranks makes the two differ.
std::optional<std::int64_t> stored_batch_size(RunIdentity now);

/// Unless `template_date` was given, takes it from the run that is continued, so that tomorrow's tokens are today's.
void adopt_stored_date(Options& options, const std::set<std::string>& given);

}  // namespace dpo
