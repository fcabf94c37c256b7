#include <nccl.h>

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#include "kernels/handle.hpp"
#include "mpi/collectives.hpp"
#include "mpi/watchdog.hpp"

namespace dpo {
namespace {

void check(ncclResult_t status, const char* what) {
  if (status == ncclSuccess) return;
  throw std::runtime_error(std::string("NCCL: ") + what + ": " + ncclGetErrorString(status) + ". " +
                           ncclGetLastError(nullptr) + " (NCCL_DEBUG=INFO tells more)");
}

/// NCCL refuses two ranks on one GPU unless they seem to be on two hosts, and then talk through sockets.
void pose_as_own_host(const World& world) {
  setenv("NCCL_HOSTID", ("dpo-rank-" + std::to_string(world.rank())).c_str(), 1);
  setenv("NCCL_IB_DISABLE", "1", 0);
  if (world.nodes() == 1) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
}

class NcclCollectives final : public Collectives {
 public:
  NcclCollectives(const World& world, Device& device) : world_(world), device_(device) {
    if (world.size() == 1) return;
    ncclUniqueId id{};
    world.on_leader([&] { check(ncclGetUniqueId(&id), "starting"); });
    std::string bytes(id.internal, sizeof id.internal);
    world.broadcast(bytes);
    std::memcpy(id.internal, bytes.data(), sizeof id.internal);
    check(ncclCommInitRank(all_.out(), world.size(), id, world.rank()), "connecting the ranks");
    if (world.nodes() > 1) {
      check(ncclCommSplit(all_.get(), world.node_leader(), world.rank(), node_.out(), nullptr), "grouping by node");
    }
  }

  void all_gather(Group group, const Tensor& whole, Stream stream) override {
    const int ranks = size_of(group, world_);
    if (ranks == 1) return;
    Watchdog::count_exchange();
    const std::int64_t shard = whole.bytes() / ranks;
    check(ncclAllGather(whole.data + rank_in(group, world_) * shard, whole.data, shard, ncclUint8,
                        ranks == world_.size() ? all_.get() : node_.get(), native(stream)),
          "gathering weights");
  }

  void reduce_scatter(const Tensor& whole, Stream stream) override {
    if (world_.size() == 1) return;
    Watchdog::count_exchange();
    const std::int64_t shard = whole.rows / world_.size();
    check(ncclReduceScatter(whole.data, whole.row<float>(world_.rank() * shard), shard, ncclFloat32, ncclSum,
                            all_.get(), native(stream)),
          "adding up gradients");
  }

 private:
  cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(device_.native(stream)); }

  const World& world_;
  Device& device_;
  // Aborting, unlike destroying, does not wait for ranks that may have failed.
  Handle<ncclComm_t, ncclCommAbort> all_, node_;
};

}  // namespace

std::unique_ptr<Collectives> make_nccl_collectives(const World& world, Device& device, bool ranks_share_gpus) {
  if (ranks_share_gpus) pose_as_own_host(world);
  return std::make_unique<NcclCollectives>(world, device);
}

}  // namespace dpo
