#include "src/plan/library_memory.hpp"

#include <algorithm>

namespace dpo {
namespace {

constexpr std::int64_t kMiB = std::int64_t{1} << 20;

// Measured on an H100 with CUDA 13.
constexpr std::int64_t kCudaBytes = 800 * kMiB;    // the context, kernels and cuBLASLt's workspace
constexpr std::int64_t kPinnedPerTableByte = 512;  // the GPU's page tables for pinned memory
constexpr std::int64_t kGpuProcessBytes = 750 * kMiB;
constexpr std::int64_t kCpuProcessBytes = 250 * kMiB;
constexpr std::int64_t kCommunicatorBytes = 420 * kMiB;  // 402 over sockets; PCIe has as few channels
constexpr std::int64_t kCommunicatorHostBytes = 320 * kMiB;

// The most that NCCL's users report.
constexpr std::int64_t kNvlinkCommunicatorBytes = 690 * kMiB;
constexpr std::int64_t kNvlsBytes = 256 * kMiB;  // for sums inside the NVSwitch, from Hopper on
constexpr int kNvlsCapability = 90;

/// Of all ranks, and of the node where that is neither all ranks nor one.
int standing_communicators(const Hardware& hardware) {
  if (hardware.ranks == 1) return 0;
  return hardware.ranks_in_node > 1 && hardware.ranks_in_node < hardware.ranks ? 2 : 1;
}

}  // namespace

std::int64_t communicator_bytes(const Hardware& hardware) {
  if (hardware.communicator_bytes > 0) return hardware.communicator_bytes;
  if (!hardware.card->has_nvlink || hardware.shares_gpus || hardware.ranks_in_node == 1) return kCommunicatorBytes;
  return kNvlinkCommunicatorBytes + (hardware.capability >= kNvlsCapability ? kNvlsBytes : 0);
}

int extra_groups(const Hardware& hardware, int expert_parallel, int context_parallel) {
  const auto is_new = [&](int ranks) {
    return ranks > 1 && ranks != hardware.ranks && (ranks != hardware.ranks_in_node || !hardware.has_equal_nodes);
  };
  const bool has_keepers = expert_parallel > 1 && expert_parallel < hardware.ranks;  // of the same experts
  return int{expert_parallel > 1} + int{is_new(expert_parallel)} + int{has_keepers} +
         int{context_parallel != expert_parallel && is_new(context_parallel)};
}

std::int64_t planned_nccl_bytes(const Hardware& hardware, int more_groups) {
  return hardware.card == nullptr ? 0 : communicator_bytes(hardware) * (standing_communicators(hardware) + more_groups);
}

LibraryMemory library_memory(const Hardware& hardware, std::int64_t pinned_bytes, int more_groups) {
  if (!hardware.is_gpu) return {.host_bytes = kCpuProcessBytes};
  return {kCudaBytes + pinned_bytes / kPinnedPerTableByte + planned_nccl_bytes(hardware, more_groups),
          kGpuProcessBytes + kCommunicatorHostBytes * (standing_communicators(hardware) + more_groups)};
}

}  // namespace dpo
