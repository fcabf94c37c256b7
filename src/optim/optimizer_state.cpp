#include "src/optim/optimizer_state.hpp"

#include <algorithm>
#include <utility>
#include <vector>

namespace dpo {

OptimizerState::OptimizerState(const RankContext& context, OptimizerBuffers buffers, const GradientStore& gradients)
    : context_(context), buffers_(std::move(buffers)), gradients_(gradients), pipeline_(context, buffers_) {}

ByteRange OptimizerState::held(int unit) const {
  return layout().units[unit].shard_of(context_.world.rank(), rank_in(group_of(unit), context_.world),
                                       shard_size(unit) * size_of(DType::float32));
}

void OptimizerState::fetch(StateKind kind, int unit, std::int64_t first, std::span<float> values) const {
  const Tensor own = range_of(kind, unit, first, std::ssize(values));
  copy_now(Tensor::dense(values.data(), DType::float32, own.rows), own);
}

void OptimizerState::store(StateKind kind, int unit, std::int64_t first, std::span<const float> values) {
  const Tensor own = range_of(kind, unit, first, std::ssize(values));
  copy_now(own, Tensor::dense(const_cast<float*>(values.data()), DType::float32, own.rows));
}

void OptimizerState::store_held(StateKind kind, int unit, std::int64_t first, std::span<const float> values) {
  const std::int64_t from = std::max(first, first_held(unit));
  const std::int64_t to = std::min(first + std::ssize(values), first_held(unit) + shard_size(unit));
  if (from < to) store(kind, unit, from, values.subspan(from - first, to - from));
}

void OptimizerState::load(StateKind kind, const std::function<void(const UnitLayout&, Group, const Tensor&)>& fill) {
  for (int unit = 0; unit < std::ssize(layout().units); ++unit) {
    fill(layout().units[unit], group_of(unit), vector_of(kind, unit));
  }
}

void OptimizerState::round_into(WeightStore& weights, StateKind kind) {
  std::vector<Tensor> sources(weights.units());
  for (int unit = 0; unit < weights.units(); ++unit) sources[unit] = vector_of(kind, unit);
  weights.follow(std::move(sources));
  weights.begin_change();
  rewrite(weights, false, [&](Backend& backend, const Slice& slice) {
    backend.convert(slice.working, kind == StateKind::average ? slice.average : slice.masters());
  });
}

void OptimizerState::rewrite(WeightStore& weights, bool is_update, const SliceKernel& kernel) {
  std::vector<Slice> shards(weights.units());
  for (int unit = 0; unit < weights.units(); ++unit) shards[unit] = shard_of(weights, unit);
  if (updates_on_host()) return pipeline_.run(shards, is_update && buffers_.placement.shares_update, kernel, weights);
  for (const Slice& shard : shards) {
    kernel(context_.backend, shard);
    weights.publish(shard.unit, Stream::compute);
  }
}

void OptimizerState::prefetch(const WeightStore& weights, int unit, std::int64_t tokens) {
  if (buffers_.placement.shares_update) pipeline_.prefetch(shard_of(weights, unit), tokens);
}

const Tensor& OptimizerState::vector_of(StateKind kind, int unit) const {
  const OptimizerBuffers::Shard& shard = buffers_.shards[unit];
  return kind == StateKind::average ? shard.average : shard.adam[static_cast<std::size_t>(kind)];
}

Tensor OptimizerState::range_of(StateKind kind, int unit, std::int64_t first, std::int64_t count) const {
  return vector_of(kind, unit).row_range(first - first_held(unit), count);
}

Slice OptimizerState::shard_of(const WeightStore& weights, int unit) const {
  return {.unit = unit,
          .first = first_held(unit),
          .adam = buffers_.shards[unit].adam,
          .average = buffers_.shards[unit].average,
          .gradients = gradients_.shard(unit),
          .working = Tensor::dense(weights.shard(unit).data, weights.layout().type, shard_size(unit))};
}

void OptimizerState::copy_now(const Tensor& to, const Tensor& from) const {
  Device& device = buffers_.placement.is_on_host ? context_.host : context_.backend;
  device.copy(to, from, Stream::compute);
  device.synchronize(Stream::compute);
}

}  // namespace dpo
