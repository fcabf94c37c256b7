#include "src/zero/weight_store.hpp"

#include <algorithm>
#include <utility>

#include "src/model/blocks/embedding.hpp"

namespace dpo {

StoreBuffers::StoreBuffers(Arena& arena, Part part, const ModelLayout& model, const Placement& where)
    : layout(model), placement(where) {
  const int ranks = placement.sharding.ranks;
  for (const UnitLayout& unit : layout.units) {
    const Placement own = placement.of(unit);
    const std::int64_t shard = unit.shard_bytes(own.sharding.ranks);
    homes.push_back(arena.take(part, placement.is_on_host ? Memory::pinned : Memory::device, DType::uint8,
                               own.is_resident ? shard * own.sharding.ranks : shard));
    const std::int64_t vectors = layout.is_trained ? (unit.bytes - unit.matrix_bytes) / size_of(layout.type) : 0;
    fp32_vectors.push_back(arena.take(part, Memory::device, DType::float32,
                                      round_up(vectors, ranks * kShardAlignment / size_of(DType::float32))));
  }
  const auto take_scratch = [&](std::int64_t bytes) {
    return arena.take(Part::scratch, Memory::device, DType::uint8, bytes);
  };
  const auto gathered = [&](const UnitLayout& unit) {
    const Placement own = placement.of(unit);
    return own.is_resident ? 0 : unit.shard_bytes(own.sharding.ranks) * own.sharding.ranks;
  };
  for (const std::int64_t bytes : layout.largest_by_lane(gathered)) {
    const bool take_turns = std::ranges::count(layout.units, std::ssize(slots), &UnitLayout::lane) > 1;
    slots.push_back({take_scratch(bytes), take_scratch(take_turns ? bytes : 0)});
  }
  const auto dequantized_bytes = [](const UnitLayout& unit) { return unit.dequantized_bytes; };
  if (placement.stays_dequantized) {
    for (const UnitLayout& unit : layout.units)
      dequantized.push_back(take_scratch(unit.dequantized_bytes + unit.experts_bytes));
  } else {
    for (const std::int64_t bytes : layout.largest_by_lane(dequantized_bytes))
      dequantized.push_back(take_scratch(bytes));
  }
  if (!layout.is_trained || ranks == 1) return;
  std::vector<std::int64_t> sizes;
  for (const UnitLayout& unit : layout.units) {
    if (unit.is_embedding()) sizes.push_back(unit.shard_bytes(ranks) / size_of(layout.type) * ranks);
  }
  if (!placement.is_resident && !sizes.empty()) sizes = {std::ranges::max(sizes)};
  for (const std::int64_t size : sizes)
    fp32_embeddings.push_back(arena.take(Part::scratch, Memory::device, DType::float32, size));
}

WeightStore::WeightStore(const RankContext& context, StoreBuffers buffers)
    : context_(context),
      buffers_(std::move(buffers)),
      units_(buffers_.homes.size()),
      in_fp32_embeddings_(buffers_.fp32_embeddings.size(), -1),
      masters_passed_(context.backend.make_event()) {
  for (Unit& unit : units_) {
    unit.written = context.backend.make_event();
    unit.arrived = context.backend.make_event();
  }
  while (lanes_.size() < buffers_.slots.size())
    lanes_.push_back({{context.backend.make_event(), context.backend.make_event()}});
}

Tensor WeightStore::own_part(int unit, const Tensor& whole) const {
  const std::int64_t bytes = layout().units[unit].shard_bytes(placement(unit).sharding.ranks);
  return whole.row_range(rank_in(placement(unit).sharding.group, context_.world) * bytes, bytes);
}

Tensor WeightStore::shard(int unit) const {
  return placement(unit).is_resident ? own_part(unit, buffers_.homes[unit]) : buffers_.homes[unit];
}

void WeightStore::prefetch(int unit) {
  Unit& state = units_[unit];
  const int lane_index = layout().units[unit].lane;
  Lane& lane = lanes_[lane_index];
  const bool has_changed = state.change.valid();
  const bool is_here = placement(unit).is_resident ? !has_changed : lane.slot_of(unit) >= 0;
  if (layout().units[unit].bytes == 0 || is_here) return;

  Backend& backend = context_.backend;
  if (has_changed) {
    const Delayed delayed(backend, Delay::optimizer);
    state.change.get();  // waits for this unit alone, so a host update overlaps the passes
    backend.wait(Stream::inbound, state.written);
  }
  const Delayed delayed(backend, travel_delay(unit));  // a GPU only queues this, and waits in acquire()
  if (has_changed && layout().is_trained) fetch_fp32(unit);
  Tensor whole = buffers_.homes[unit];
  if (!placement(unit).is_resident) {
    const int free = buffers_.slots[lane_index][1] ? 1 - lane.in_use : 0;
    lane.units[free] = unit;
    whole = buffers_.slots[lane_index][free].top(whole.rows * placement(unit).sharding.ranks);
    backend.wait(Stream::inbound, lane.released[free]);
    backend.copy(own_part(unit, whole), buffers_.homes[unit], Stream::inbound);
  }
  context_.collectives.all_gather(placement(unit).sharding.group, whole, Stream::inbound);
  backend.record(state.arrived, Stream::inbound);
  state.is_on_its_way = true;
}

UnitTensors WeightStore::acquire(int unit) {
  const UnitLayout& stored = layout().units[unit];
  if (stored.bytes == 0) return {};
  prefetch(unit);
  if (std::exchange(units_[unit].is_on_its_way, false)) {
    const Delayed delayed(context_.backend, travel_delay(unit));
    context_.backend.wait(Stream::compute, units_[unit].arrived);
  }
  Lane& lane = lanes_[stored.lane];
  if (!placement(unit).is_resident) lane.in_use = lane.slot_of(unit);
  const Tensor& whole = placement(unit).is_resident ? buffers_.homes[unit] : buffers_.slots[stored.lane][lane.in_use];
  const bool stays = placement().stays_dequantized;
  UnitTensors tensors =
      stored.tensors_in(whole.data, buffers_.dequantized[stays ? unit : stored.lane].data, context_.world.rank());
  const bool is_dequantized = std::exchange(units_[unit].is_dequantized, stays);
  if (!is_dequantized) dequantize(stored, whole, tensors);
  if (stays) point_at_dense_experts(unit, tensors, !is_dequantized);
  if (layout().is_trained) point_at_fp32(unit, tensors);
  return tensors;
}

UnitTensors WeightStore::acquire_for_look_up(int unit) {
  UnitTensors tensors = acquire(unit);
  if (!layout().is_trained || !layout().units[unit].is_embedding()) return tensors;
  ModuleTensors& slice = tensors.at(kVocabularyMatrix);
  const Tensor floats = buffers_.fp32_embeddings.empty() ? masters_[unit] : gathered_masters(unit);
  slice.fp32 = Tensor::dense(floats.data, DType::float32, slice.weight.rows, slice.weight.columns);
  return tensors;
}

Tensor WeightStore::gathered_masters(int unit) {
  const int room = placement().is_resident ? unit : 0;
  const Tensor& mine = masters_[unit];
  const Tensor whole = buffers_.fp32_embeddings[room].top(mine.rows * placement().sharding.ranks);
  const int before = std::exchange(in_fp32_embeddings_[room], unit);
  if (before == unit) return whole;
  Backend& backend = context_.backend;
  const Delayed delayed(backend, travel_delay(unit));
  if (before >= 0) {  // its rows must have been looked up
    backend.record(masters_passed_, Stream::compute);
    backend.wait(Stream::inbound, masters_passed_);
  }
  backend.copy(whole.row_range(context_.world.rank() * mine.rows, mine.rows), mine, Stream::inbound);
  context_.collectives.all_gather(Group::all, whole, Stream::inbound);
  backend.record(masters_passed_, Stream::inbound);
  backend.wait(Stream::compute, masters_passed_);
  return whole;
}

void WeightStore::fetch_fp32(int unit) const {
  const UnitLayout& stored = layout().units[unit];
  const Tensor& fp32 = buffers_.fp32_vectors[unit];
  const Tensor& mine = masters_[unit];
  const std::int64_t first_vector = stored.matrix_bytes / size_of(layout().type);
  const std::int64_t first_mine = rank_in(placement().sharding.group, context_.world) * mine.rows;
  if (!fp32) return;
  const std::int64_t first = std::max(first_vector, first_mine);
  const std::int64_t count = std::min(stored.bytes / size_of(layout().type), first_mine + mine.rows) - first;
  context_.backend.zero(fp32, Stream::inbound);
  if (count > 0) {
    context_.backend.copy(fp32.row_range(first - first_vector, count), mine.row_range(first - first_mine, count),
                          Stream::inbound);
  }
  if (placement().sharding.ranks == 1) return;
  context_.collectives.reduce_scatter(Group::all, fp32, Stream::inbound);  // all ranks but a value's owner add 0
  context_.collectives.all_gather(Group::all, fp32, Stream::inbound);
}

void WeightStore::point_at_fp32(int unit, UnitTensors& tensors) const {
  const UnitLayout& stored_unit = layout().units[unit];
  for (const StoredParameter& stored : stored_unit.parameters) {
    if (!stored.parameter.is_fp32()) continue;
    const std::int64_t first = (stored.matrix_offset - stored_unit.matrix_bytes) / size_of(layout().type);
    tensors.at(stored.parameter.module).*stored.parameter.member = Tensor::dense(
        buffers_.fp32_vectors[unit].row<float>(first), DType::float32, stored.matrix.rows, stored.matrix.columns);
  }
}

void WeightStore::dequantize(const UnitLayout& layout, const Tensor& whole, const UnitTensors& tensors) const {
  for (const StoredParameter& stored : layout.parameters) {
    if (!stored.is_dequantized()) continue;
    const Tensor& matrix = tensors[stored.parameter.module].weight;
    std::int64_t row = 0;
    for (std::size_t index = 0; index < stored.pieces.size(); ++index) {
      const StoredPiece& piece = stored.pieces[index];
      const Format format = stored.parameter.pieces[index].format;
      const Tensor rows = matrix.row_range(row, stored.parameter.pieces[index].rows);
      const Tensor records = whole.row_range(piece.offset, piece.bytes());
      format == Format::dense ? context_.backend.copy(rows, records, Stream::compute)
                              : context_.backend.dequantize_rows(rows, {records, format, rows.rows}, 0);
      row += rows.rows;
    }
  }
}

void WeightStore::point_at_dense_experts(int unit, UnitTensors& tensors, bool fills) const {
  const UnitLayout& stored_unit = layout().units[unit];
  for (const StoredParameter& stored : stored_unit.parameters) {
    if (!stored.is_quantized || stored.is_dequantized()) continue;
    ModuleTensors& experts = tensors.at(stored.parameter.module);
    experts.weight.data = buffers_.dequantized[unit].data + stored_unit.dequantized_bytes + stored.matrix_offset;
    if (fills) context_.backend.dequantize_rows(experts.weight, experts.quantized, 0);
    experts.quantized = {};
  }
}

void WeightStore::release(int unit) {
  const Lane& lane = lanes_[layout().units[unit].lane];
  if (const int slot = lane.slot_of(unit); slot >= 0) context_.backend.record(lane.released[slot], Stream::compute);
}

void WeightStore::begin_change() {
  for (Lane& lane : lanes_) lane.units = {-1, -1};
  std::ranges::fill(in_fp32_embeddings_, -1);
  for (Unit& unit : units_) {
    unit.publication = {};
    unit.change = unit.publication.get_future();
    unit.is_published = false;
  }
}

void WeightStore::publish(int unit, Stream stream) {
  context_.backend.record(units_[unit].written, stream);
  units_[unit].is_published = true;
  units_[unit].publication.set_value();
}

void WeightStore::abandon(const std::exception_ptr& error) {
  for (Unit& unit : units_) {
    if (!std::exchange(unit.is_published, true)) unit.publication.set_exception(error);
  }
}

}  // namespace dpo
