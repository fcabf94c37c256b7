#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace dpo {

/// Where things live and run. These change speed and memory, and never the result.
struct LayoutOptions {
  std::string device = "auto";
  std::string attention = "auto";
  std::optional<std::int64_t> zero_stage;
  std::optional<std::int64_t> expert_parallel;
  std::optional<bool> offload_optimizer;
  std::optional<bool> offload_param;
  std::optional<bool> activation_offloading;
  std::optional<bool> gradient_checkpointing;
  std::optional<bool> precompute_ref_log_probs;
  std::optional<double> gpu_memory_gib;
  std::optional<double> host_memory_gib;
  std::optional<std::int64_t> wave_tokens;
  std::optional<std::int64_t> vocabulary_slices;
  std::optional<std::int64_t> piece_tokens;
  std::optional<std::int64_t> context_parallel;
  bool share_gpus = false;

  bool operator==(const LayoutOptions&) const = default;
};

}  // namespace dpo
