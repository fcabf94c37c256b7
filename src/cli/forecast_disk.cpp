// What a run will write.

#include "src/checkpoint/checkpoints.hpp"
#include "src/cli/forecast.hpp"
#include "src/config/schedule.hpp"
#include "src/export/result_writer.hpp"
#include "src/metrics/metrics_log.hpp"
#include "src/run/run_files.hpp"

namespace dpo::cli {
namespace {

namespace fs = std::filesystem;

std::int64_t trained_values(const Job& job) {
  const JobUnits units(job);
  std::int64_t floats = 0;
  for (const UnitLayout& unit : units.trained_floats->units) floats += unit.bytes / size_of(DType::float32);
  return floats;
}

/// The result and each checkpoint have a copy.
std::int64_t tokenizer_bytes(const fs::path& model) {
  std::uintmax_t bytes = 0;
  for (const char* name : kTokenizerFiles) bytes += fs::is_regular_file(model / name) ? fs::file_size(model / name) : 0;
  return static_cast<std::int64_t>(bytes);
}

}  // namespace

std::int64_t Forecast::checkpoint_bytes() const {
  // The weights and Adam's two moments, and a reference that follows the weights.
  const int copies = spec_.job.reference_kind == ReferenceKind::synced ? 4 : 3;
  return trained_values(spec_.job) * copies * size_of(DType::float32) + tokenizer_bytes(spec_.job.policy.folder);
}

std::int64_t Forecast::result_bytes() const {
  return trained_values(spec_.job) * size_of(result_type(spec_.options, spec_.job.policy)) +
         tokenizer_bytes(spec_.job.policy.folder);
}

std::int64_t Forecast::checkpoints_kept() const {
  const Options& options = spec_.options;
  const Schedule schedule(options, pair_count_.value_or(1));
  const auto steps = static_cast<double>(schedule.total_steps());
  const double minutes = steps * spec_.plan.main.step_seconds / 60;
  const auto by_time =
      static_cast<std::int64_t>(options.save_minutes ? std::min(steps, minutes / *options.save_minutes) : 0);
  const std::int64_t saves =
      std::clamp<std::int64_t>(schedule.saves() + by_time, 1, std::max<std::int64_t>(1, schedule.total_steps()));
  const std::int64_t limit = options.save_total_limit.value_or(0);
  return limit > 0 ? std::min(saves, limit + 1) : saves;  // an old one goes only once the new one is whole
}

std::int64_t Forecast::disk_bytes() const {
  const std::int64_t kept = checkpoints_kept();
  const std::int64_t without_moments = spec_.options.save_only_model ? std::max<std::int64_t>(0, kept - 2) : 0;
  const std::int64_t moments = 2 * trained_values(spec_.job) * size_of(DType::float32);
  return result_bytes() + kept * checkpoint_bytes() - without_moments * moments + logs_bytes();
}

std::int64_t Forecast::logs_bytes() const {
  const Schedule schedule(spec_.options, pair_count_.value_or(1));
  const auto after = [&](std::int64_t steps) {
    return log_bytes(steps, spec_.workload.pairs_per_step, spec_.hardware.ranks, spec_.job.policy.architecture.depth());
  };
  const std::int64_t steps = schedule.total_steps(), kept = checkpoints_kept(), others = checkpoint_bytes();
  const std::int64_t saves = std::max(kept, schedule.saves());
  std::int64_t bytes = 3 * after(steps);  // the run's, the newest checkpoint's, and the one that is being written
  for (std::int64_t save = saves - kept + 1; save < saves && keeps_log(after(steps / saves * save), others); ++save) {
    bytes += after(steps / saves * save);
  }
  return bytes;
}

}  // namespace dpo::cli
