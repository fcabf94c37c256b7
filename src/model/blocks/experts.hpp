#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "kernels/experts.hpp"
#include "src/model/blocks/mlp.hpp"

namespace dpo {

/// The sum of top_k MLPs, which a router chooses and weighs for each token, and of a shared one that takes them all.
struct ExpertsSpec {
  /// As Transformers 5 has them in memory, and adapters name them. The experts hold two stacks of matrices.
  struct Names {
    std::string_view router = "mlp.gate", experts = "mlp.experts";

    bool operator==(const Names&) const = default;
  };
  /// As Transformers 4 had them, and most files do: EXPERTS.N.GATE.weight, or with no `up` two stacks,
  /// EXPERTS.GATE.weight and EXPERTS.DOWN.weight.
  struct OldNames {
    std::string_view router = "mlp.gate", experts = "mlp.experts";
    std::string_view gate = "gate_proj", up = "up_proj", down = "down_proj";

    bool operator==(const OldNames&) const = default;
  };

  RouterSpec router;
  std::int64_t intermediate_size = 0;
  Gate activation = Gate::silu;
  std::optional<MlpSpec> shared;
  std::string_view shared_gate;  ///< a linear module with one output, whose sigmoid multiplies the shared MLP's
  Names names;
  OldNames old_names;
  bool has_old_names = true;  ///< in its files
  // gpt-oss:
  bool has_biases = false;
  bool is_clamped = false;     ///< see WeightedGlu
  bool is_transposed = false;  ///< see Stack
  /// Gemma 4: the router, the experts and the shared MLP each have a norm before them, and the last two one after.
  /// Its router is a linear module, and has a scale for each expert.
  bool has_own_norms = false;
  int ranks = 1;  ///< that share the experts out. The layout sets it; see TokenExchange

  bool operator==(const ExpertsSpec&) const = default;
};

inline constexpr std::string_view kGateUpStack = ".gate_up_proj", kDownStack = ".down_proj";
inline constexpr const char* kChoiceBiasName = ".e_score_correction_bias";

std::unique_ptr<Block> make_block(const ExpertsSpec& spec, std::int64_t hidden_size, const NormStyle& norm);

}  // namespace dpo
