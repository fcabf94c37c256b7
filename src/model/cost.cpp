#include "src/model/cost.hpp"

#include "src/model/layer.hpp"

namespace dpo {
namespace {

/// That a sequence's first `tokens` see, together.
double keys_seen(std::int64_t tokens, std::int64_t window) {
  const auto growing = static_cast<double>(window > 0 ? std::min(tokens, window) : tokens);
  return growing * growing / 2 + (static_cast<double>(tokens) - growing) * growing;
}

}  // namespace

ForwardWork& ForwardWork::operator+=(const ForwardWork& other) {
  layers += other.layers;
  mixers += other.mixers;
  head += other.head;
  return *this;
}

ModelCost::ModelCost(const Architecture& model)
    : head_weights(static_cast<double>(model.head_outputs() * model.hidden_size)) {
  const Layers layers(model);
  for (std::int64_t layer = 0; layer < layers.size(); ++layer) {
    for (const Module& module : layers[layer].modules()) {
      if (module.weight.role == Role::experts)
        all_expert_weights += static_cast<double>(module.weight.rows() * module.weight.columns);
      if (!module.is_linear()) continue;
      linear_weights += static_cast<double>(module.weight.rows() * module.weight.columns);
      linear_values += static_cast<double>(module.weight.rows() + module.weight.columns);
    }
    for (const Sublayer& sublayer : layers[layer].sublayers()) {
      const BlockCost cost = sublayer.cost();
      operations_per_key[cost.window] += cost.operations_per_key;
      linear_weights += cost.expert_weights;
      expert_weights += cost.expert_weights;
      mixer_operations += cost.operations;
      kept_values += static_cast<double>(sublayer.block().keeps().token_columns);
      values_moved += cost.values_moved;
      values_recomputed += cost.values_recomputed;
    }
  }
}

ForwardWork ModelCost::work(std::int64_t begin, std::int64_t end, std::int64_t scored) const {
  ForwardWork sum{2 * linear_weights * static_cast<double>(end - begin),
                  mixer_operations * static_cast<double>(end - begin), 2 * head_weights * static_cast<double>(scored)};
  for (const auto& [window, operations] : operations_per_key)
    sum.mixers += operations * (keys_seen(end, window) - keys_seen(begin, window));
  return sum;
}

}  // namespace dpo
