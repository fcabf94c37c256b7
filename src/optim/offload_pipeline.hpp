#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <future>
#include <optional>
#include <span>
#include <vector>

#include "src/optim/optimizer_buffers.hpp"
#include "src/optim/staging_ring.hpp"
#include "src/zero/weight_store.hpp"

namespace dpo {

/// Runs a kernel over optimizer state that lives on the host.
///
/// The host's memory bounds an update there. Cores move 38 bytes of it for each weight, counting the staged gradient
/// and result, and a trip to the device 24; but the link carries fewer weights a second than the cores. So both work at
/// once. Clipping keeps either from starting before the last gradient is known, but their inputs can travel earlier.
///
/// Hosts differ, so whenever the link has run out of work, the device takes most of the cores' next part too.
///
/// The next step waits for the working weights alone. So where the gradients stay on the host, the cores first write
/// only those, and go over the slices again for the state once all are published: as many as the next backward pass
/// will hide, if it lasts as long as this one did. Neither of these changes a bit.
class OffloadPipeline {
 public:
  /// For each weight, what the link carries both ways while a token goes backward: 44 GB/s for 4 operations at 500
  /// TFLOP/s. Sending more would only queue before the copies that the update needs first.
  static constexpr double kBytesAheadPerToken = 3.5e-4;

  OffloadPipeline(const RankContext& context, const OptimizerBuffers& buffers);

  /// For a shared update, once the shard's gradient is whole on Stream::outbound. Moves as much of the update's input
  /// as the link can carry while `tokens` go backward through a unit: gradients to the cores, and state to the device.
  void prefetch(const Slice& shard, std::int64_t tokens);
  /// Call if no update follows, before the memory that was lent for staging is used again.
  void cancel_prefetch();
  void put_off_writes(bool puts_off) { puts_off_ = puts_off; }
  /// Over `shards`, which are by unit, publishing each in `store` as it is done. If `is_shared`, the gradients are on
  /// the device, and it does a part.
  void run(std::span<const Slice> shards, bool is_shared, const SliceKernel& kernel, WeightStore& store);

 private:
  using Clock = std::chrono::steady_clock;
  /// The inputs of a unit's first slices.
  struct Prefetched {
    std::vector<Tensor> gradients;   ///< on the host
    std::vector<AdamVectors> state;  ///< on the device
    Event downloaded;
    std::future<void> written;  ///< the state that was put off, which needs `gradients`
  };
  struct SplitSlice {
    Slice on_cores, on_device;
    Tensor early_gradients;           ///< of `on_cores`, if they were prefetched
    const AdamVectors* staged_state;  ///< of `on_device`, likewise
    bool ends_unit;
  };
  struct PutOff {
    Slice slice;
    std::promise<void> written;  ///< if an error breaks it, that too ends the wait
  };

  /// In the order in which the next pass wants the units.
  [[nodiscard]] std::vector<SplitSlice> split(std::span<const Slice> shards, bool is_shared) const;
  void fetch_gradients(const SplitSlice& slice, std::size_t stage);
  [[nodiscard]] Tensor await_gradients(const SplitSlice& slice, std::size_t stage);
  [[nodiscard]] bool can_put_off(const SplitSlice& slice) const;
  void write_state(std::vector<PutOff>& put_off, const SliceKernel& kernel);
  void run_on_cores(Slice slice, std::size_t stage, const SliceKernel& kernel, bool uploads);

  RankContext context_;
  const OptimizerBuffers& buffers_;
  std::vector<Prefetched> prefetched_;  ///< by unit
  std::atomic<bool> puts_off_ = false;
  std::optional<Clock::time_point> backward_start_;
  Event passed_;
  std::array<Event, OptimizerBuffers::kStages> downloaded_, uploaded_;
  StagingRing ring_;
};

}  // namespace dpo
