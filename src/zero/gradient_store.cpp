#include "src/zero/gradient_store.hpp"

#include <algorithm>

namespace dpo {
namespace {

std::int64_t whole_elements(const UnitLayout& floats, int ranks) { return owned_elements(floats, ranks) * ranks; }

}  // namespace

GradientBuffers::GradientBuffers(Arena& arena, const ModelLayout& floats, const GradientPlacement& where)
    : layout(floats), placement(where) {
  for (const UnitLayout& unit : layout.units) {
    const GradientPlacement own = placement.of(unit);
    sums.push_back(arena.take(Part::gradients, placement.is_on_host ? Memory::pinned : Memory::device, DType::float32,
                              own.is_whole ? whole_elements(unit, own.among.ranks) : owned_elements(unit, own.owners)));
  }
  const auto take_slot = [&](std::int64_t elements) {
    return arena.take(Part::scratch, Memory::device, DType::float32, elements);
  };
  const auto passing = [&](const UnitLayout& unit) {
    const GradientPlacement own = placement.of(unit);
    return own.is_whole ? 0 : whole_elements(unit, own.among.ranks);
  };
  for (const std::int64_t elements : layout.largest_by_lane(passing)) {
    const bool take_turns = std::ranges::count(layout.units, std::ssize(slots), &UnitLayout::lane) > 1;
    slots.push_back({take_slot(elements), take_slot(take_turns ? elements : 0)});
  }
  squares = arena.take(Part::scratch, Memory::device, DType::uint8, std::ssize(sums), sizeof(double));
}

GradientStore::GradientStore(const RankContext& context, GradientBuffers buffers)
    : context_(context), buffers_(std::move(buffers)), computed_(context.backend.make_event()) {
  while (lanes_.size() < buffers_.slots.size())
    lanes_.push_back({{context.backend.make_event(), context.backend.make_event()}});
}

void GradientStore::begin_wave(const Wave& wave, bool is_last) {
  tokens_ = wave.size.tokens;
  if (wave.starts_step) is_started_.assign(buffers_.sums.size(), false);
  is_last_wave_ = is_last;
}

Tensor GradientStore::whole(int unit) const {
  if (placement(unit).is_whole) return buffers_.sums[unit];
  return buffers_.slots[lane_of(unit)][lanes_[lane_of(unit)].in_use].top(
      whole_elements(buffers_.layout.units[unit], placement(unit).among.ranks));
}

Tensor GradientStore::own_part(int unit, const Tensor& all) const {
  const GradientPlacement own = placement(unit);
  const std::int64_t count = owned_elements(buffers_.layout.units[unit], own.owners);
  return all.row_range(own.owners > 1 ? rank_in(own.among.group, context_.world) * count : 0, count);
}

Tensor GradientStore::shard(int unit) const {
  return placement(unit).is_whole ? own_part(unit, buffers_.sums[unit]) : buffers_.sums[unit];
}

UnitTensors GradientStore::open(int unit) {
  if (!buffers_.sums[unit]) return {};
  const bool is_whole = placement(unit).is_whole;
  if (!is_whole) {
    Lane& lane = lanes_[lane_of(unit)];
    lane.in_use = buffers_.slots[lane_of(unit)][1] ? 1 - lane.in_use : 0;
    const Delayed delayed(context_.backend, travel_delay());
    context_.backend.wait(Stream::compute, lane.emptied[lane.in_use]);
  }
  // Not earlier: a host update reads the last step's sums until this unit's weights have been fetched.
  if (!is_whole || !is_started_[unit]) context_.backend.zero(whole(unit), Stream::compute);
  return buffers_.layout.units[unit].tensors_in(whole(unit).data, nullptr, context_.world.rank());
}

void GradientStore::close(int unit, bool is_complete) {
  if (!buffers_.sums[unit]) return;
  Backend& backend = context_.backend;
  if (placement(unit).is_whole) {
    if (is_last_wave_ && is_complete) reduce(unit);
  } else {
    reduce(unit);
    const Tensor reduced = own_part(unit, whole(unit));
    if (is_started_[unit]) {
      backend.blend(buffers_.sums[unit], 1, reduced, 1, Stream::outbound);
    } else {
      backend.copy(buffers_.sums[unit], reduced, Stream::outbound);
    }
    const Lane& lane = lanes_[lane_of(unit)];
    backend.record(lane.emptied[lane.in_use], Stream::outbound);
  }
  is_started_[unit] = true;
  if (is_last_wave_ && is_complete) on_whole_(unit, tokens_);
}

void GradientStore::reduce(int unit) {
  const GradientPlacement own = placement(unit);
  const Delayed delayed(context_.backend, travel_delay());
  context_.backend.record(computed_, Stream::compute);
  context_.backend.wait(Stream::outbound, computed_);
  context_.collectives.reduce_scatter(own.among.group, whole(unit), Stream::outbound);
  // Rather than an all-reduce, which need not give every rank the same bits.
  if (own.owners == 1) context_.collectives.all_gather(own.among.group, whole(unit), Stream::outbound);
}

std::vector<double> GradientStore::finish() {
  Backend& backend = context_.backend;
  std::vector<double> squares(buffers_.sums.size());
  {
    const Delayed delayed(backend, travel_delay());
    backend.record(computed_, Stream::outbound);
    backend.wait(Stream::compute, computed_);
  }
  const Delayed delayed(backend, Delay::optimizer);
  if (is_on_host()) backend.synchronize(Stream::compute);
  for (int unit = 0; unit < std::ssize(squares); ++unit) {
    if (is_on_host()) {
      context_.host.sum_squares(&squares[unit], shard(unit));
    } else {
      backend.sum_squares(buffers_.squares.row<double>() + unit, shard(unit));
    }
  }
  if (!is_on_host()) {
    backend.copy(Tensor::dense(squares.data(), DType::uint8, buffers_.squares.bytes()), buffers_.squares,
                 Stream::compute);
    backend.synchronize(Stream::compute);
  }
  for (int unit = 0; unit < std::ssize(squares); ++unit) {
    const GradientPlacement own = placement(unit);
    if (own.owners == 1 && rank_in(own.among.group, context_.world) > 0) squares[unit] = 0;  // another has the same
  }
  context_.world.sum(squares);
  return squares;
}

}  // namespace dpo
