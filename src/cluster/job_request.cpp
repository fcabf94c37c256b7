#include "src/cluster/job_request.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "io/weights/safetensors.hpp"
#include "kernels/errors.hpp"
#include "src/config/checkpoint_options.hpp"
#include "src/config/option_value.hpp"
#include "src/config/words.hpp"

namespace dpo {
namespace {

constexpr double kCheckpointMinutes = 60;
constexpr std::int64_t kKeptCheckpoints = 2;
constexpr double kSpareGibPerRank = 2;  // the tokens, and a checkpoint on its way to the disk

// What a busy shared file system can be counted on to take.
constexpr double kNodeBytesPerSecond = 250e6;
constexpr double kJobBytesPerSecond = 2e9;
constexpr double kLateWarningSeconds = 120;
constexpr double kLongestWarningSeconds = 65'535;  // SLURM's limit
constexpr double kLongestJobSeconds = 365 * 86'400.0;

}  // namespace

std::int64_t limit_seconds(const std::string& time) {
  const double seconds = as_duration(time).value_or(0) * (as_number(time) ? 60 : 1);  // as sbatch reads a number
  if (seconds >= 60 && seconds <= kLongestJobSeconds) return static_cast<std::int64_t>(seconds);
  throw InputError(
      fmt::format("time: {} is not a length of time from a minute to a year. Write minutes, or as in 12h, 11:30:00 or "
                  "1-12:00:00.",
                  in_quotes(time)));
}

std::int64_t stopping_seconds(const RunSpec& spec, std::int64_t checkpoint_bytes) {
  const double speed = std::min(kJobBytesPerSecond, kNodeBytesPerSecond * static_cast<double>(*spec.options.nodes));
  const double saving = static_cast<double>(checkpoint_bytes) / speed;
  return static_cast<std::int64_t>(
      std::min(kLongestWarningSeconds, kLateWarningSeconds + 3 * spec.plan.main.step_seconds + saving));
}

std::int64_t memory_gib(const RunSpec& spec) {
  const double planned = static_cast<double>(spec.plan.host_bytes()) / static_cast<double>(from_gib(1));
  const double wanted = std::ceil(1.1 * planned + kSpareGibPerRank * spec.hardware.ranks_in_node);
  // To SLURM, 0 is all of a node.
  return std::max<std::int64_t>(1, std::min(static_cast<std::int64_t>(wanted), spec.hardware.host_bytes / from_gib(1)));
}

std::string launcher_of(const JobOptions& options, bool is_slurm, std::string_view build) {
  if (options.launcher == (is_slurm ? "pals" : "srun")) {
    throw InputError(
        fmt::format("launcher: {} belongs to {}. Leave the option out.", options.launcher, is_slurm ? "PBS" : "SLURM"));
  }
  if (!options.launcher.empty()) return options.launcher;
  if (is_slurm) return "srun";
  const auto names = [&](std::string_view mpi) { return build.find(mpi) != std::string_view::npos; };
  if (names("CRAY MPICH")) return "pals";
  return names("MPICH") || names("MVAPICH") || names("Intel(R) MPI") ? "hydra" : "mpirun";
}

void require_weights(const ModelOptions& options) {
  if (options.random_weights) return;
  for (const std::filesystem::path folder :
       {options.model_name_or_path, options.ref_model_name_or_path, options.adapter_name_or_path}) {
    if (!std::filesystem::is_directory(folder)) continue;
    const bool is_model = std::filesystem::exists(folder / "config.json");
    is_model ? TensorFiles::open_model(folder) : TensorFiles::open_adapter(folder);
  }
}

Options run_options(const Invocation& invocation, Options planned, std::int64_t deadline) {
  Options options = std::move(planned);
  // The real card decides how much to recompute. The rest of the layout is what the job's memory was asked for.
  options.gradient_checkpointing = invocation.options.gradient_checkpointing;
  // Written out, it would make a script for another number of GPUs start another run.
  options.global_batch_size = invocation.options.global_batch_size;
  options.batch_unit = invocation.options.batch_unit;
  const std::set<std::string>& given = invocation.given;
  if (!given.contains("template_date")) options.template_date.clear();  // a run keeps the day on which it began
  if (!options.save_minutes) options.save_minutes = kCheckpointMinutes;
  const bool wants_own =
      options.save_strategy != "no" && (given.contains("save_steps") || given.contains("save_strategy"));
  if (!given.contains("save_total_limit") && !wants_own) options.save_total_limit = kKeptCheckpoints;
  if (deadline > 0 && as_duration(options.max_time).value_or(kLongestJobSeconds) > static_cast<double>(deadline))
    options.max_time = std::to_string(deadline);
  return options;
}

}  // namespace dpo
