#pragma once

#include <array>
#include <functional>
#include <future>
#include <optional>
#include <vector>

#include "src/zero/gradient_store.hpp"
#include "src/zero/state_relay.hpp"
#include "src/zero/weight_store.hpp"

namespace dpo {

struct OptimizerBuffers {
  /// `has_average` adds the float32 weights of a reference that follows the policy. With `relays`, state on the host
  /// takes turns on the device, which then does half of each update.
  OptimizerBuffers(Arena& arena, const ModelLayout& floats, DType working_type, Sharding owners, bool on_host,
                   bool relays, bool has_average);

  struct Shard {
    Tensor masters, first_moments, second_moments, average;
  };

  const ModelLayout& layout;
  Sharding sharding;
  bool is_on_host;
  std::vector<Shard> shards;  ///< by unit
  /// Pinned. A host update takes them in turn, so that copies both ways run beside it.
  std::array<Tensor, 2> gradient_stages, working_stages;
  std::vector<StateStretch> relay_slots;
};

struct AdamSettings {
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
};

struct Update {
  double learning_rate = 0;
  double gradient_scale = 1;
  /// If set, the average then moves this share of the way to the weights.
  std::optional<double> average_mix;
};

/// AdamW on this rank's float32 shard, on the device or on a host thread.
///
/// The host's memory bounds an update there. Cores move 38 bytes of it for each weight, counting the staged gradient
/// and result, and a trip to the device 24; but the link carries fewer weights a second than the cores. So both work at
/// once.
class Optimizer {
 public:
  /// `averaged` gets the working copy of the average, if there is one.
  Optimizer(const Cluster& cluster, OptimizerBuffers buffers, const AdamSettings& settings, GradientStore& gradients,
            WeightStore& weights, WeightStore* averaged);

  [[nodiscard]] const OptimizerBuffers& buffers() const { return buffers_; }
  /// Rounds the masters and the average, once they are loaded, into the stores.
  void publish();
  /// The updates that the moments have already had, when they come from a checkpoint.
  void set_steps(std::int64_t steps) { steps_ = steps; }
  /// Returns at once. A store's unit is fetched only when it has been updated.
  void start(const Update& update);
  void wait();

 private:
  /// Elements [first, first + working.rows) of a unit's shard.
  struct Stretch {
    int unit;
    std::int64_t first;
    Tensor gradients, working;
    StateStretch state;
    Stream stream = Stream::compute;
  };
  using Kernel = std::function<void(Backend&, const Stretch&)>;

  void rewrite(WeightStore& store, bool reads_gradients, const Kernel& kernel);
  void rewrite_on_host(WeightStore& store, bool reads_gradients, const Kernel& kernel);
  [[nodiscard]] Stretch stretch_of(const WeightStore& store, int unit, std::int64_t first, std::int64_t count) const;
  void apply(const Update& update, std::int64_t step);

  Cluster cluster_;
  OptimizerBuffers buffers_;
  AdamSettings settings_;
  GradientStore& gradients_;
  WeightStore& weights_;
  WeightStore* averaged_;
  std::array<Event, 2> downloaded_, uploaded_;
  StateRelay relay_;
  std::int64_t steps_ = 0;
  std::future<void> running_;  ///< last, so that it is joined before the rest goes
};

}  // namespace dpo
