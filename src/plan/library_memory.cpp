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

int expert_groups(const Hardware& hardware, int expert_parallel) {
  if (expert_parallel == 1) return 0;
  if (expert_parallel == hardware.ranks) return 1;
  return expert_parallel == hardware.ranks_in_node ? 2 : 3;  // with the ranks that keep the same experts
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
