#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "src/config/options.hpp"

namespace dpo {

class FolderClaim;

/// `output_dir`, and the rule that running a command again is always safe. For rank 0 alone.
class RunFolder {
 public:
  /// Writes nothing. Throws InputError if the folder is not writable, holds an input of this run, or (without
  /// `overwrite_output_dir`) holds another run or something that is not a run. Job logs and hidden files do not count.
  /// A file that no run wrote is never replaced, so one with the name of a run's file is refused in any case.
  RunFolder(const Options& resolved, std::uint64_t data_fingerprint);
  ~RunFolder();

  /// Whether this very run has finished here, so that there is nothing to do.
  [[nodiscard]] bool finished() const { return finished_; }
  /// Makes the folder, claims it until this object ends, removes an earlier run's files and writes `run.yaml`.
  /// Throws InputError if a live job has claimed it.
  void begin();
  /// Call once everything else is written.
  void finish();
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  [[nodiscard]] bool holds_this_run_finished() const;
  void write_state(bool finished) const;

  Options options_;
  std::uint64_t data_fingerprint_;
  std::filesystem::path path_;
  bool finished_;
  std::unique_ptr<FolderClaim> claim_;
};

/// The options of the run in `folder`; empty if it is not a run folder.
std::optional<Options> options_of_run(const std::filesystem::path& folder);

/// Unless `template_date` was given, takes it from the run in `output_dir`, so that tomorrow's tokens are today's.
void adopt_stored_date(Options& options, const std::set<std::string>& given);

}  // namespace dpo
