#include "src/zero/weight_store.hpp"

#include <algorithm>
#include <utility>

namespace dpo {

StoreBuffers::StoreBuffers(Arena& arena, Part part, const ModelLayout& model, const Placement& where)
    : layout(model), placement(where) {
  const int ranks = placement.sharding.ranks;
  std::int64_t largest = 0, largest_expanded = 0;
  for (const UnitLayout& unit : layout.units) {
    const std::int64_t shard = unit.shard_bytes(ranks);
    homes.push_back(arena.take(part, placement.is_on_host ? Memory::pinned : Memory::device, DType::uint8,
                               placement.is_resident ? shard * ranks : shard));
    largest = std::max(largest, shard * ranks);
    largest_expanded = std::max(largest_expanded, unit.expanded_bytes);
  }
  for (Tensor& slot : slots) {
    slot = arena.take(Part::scratch, Memory::device, DType::uint8, placement.is_resident ? 0 : largest);
  }
  expanded = arena.take(Part::scratch, Memory::device, DType::uint8, largest_expanded);
}

WeightStore::WeightStore(const Cluster& cluster, StoreBuffers buffers)
    : cluster_(cluster), buffers_(std::move(buffers)), units_(buffers_.homes.size()) {
  for (Unit& unit : units_) {
    unit.written = cluster.backend.make_event();
    unit.arrived = cluster.backend.make_event();
  }
  for (Slot& slot : slots_) slot.released = cluster.backend.make_event();
}

Tensor WeightStore::own_part(int unit, const Tensor& whole) const {
  const std::int64_t bytes = layout().units[unit].shard_bytes(placement().sharding.ranks);
  return whole.row_range(rank_in(placement().sharding.group, cluster_.world) * bytes, bytes);
}

Tensor WeightStore::shard(int unit) const {
  return placement().is_resident ? own_part(unit, buffers_.homes[unit]) : buffers_.homes[unit];
}

void WeightStore::prefetch(int unit) {
  Unit& state = units_[unit];
  const bool has_changed = state.change.valid();
  const bool is_here = placement().is_resident ? !has_changed : slot_of(unit) >= 0;
  if (layout().units[unit].bytes == 0 || is_here) return;

  Backend& backend = cluster_.backend;
  if (has_changed) {
    state.change.get();  // waits for this unit alone, so a host update overlaps the passes
    backend.wait(Stream::inbound, state.written);
  }
  Tensor whole = buffers_.homes[unit];
  if (!placement().is_resident) {
    const int free = 1 - slot_in_use_;
    slots_[free].unit = unit;
    whole = buffers_.slots[free].top(whole.rows * placement().sharding.ranks);
    backend.wait(Stream::inbound, slots_[free].released);
    backend.copy(own_part(unit, whole), buffers_.homes[unit], Stream::inbound);
  }
  cluster_.collectives.all_gather(placement().sharding.group, whole, Stream::inbound);
  backend.record(state.arrived, Stream::inbound);
}

UnitTensors WeightStore::acquire(int unit) {
  const UnitLayout& stored = layout().units[unit];
  if (stored.bytes == 0) return {};
  prefetch(unit);
  cluster_.backend.wait(Stream::compute, units_[unit].arrived);
  if (!placement().is_resident) slot_in_use_ = slot_of(unit);
  const Tensor& whole = placement().is_resident ? buffers_.homes[unit] : buffers_.slots[slot_in_use_];
  const UnitTensors tensors = stored.tensors_in(whole.data, buffers_.expanded.data);
  expand(stored, whole, tensors);
  return tensors;
}

void WeightStore::expand(const UnitLayout& layout, const Tensor& whole, const UnitTensors& tensors) const {
  for (const StoredParameter& stored : layout.parameters) {
    if (stored.format == Format::dense) continue;
    const Tensor& matrix = tensors[stored.parameter.module].weight;
    std::int64_t row = 0;
    for (std::size_t index = 0; index < stored.pieces.size(); ++index) {
      const StoredPiece& piece = stored.pieces[index];
      const std::int64_t rows = stored.parameter.pieces[index].rows;
      cluster_.backend.dequantize(matrix.row_range(row, rows), whole.row_range(piece.offset, piece.bytes()),
                                  stored.format);
      row += rows;
    }
  }
}

void WeightStore::release(int unit) {
  if (const int slot = slot_of(unit); slot >= 0) cluster_.backend.record(slots_[slot].released, Stream::compute);
}

void WeightStore::begin_change() {
  for (Slot& slot : slots_) slot.unit = -1;
  for (Unit& unit : units_) {
    unit.publication = {};
    unit.change = unit.publication.get_future();
    unit.is_published = false;
  }
}

void WeightStore::publish(int unit, Stream stream) {
  cluster_.backend.record(units_[unit].written, stream);
  units_[unit].is_published = true;
  units_[unit].publication.set_value();
}

void WeightStore::abandon(const std::exception_ptr& error) {
  for (Unit& unit : units_) {
    if (!std::exchange(unit.is_published, true)) unit.publication.set_exception(error);
  }
}

}  // namespace dpo
