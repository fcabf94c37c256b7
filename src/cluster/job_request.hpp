#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "src/config/command_line.hpp"
#include "src/train/run_spec.hpp"

// What a job asks of its scheduler, and how it runs.

namespace dpo {

/// Of the option `time`. Throws InputError for what is no length of time.
std::int64_t limit_seconds(const std::string& time);
/// Long enough to finish a step that is slower than planned, and to write a checkpoint.
std::int64_t stopping_seconds(const RunSpec& spec, std::int64_t checkpoint_bytes);
/// Of a node: the plan's with some to spare, and never more than the node has.
std::int64_t memory_gib(const RunSpec& spec);

/// The option, or else srun under SLURM, and under PBS the launcher of the MPI that `build` names.
/// Throws InputError for one of the other scheduler's.
std::string launcher_of(const JobOptions& options, bool is_slurm, std::string_view build);
/// Throws InputError if a model's folder is here and has no weights: the job would wait in the queue only to fail.
void require_weights(const ModelOptions& options);

/// What the job trains with. `deadline` is the seconds after which it must stop unwarned, or 0.
Options run_options(const Invocation& invocation, Options planned, std::int64_t deadline);

}  // namespace dpo
