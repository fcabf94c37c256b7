#pragma once

#include "src/config/recipes/dialect.hpp"

namespace dpo {

/// Throws InputError if what was given as the recipe is a file of DeepSpeed or Accelerate.
void refuse_launcher_file(const Clues& clues);

/// The GPUs that the recipe's keys give the same rows, since they split a sequence or a layer between them.
std::int64_t gpus_per_row(const Recipe& recipe);

/// Translates and removes `accelerate_config`, `num_processes` and `deepspeed`. With `clips_at_one`, a clipping of
/// `auto` is 1, as under bare Accelerate, and not `max_grad_norm`.
void read_launcher_files(Recipe& recipe, bool clips_at_one);

}  // namespace dpo
