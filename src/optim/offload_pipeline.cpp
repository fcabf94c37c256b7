#include "src/optim/offload_pipeline.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

namespace dpo {
namespace {

constexpr std::int64_t kNegligibleBytes = std::int64_t{4} << 20;
constexpr double kSecondPassCost = 1.5;  // beside the first: it moves 28 bytes a weight, not 18
constexpr std::size_t kStages = OptimizerBuffers::kStages;

}  // namespace

OffloadPipeline::OffloadPipeline(const RankContext& context, const OptimizerBuffers& buffers)
    : context_(context),
      buffers_(buffers),
      prefetched_(buffers.shards.size()),
      passed_(context.backend.make_event()),
      ring_(context.backend, buffers.ring_slots) {
  for (Prefetched& unit : prefetched_) unit.downloaded = context.backend.make_event();
  for (auto* events : {&downloaded_, &uploaded_}) {
    for (Event& event : *events) event = context.backend.make_event();
  }
}

void OffloadPipeline::prefetch(const Slice& shard, std::int64_t tokens) {
  Device& device = context_.backend;
  const Tensor& early = buffers_.shards[shard.unit].early_gradients;
  const Tensor& staging = buffers_.shards[shard.unit].staging;
  const auto weights = static_cast<double>(shard.size() * buffers_.sharding.ranks);
  std::int64_t budget = std::max(
      kNegligibleBytes, static_cast<std::int64_t>(kBytesAheadPerToken * static_cast<double>(tokens) * weights));
  const std::vector<SliceBounds> slices = cut_into_slices(shard.size(), true);
  device.record(passed_, Stream::outbound);
  device.wait(Stream::to_host, passed_);
  device.wait(Stream::from_host, passed_);

  Prefetched& prefetched = prefetched_[shard.unit];
  if (prefetched.written.valid()) {
    const Delayed delayed(device, Delay::optimizer);
    std::exchange(prefetched.written, {}).wait();
  }
  if (!backward_start_) backward_start_ = Clock::now();
  prefetched.gradients.clear();
  for (std::int64_t i = 0; i < early.rows && early.top(i + 1).bytes() <= budget; ++i) {
    const Tensor room = Tensor::dense(early.row<float>(i), DType::float32, slices[i].on_cores);
    device.copy(room, shard.gradients.row_range(slices[i].first, room.rows), Stream::to_host);
    prefetched.gradients.push_back(room);
  }
  device.record(prefetched.downloaded, Stream::to_host);
  budget -= early.top(std::ssize(prefetched.gradients)).bytes();

  prefetched.state.clear();
  std::int64_t used = 0;
  for (const SliceBounds& slice : slices) {
    AdamVectors state = shard.part(slice.first + slice.on_cores, slice.on_device).adam;
    if (used + std::ssize(state) * state[0].bytes() > std::min(budget, staging.bytes())) break;
    for (Tensor& vector : state) {
      const Tensor room = Tensor::dense(staging.data + used, DType::float32, vector.rows);
      device.copy(room, vector, Stream::from_host);
      used += room.bytes();
      vector = room;
    }
    prefetched.state.push_back(state);
  }
}

void OffloadPipeline::cancel_prefetch() {
  backward_start_.reset();
  context_.backend.record(passed_, Stream::from_host);
  context_.backend.wait(Stream::compute, passed_);
}

void OffloadPipeline::run(std::span<const Slice> shards, bool is_shared, const SliceKernel& kernel,
                          WeightStore& store) {
  for (const Slice& shard : shards) {
    if (shard.size() == 0) store.publish(shard.unit, Stream::from_host);
  }
  const std::vector<SplitSlice> slices = split(shards, is_shared);
  std::vector<PutOff> put_off;
  std::chrono::duration<double> hidden{};
  if (is_shared && backward_start_) hidden = Clock::now() - *std::exchange(backward_start_, {});
  std::size_t fetched = 0;
  bool was_link_idle = false;
  for (std::size_t index = 0; index < slices.size(); ++index) {
    const SplitSlice& slice = slices[index];
    Slice on_cores = slice.on_cores;
    if (is_shared) {
      for (; fetched < std::min(index + kStages, slices.size()); ++fetched) {
        fetch_gradients(slices[fetched], fetched % kStages);
      }
      on_cores.gradients = await_gradients(slice, index % kStages);
    }
    if (was_link_idle) {
      const std::int64_t taken = slice.on_device.size(), kept = on_cores.size() - taken;  // so it fits the ring
      ring_.update(slice.on_cores.part(kept, taken), nullptr, kernel, [] {});
      on_cores = on_cores.part(0, kept);
    }
    if (puts_off_ && hidden.count() > 0 && can_put_off(slice)) {
      std::future<void>& of_unit = prefetched_[on_cores.unit].written;
      PutOff& later = put_off.emplace_back(PutOff{on_cores});
      if (!of_unit.valid()) of_unit = later.written.get_future();  // a unit's first slice is written last
      on_cores.writes_state = false;
    }
    context_.backend.synchronize(uploaded_[index % kStages]);  // what this stage last held has left
    const Clock::time_point start = Clock::now();
    run_on_cores(on_cores, index % kStages, kernel, !store.placement().is_on_host);
    was_link_idle = is_shared && ring_.is_idle();
    if (!on_cores.writes_state) hidden -= kSecondPassCost * (Clock::now() - start);
    const auto publish = [&store, &slice](Stream stream) {
      if (slice.ends_unit) store.publish(slice.on_cores.unit, stream);
    };
    if (is_shared) {
      // Only once the masters are back on the host, since the device reads the norms and the embedding from there.
      ring_.update(slice.on_device, slice.staged_state, kernel, [publish] { publish(Stream::to_host); });
    } else {
      publish(Stream::from_host);
    }
  }
  ring_.drain();
  write_state(put_off, kernel);
}

void OffloadPipeline::write_state(std::vector<PutOff>& put_off, const SliceKernel& kernel) {
  // This stage takes the weights again, and nothing reads them.
  context_.backend.synchronize(uploaded_[0]);
  for (auto& [slice, written] : std::views::reverse(put_off)) {  // the order in which the next gradients come
    slice.working = buffers_.working_stages[0].top(slice.size());
    kernel(context_.host, slice);
    written.set_value();
  }
}

bool OffloadPipeline::can_put_off(const SplitSlice& slice) const {
  const UnitLayout& unit = buffers_.layout.units[slice.on_cores.unit];
  const std::int64_t end = (slice.on_cores.first + slice.on_cores.size()) * size_of(DType::float32);
  // The device reads the embedding and the vectors from the masters.
  return slice.early_gradients && !unit.is_embedding() && end <= unit.matrix_bytes;
}

std::vector<OffloadPipeline::SplitSlice> OffloadPipeline::split(std::span<const Slice> shards, bool is_shared) const {
  std::vector<SplitSlice> slices;
  for (const Slice& shard : shards) {
    const Prefetched& prefetched = prefetched_[shard.unit];
    const std::vector<SliceBounds> bounds = cut_into_slices(shard.size(), is_shared);
    for (std::size_t i = 0; i < bounds.size(); ++i) {
      const auto [first, on_cores, on_device] = bounds[i];
      slices.push_back({.on_cores = shard.part(first, on_cores),
                        .on_device = shard.part(first + on_cores, on_device),
                        .early_gradients = i < prefetched.gradients.size() ? prefetched.gradients[i] : Tensor{},
                        .staged_state = i < prefetched.state.size() ? &prefetched.state[i] : nullptr,
                        .ends_unit = i + 1 == bounds.size()});
    }
  }
  return slices;
}

void OffloadPipeline::fetch_gradients(const SplitSlice& slice, std::size_t stage) {
  if (slice.early_gradients) return;
  context_.backend.copy(buffers_.gradient_stages[stage], slice.on_cores.gradients, Stream::to_host);
  context_.backend.record(downloaded_[stage], Stream::to_host);
}

Tensor OffloadPipeline::await_gradients(const SplitSlice& slice, std::size_t stage) {
  if (slice.early_gradients) {
    context_.backend.synchronize(prefetched_[slice.on_cores.unit].downloaded);
    return slice.early_gradients;
  }
  context_.backend.synchronize(downloaded_[stage]);
  return buffers_.gradient_stages[stage].top(slice.on_cores.size());
}

void OffloadPipeline::run_on_cores(Slice slice, std::size_t stage, const SliceKernel& kernel, bool uploads) {
  Device& device = context_.backend;
  const Tensor working = slice.working;
  if (uploads) slice.working = buffers_.working_stages[stage].top(slice.size());
  kernel(context_.host, slice);
  if (uploads) device.copy(working, slice.working, Stream::from_host);
  device.record(uploaded_[stage], Stream::from_host);
}

}  // namespace dpo
