#include "src/zero/optimizer.hpp"

#include <algorithm>
#include <cmath>

namespace dpo {
namespace {

constexpr std::int64_t kStageElements = std::int64_t{1} << 21;

AdamStep adam_step(const AdamSettings& adam, const Update& update, std::int64_t step) {
  const auto single = [](double value) { return static_cast<float>(value); };
  return {.gradient_scale = single(update.gradient_scale),
          .beta1 = single(adam.beta1),
          .beta2 = single(adam.beta2),
          .one_minus_beta1 = single(1 - adam.beta1),
          .one_minus_beta2 = single(1 - adam.beta2),
          .epsilon = single(adam.epsilon),
          .step_size = single(update.learning_rate / (1 - std::pow(adam.beta1, step))),
          .inverse_root_bias = single(1 / std::sqrt(1 - std::pow(adam.beta2, step))),
          .decay_factor = single(1 - update.learning_rate * adam.weight_decay)};
}

}  // namespace

OptimizerBuffers::OptimizerBuffers(Arena& arena, const ModelLayout& floats, DType working_type, Sharding owners,
                                   bool on_host, bool relays, bool has_average)
    : layout(floats), sharding(owners), is_on_host(on_host) {
  const Memory memory = relays ? Memory::pinned : on_host ? Memory::host : Memory::device;
  std::int64_t largest = 0, all = 0;
  for (const UnitLayout& unit : layout.units) {
    const std::int64_t count = owned_elements(unit, sharding.ranks);
    const Memory weights =
        on_host && shards.empty() ? Memory::pinned : memory;  // the device reads the embedding's rows
    shards.push_back({arena.take(Part::optimizer, weights, DType::float32, count),
                      arena.take(Part::optimizer, memory, DType::float32, count),
                      arena.take(Part::optimizer, memory, DType::float32, count),
                      arena.take(Part::reference, weights, DType::float32, has_average ? count : 0)});
    largest = std::max(largest, count);
    all += count;
  }
  const std::int64_t staged = on_host ? std::min(largest, kStageElements) : 0;
  for (Tensor& stage : gradient_stages) stage = arena.take(Part::scratch, Memory::pinned, DType::float32, staged);
  for (Tensor& stage : working_stages) stage = arena.take(Part::scratch, Memory::pinned, working_type, staged);
  if (!relays) return;
  const std::int64_t slot_size = std::min(ceil_div(largest, 2), kStageElements);
  // Offloading is to free the device, so the slots take back a sixteenth at most.
  relay_slots.resize(std::clamp<std::int64_t>(all / 16 / slot_size, 1, StateRelay::kSlots));
  for (StateStretch& slot : relay_slots) {
    for (Tensor& vector : slot) vector = arena.take(Part::scratch, Memory::device, DType::float32, slot_size);
  }
}

Optimizer::Optimizer(const Cluster& cluster, OptimizerBuffers buffers, const AdamSettings& settings,
                     GradientStore& gradients, WeightStore& weights, WeightStore* averaged)
    : cluster_(cluster),
      buffers_(std::move(buffers)),
      settings_(settings),
      gradients_(gradients),
      weights_(weights),
      averaged_(averaged),
      downloaded_{cluster.backend.make_event(), cluster.backend.make_event()},
      uploaded_{cluster.backend.make_event(), cluster.backend.make_event()},
      relay_(cluster.backend, buffers_.relay_slots) {}

void Optimizer::publish() {
  const auto round_into = [&](WeightStore& store, Tensor OptimizerBuffers::Shard::*source) {
    std::vector<Tensor> masters;
    for (const OptimizerBuffers::Shard& shard : buffers_.shards) masters.push_back(shard.*source);
    store.follow(std::move(masters));
    store.begin_change();
    rewrite(store, false, [&](Backend& backend, const Stretch& part) {
      backend.convert(part.working, (buffers_.shards[part.unit].*source).row_range(part.first, part.working.rows));
    });
  };
  round_into(weights_, &OptimizerBuffers::Shard::masters);
  if (averaged_ != nullptr) round_into(*averaged_, &OptimizerBuffers::Shard::average);
}

void Optimizer::start(const Update& update) {
  wait();
  weights_.begin_change();
  if (update.average_mix) averaged_->begin_change();
  const std::int64_t step = ++steps_;
  if (!buffers_.is_on_host) return apply(update, step);
  running_ = std::async(std::launch::async, [this, update, step] {
    try {
      cluster_.backend.adopt_thread();
      apply(update, step);
    } catch (...) {
      weights_.abandon(std::current_exception());
      if (update.average_mix) averaged_->abandon(std::current_exception());
      throw;
    }
  });
}

void Optimizer::wait() {
  if (running_.valid()) running_.get();
}

void Optimizer::apply(const Update& update, std::int64_t step) {
  const int rank = rank_in(buffers_.sharding.group, cluster_.world);
  rewrite(weights_, true, [&](Backend& backend, const Stretch& part) {
    const OptimizerBuffers::Shard& shard = buffers_.shards[part.unit];
    AdamStep adam = adam_step(settings_, update, step);
    adam.decayed_count = buffers_.layout.units[part.unit].decaying_bytes / size_of(DType::float32) -
                         (rank * shard.masters.rows + part.first);
    backend.adam({part.state[0], part.state[1], part.state[2], part.gradients, part.working}, adam, part.stream);
  });
  if (!update.average_mix) return;
  const auto mix = static_cast<float>(*update.average_mix);
  rewrite(*averaged_, false, [&](Backend& backend, const Stretch& part) {
    const Tensor average = buffers_.shards[part.unit].average.row_range(part.first, part.working.rows);
    backend.blend(average, 1 - mix, part.state[0], mix, Stream::compute);
    backend.convert(part.working, average);
  });
}

Optimizer::Stretch Optimizer::stretch_of(const WeightStore& store, int unit, std::int64_t first,
                                         std::int64_t count) const {
  const OptimizerBuffers::Shard& shard = buffers_.shards[unit];
  const auto cut = [&](const Tensor& vector) { return vector.row_range(first, count); };
  const Tensor working = Tensor::dense(store.shard(unit).data, store.layout().type, shard.masters.rows);
  return {unit,
          first,
          cut(gradients_.shard(unit)),
          cut(working),
          {cut(shard.masters), cut(shard.first_moments), cut(shard.second_moments)}};
}

void Optimizer::rewrite(WeightStore& store, bool reads_gradients, const Kernel& kernel) {
  if (buffers_.is_on_host) return rewrite_on_host(store, reads_gradients, kernel);
  for (int unit = 0; unit < store.units(); ++unit) {
    kernel(cluster_.backend, stretch_of(store, unit, 0, buffers_.shards[unit].masters.rows));
    store.publish(unit, Stream::compute);
  }
}

void Optimizer::rewrite_on_host(WeightStore& store, bool reads_gradients, const Kernel& kernel) {
  Device& device = cluster_.backend;
  const bool relays = reads_gradients && !buffers_.relay_slots.empty();
  const std::int64_t stride = (relays ? 2 : 1) * kStageElements;
  std::vector<Stretch> stretches, relayed;  // in the order in which the next pass wants them
  for (int unit = 0; unit < store.units(); ++unit) {
    const std::int64_t elements = buffers_.shards[unit].masters.rows;
    if (elements == 0) store.publish(unit, Stream::from_host);
    for (std::int64_t first = 0; first < elements; first += stride) {
      const std::int64_t count = std::min(stride, elements - first);
      const std::int64_t on_device = relays ? count / 2 : 0;
      stretches.push_back(stretch_of(store, unit, first, count - on_device));
      relayed.push_back(stretch_of(store, unit, first + count - on_device, on_device));
    }
  }
  const bool downloads = reads_gradients && !gradients_.is_on_host();
  const bool uploads = !store.placement().is_on_host;
  const auto download = [&](std::size_t index) {
    if (!downloads || index == stretches.size()) return;
    device.copy(buffers_.gradient_stages[index % 2], stretches[index].gradients, Stream::to_host);
    device.record(downloaded_[index % 2], Stream::to_host);
  };

  download(0);
  for (std::size_t index = 0; index < stretches.size(); ++index) {
    const Stretch& target = stretches[index];
    const std::size_t turn = index % 2;
    download(index + 1);
    device.synchronize(downloaded_[turn]);
    device.synchronize(uploaded_[turn]);  // what this stage last held has left
    Stretch staged = target;
    if (downloads) staged.gradients = buffers_.gradient_stages[turn].top(target.working.rows);
    if (uploads) staged.working = buffers_.working_stages[turn].top(target.working.rows);
    kernel(cluster_.host, staged);
    if (uploads) device.copy(target.working, staged.working, Stream::from_host);
    device.record(uploaded_[turn], Stream::from_host);
    const bool ends_unit = index + 1 == stretches.size() || stretches[index + 1].unit != target.unit;
    if (!relays) {
      if (ends_unit) store.publish(target.unit, Stream::from_host);
      continue;
    }
    const Stretch& part = relayed[index];
    const auto update = [&](const StateStretch& state) {
      kernel(cluster_.backend, {part.unit, part.first, part.gradients, part.working, state, Stream::update});
    };
    // Only once the masters are home, since the device reads the norms and the embedding from there.
    relay_.send(part.state, update, [&store, ends_unit, unit = part.unit] {
      if (ends_unit) store.publish(unit, Stream::to_host);
    });
  }
  relay_.drain();
}

}  // namespace dpo
