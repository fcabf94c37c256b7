#include "src/optim/optimizer_buffers.hpp"

#include <algorithm>

#include "src/zero/gradient_store.hpp"

namespace dpo {
namespace {

/// Milliseconds of the cores' work, beside which the calls that queue a slice's copies cost little.
constexpr std::int64_t kCoreElements = std::int64_t{1} << 22;
constexpr std::int64_t kAlignment = 64;
/// An update may queue behind a large product for milliseconds, and the copies go on meanwhile.
constexpr std::int64_t kRingSlots = 6;

}  // namespace

std::vector<SliceBounds> cut_into_slices(std::int64_t elements, bool is_shared) {
  const std::int64_t percent = is_shared ? kPercentOnCores : 100;
  const std::int64_t most = kCoreElements * 100 / percent / kAlignment * kAlignment;
  const std::int64_t count = std::max<std::int64_t>(1, ceil_div(elements, most));
  const std::int64_t size = round_up(ceil_div(elements, count), kAlignment);
  std::vector<SliceBounds> slices;
  for (std::int64_t first = 0; first < elements; first += size) {
    const std::int64_t all = std::min(size, elements - first);
    const std::int64_t on_cores = std::min(all, round_up(ceil_div(all * percent, 100), kAlignment));
    slices.push_back({first, on_cores, all - on_cores});
  }
  return slices;
}

OptimizerBuffers::OptimizerBuffers(Arena& arena, const ModelLayout& floats, DType working_type, Sharding owners,
                                   const OptimizerPlacement& where, bool has_average)
    : layout(floats), sharding(owners), placement(where) {
  const Memory memory = where.shares_update ? Memory::pinned : where.is_on_host ? Memory::host : Memory::device;
  std::int64_t on_cores = 0, on_device = 0, all = 0;
  for (const UnitLayout& unit : layout.units) {
    const std::int64_t count = owned_elements(unit, sharding.of_part(unit.parts()).ranks);
    // The device reads the embedding's rows.
    const Memory weights = where.is_on_host && unit.is_embedding() ? Memory::pinned : memory;
    shards.push_back({{arena.take(Part::optimizer, weights, DType::float32, count),
                       arena.take(Part::optimizer, memory, DType::float32, count),
                       arena.take(Part::optimizer, memory, DType::float32, count)},
                      arena.take(Part::reference, weights, DType::float32, has_average ? count : 0)});
    if (!where.is_on_host || count == 0) continue;
    const std::vector<SliceBounds> slices = cut_into_slices(count, where.shares_update);
    shards.back().early_gradients =
        arena.take(Part::scratch, Memory::pinned, DType::float32, where.takes_gradients_early ? std::ssize(slices) : 0,
                   slices[0].on_cores);
    on_cores = std::max(on_cores, std::min(count, kCoreElements));
    for (const SliceBounds& slice : slices) on_device = std::max(on_device, slice.on_device);
    all += count;
  }
  for (Tensor& stage : gradient_stages)
    stage = arena.take(Part::scratch, Memory::pinned, DType::float32, where.shares_update ? on_cores : 0);
  for (Tensor& stage : working_stages)
    stage = arena.take(Part::scratch, Memory::pinned, working_type, where.shares_update ? on_cores : 0);
  if (!where.shares_update) return;
  // Offloading is to free the device, so the slots take back a sixteenth at most.
  ring_slots.resize(std::clamp<std::int64_t>(all / 16 / std::max<std::int64_t>(1, on_device), 1, kRingSlots));
  for (AdamVectors& slot : ring_slots) {
    for (Tensor& vector : slot) vector = arena.take(Part::scratch, Memory::device, DType::float32, on_device);
  }
}

}  // namespace dpo
