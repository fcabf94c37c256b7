#include "kernels/host_memory.hpp"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

namespace dpo {

std::shared_ptr<std::byte> map_host_memory(std::int64_t bytes, int numa_node) {
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(),
                            "cannot get " + std::to_string(bytes >> 20) + " MiB of host memory");
  }
  madvise(mapping, bytes, MADV_HUGEPAGE);
  if (constexpr int kNodes = 64; numa_node >= 0 && numa_node < kNodes) {
    const std::uint64_t nodes = std::uint64_t{1} << numa_node;
    syscall(SYS_mbind, mapping, bytes, MPOL_PREFERRED, &nodes, kNodes + 1, 0);  // a hint, like the one above
  }
  auto* start = static_cast<std::byte*>(mapping);
  constexpr std::int64_t kPage = 4096;
#pragma omp parallel for if (bytes > (1 << 28))
  for (std::int64_t offset = 0; offset < bytes; offset += kPage) start[offset] = std::byte{0};
  return {start, [bytes](std::byte* block) { munmap(block, bytes); }};
}

}  // namespace dpo
