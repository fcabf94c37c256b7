#pragma once

#include <cstdint>
#include <map>

#include "src/model/architecture.hpp"

namespace dpo {

/// Floating-point operations of one forward pass.
struct ForwardWork {
  double layers = 0;  ///< in their linear modules
  double mixers = 0;  ///< between tokens
  double head = 0;

  ForwardWork& operator+=(const ForwardWork& other);
  [[nodiscard]] double total() const { return layers + mixers + head; }
};

/// The sum of what a model's blocks say they cost.
struct ModelCost {
  explicit ModelCost(const Architecture& model);

  /// Of the tokens at positions [begin, end) of a sequence, `scored` of which predict a scored one.
  [[nodiscard]] ForwardWork work(std::int64_t begin, std::int64_t end, std::int64_t scored) const;

  // For each token, in all layers:
  double linear_weights = 0;
  double expert_weights = 0;  ///< those among them of the experts that it chooses
  double linear_values = 0;   ///< the inputs and outputs of linear modules
  double values_moved = 0;
  double values_recomputed = 0;
  double mixer_operations = 0;
  double kept_values = 0;                             ///< its keys and values
  std::map<std::int64_t, double> operations_per_key;  ///< by window
  double head_weights = 0;
  double all_expert_weights = 0;  ///< which each chunk reads
};

}  // namespace dpo
