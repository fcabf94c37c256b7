#include <mpi.h>

#include <algorithm>

#include "mpi/collectives.hpp"
#include "mpi/watchdog.hpp"

namespace dpo {
namespace {

class MpiCollectives final : public Collectives {
 public:
  explicit MpiCollectives(const World& world) : world_(world) {
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, world.rank(), MPI_INFO_NULL, &node_);
    MPI_Type_contiguous(kShardAlignment, MPI_BYTE, &block_);
    MPI_Type_commit(&block_);
  }

  void all_gather(Group group, const Tensor& whole, Stream /*stream*/) override {
    const int ranks = size_of(group, world_);
    if (ranks == 1) return;
    Watchdog::count_exchange();
    const auto blocks = static_cast<int>(whole.bytes() / ranks / kShardAlignment);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, whole.data, blocks, block_,
                  group == Group::node ? node_ : MPI_COMM_WORLD);
  }

  void reduce_scatter(const Tensor& whole, Stream /*stream*/) override {
    if (world_.size() == 1) return;
    Watchdog::count_exchange();
    // In pieces, because MPI allocates buffers of a message's size that no plan knows of.
    constexpr std::int64_t kPiece = std::int64_t{1} << 20;
    const std::int64_t shard = whole.rows / world_.size();
    for (int owner = 0; owner < world_.size(); ++owner) {
      for (std::int64_t done = 0; done < shard; done += kPiece) {
        auto* piece = whole.row<float>(owner * shard + done);
        const bool is_mine = owner == world_.rank();
        MPI_Reduce(is_mine ? MPI_IN_PLACE : piece, is_mine ? piece : nullptr,
                   static_cast<int>(std::min(kPiece, shard - done)), MPI_FLOAT, MPI_SUM, owner, MPI_COMM_WORLD);
      }
    }
  }

 private:
  const World& world_;
  // Left to MPI_Finalize: freeing a communicator is collective, and would hang a rank that fails alone.
  MPI_Comm node_ = MPI_COMM_NULL;
  MPI_Datatype block_ = MPI_DATATYPE_NULL;
};

}  // namespace

std::unique_ptr<Collectives> make_mpi_collectives(const World& world) {
  return std::make_unique<MpiCollectives>(world);
}

}  // namespace dpo
