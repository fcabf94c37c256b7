#pragma once

#include <cstdint>
#include <memory>

#include "kernels/device.hpp"
#include "mpi/world.hpp"

namespace dpo {

/// The ranks that share a buffer out among themselves.
enum class Group : std::uint8_t { self, node, all };

/// Shards are multiples of this many bytes, which keeps MPI's 32-bit counts far away.
constexpr std::int64_t kShardAlignment = 256;

/// Moves device memory between ranks, in place: rank i of a group owns the i-th equal part of `whole`.
class Collectives {
 public:
  Collectives() = default;
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  virtual ~Collectives() = default;

  /// Fills in the other ranks' parts.
  virtual void all_gather(Group group, const Tensor& whole, Stream stream) = 0;
  /// Leaves the float32 sum over all ranks in this rank's part.
  virtual void reduce_scatter(const Tensor& whole, Stream stream) = 0;
};

inline int size_of(Group group, const World& world) {
  return group == Group::all ? world.size() : group == Group::node ? world.ranks_in_node() : 1;
}
inline int rank_in(Group group, const World& world) {
  return group == Group::all ? world.rank() : group == Group::node ? world.rank_in_node() : 0;
}

/// For the CPU back end. Collective.
std::unique_ptr<Collectives> make_mpi_collectives(const World& world);
/// For the GPU back end. Collective.
std::unique_ptr<Collectives> make_nccl_collectives(const World& world, Device& device, bool ranks_share_gpus);

}  // namespace dpo
