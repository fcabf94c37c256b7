#pragma once

#include <array>
#include <future>
#include <vector>

#include "kernels/arena.hpp"
#include "src/model/weights.hpp"
#include "src/zero/rank_context.hpp"
#include "src/zero/unit_layout.hpp"

namespace dpo {

/// Each rank of `sharding` loads, and updates, its own shard of every unit. A resident unit stays whole on the device
/// and is gathered only after a change. Any other is uploaded and gathered each time that it is used.
struct Placement {
  Sharding sharding;
  bool is_resident = true;
  bool is_on_host = false;
  bool stays_dequantized = false;  ///< for frozen weights that pass after pass reads, where there is room

  /// That of one unit. A part that only one rank keeps has nowhere to travel from but the host.
  [[nodiscard]] Placement of(const UnitLayout& unit) const {
    const Sharding own = sharding.of_part(unit.parts());
    return {own, is_resident || (own.ranks == 1 && !is_on_host), is_on_host, stays_dequantized};
  }
};

struct StoreBuffers {
  StoreBuffers(Arena& arena, Part part, const ModelLayout& model, const Placement& where);

  const ModelLayout& layout;
  Placement placement;
  std::vector<Tensor> homes;                 ///< bytes, by unit: the whole if it is resident, else the shard
  std::vector<std::array<Tensor, 2>> slots;  ///< by lane: for the unit in use and the one on its way
  /// By unit, if the layout is trained: its vectors in float32. A norm's weight is near 1, where bf16 would hide
  /// thousands of updates, and each scales a whole column.
  std::vector<Tensor> fp32_vectors;
  /// For the gathered masters of the embedding's units: one for each if they are resident, and else one in which they
  /// take turns. A rank that owns them all reads them in place.
  std::vector<Tensor> fp32_embeddings;
  std::vector<Tensor> dequantized;  ///< by lane: the quantized weights of the unit in use. By unit, if they stay
};

/// One copy of a model's or an adapter's weights, in any format and placement.
class WeightStore final : public Weights {
 public:
  WeightStore(const RankContext& context, StoreBuffers buffers);

  void prefetch(int unit) override;
  UnitTensors acquire(int unit) override;
  UnitTensors acquire_for_look_up(int unit) override;
  void release(int unit) override;

  [[nodiscard]] const ModelLayout& layout() const { return buffers_.layout; }
  [[nodiscard]] const Placement& placement() const { return buffers_.placement; }
  [[nodiscard]] Placement placement(int unit) const { return placement().of(layout().units[unit]); }
  [[nodiscard]] int units() const { return static_cast<int>(units_.size()); }
  /// This rank's bytes. Write them only between begin_change() and publish().
  [[nodiscard]] Tensor shard(int unit) const;

  /// The float32 shards, by unit, that a trained layout is rounded from.
  void follow(std::vector<Tensor> masters) { masters_ = std::move(masters); }
  /// From now on, fetching a unit waits until it is published.
  void begin_change();
  /// The unit's shard is complete once `stream` gets here. Any thread may call this, and abandon().
  void publish(int unit, Stream stream);
  /// Fetching a unit that is not published throws `error`.
  void abandon(const std::exception_ptr& error);

 private:
  struct Unit {
    Event written;
    Event arrived;
    std::promise<void> publication;
    std::future<void> change;  ///< valid until the change has been fetched
    bool is_published = true;
    bool is_on_its_way = false;
    bool is_dequantized = false;
  };
  struct Lane {
    std::array<Event, 2> released;
    std::array<int, 2> units = {-1, -1};  ///< in its slots
    int in_use = 0;

    [[nodiscard]] int slot_of(int unit) const { return units[0] == unit ? 0 : units[1] == unit ? 1 : -1; }
  };

  [[nodiscard]] Delay travel_delay(int unit) const {
    return placement(unit).sharding.ranks > 1 ? Delay::collectives : Delay::copies;
  }
  [[nodiscard]] Tensor own_part(int unit, const Tensor& whole) const;
  void fetch_fp32(int unit) const;
  [[nodiscard]] Tensor gathered_masters(int unit);
  void point_at_fp32(int unit, UnitTensors& tensors) const;
  void dequantize(const UnitLayout& layout, const Tensor& whole, const UnitTensors& tensors) const;
  /// Where they stay dequantized.
  void point_at_dense_experts(int unit, UnitTensors& tensors, bool fills) const;

  RankContext context_;
  StoreBuffers buffers_;
  std::vector<Unit> units_;
  std::vector<Tensor> masters_;
  std::vector<Lane> lanes_;
  std::vector<int> in_fp32_embeddings_;  ///< the unit in each, or -1
  Event masters_passed_;
};

}  // namespace dpo
