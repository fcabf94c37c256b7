#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "src/model/architecture.hpp"

namespace dpo {

/// Modules, by full name, such as "model.layers.3.self_attn.q_proj". Among an adapter's targets, also parameters:
/// "model.layers.3.mlp.gate.weight" or "model.layers.3.mlp.experts.down_proj".
using ModuleSet = std::set<std::string>;
bool is_parameter(const std::string& target);

struct LoraSize {
  std::int64_t rank = 0;
  double alpha = 0;

  bool operator==(const LoraSize&) const = default;
};

/// A LoRA adapter's settings, as in PEFT's `adapter_config.json`.
struct Adapter {
  std::int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool rank_stabilized = false;
  ModuleSet targets;
  ModuleSet modules_to_save;              ///< the embedding, lm_head or norms, which it replaces whole
  bool ties_copies = false;               ///< the copies of a tied embedding and head are one tensor
  std::map<std::string, LoraSize> sizes;  ///< of the targets that `rank_pattern` or `alpha_pattern` sets apart
  bool is_dora = false;                   ///< each target also has a trained magnitude for each of its rows

  [[nodiscard]] bool saves_head() const {
    return modules_to_save.contains("lm_head") || modules_to_save.contains("score");
  }
  [[nodiscard]] bool saves_embedding(const Architecture& model) const {
    return modules_to_save.contains(model.names.embedding);
  }
  /// Whether, on a tied model, the embedding and the head stop being one tensor.
  [[nodiscard]] bool unties(const Architecture& model) const {
    return !ties_copies && (saves_head() || saves_embedding(model));
  }
  [[nodiscard]] bool has_parameters() const { return std::ranges::any_of(targets, is_parameter); }
  /// The name in its file of a target's factor, 'A' or 'B'.
  [[nodiscard]] std::string factor_name(const std::string& target, char factor) const;
  /// The largest on routed experts, or 0.
  [[nodiscard]] std::int64_t experts_rank() const;
  [[nodiscard]] LoraSize size_of(const std::string& module) const;
  /// alpha / rank, or alpha / sqrt(rank) if rank-stabilized.
  [[nodiscard]] float scale_of(const std::string& module) const;
};

/// The modules that PEFT would adapt for these names: suffixes, one regular expression, "all-linear", or none for the
/// family's default. Names that match nothing go to `notes`; if none matches, throws InputError.
ModuleSet match_targets(const Architecture& architecture, const std::vector<std::string>& names,
                        std::vector<std::string>& notes);

/// Gives a new adapter those targets, and the `parameters`, at the ranks that PEFT would.
void set_targets(Adapter& adapter, const Architecture& architecture, const std::vector<std::string>& modules,
                 const std::vector<std::string>& parameters, std::vector<std::string>& notes);

/// The modules that PEFT would copy for these `modules_to_save`. Names that match nothing go to `notes`. Throws
/// InputError for a module that is neither the embedding, lm_head nor a norm.
ModuleSet match_copies(const Architecture& architecture, const std::vector<std::string>& names,
                       std::vector<std::string>& notes);

/// The model that an adapter was trained on.
struct AdapterBase {
  std::string name;
  std::string revision;
  bool has_score_head = false;  ///< the adapter makes a reward model of it
};

/// Nothing unless `folder` holds an adapter and no model's weights. Throws InputError if the adapter names no base.
std::optional<AdapterBase> base_of_adapter(const std::filesystem::path& folder);

/// The settings of one adapter that holds the updates of both, side by side, with their scales moved into B.
Adapter stacked(const Architecture& architecture, const Adapter& first, const Adapter& second);

/// Reads `adapter_config.json` in `folder`. Throws InputError for any setting that is not honoured.
Adapter read_adapter(const std::filesystem::path& folder, const Architecture& architecture);

/// The text of `adapter_config.json`.
std::string adapter_config(const Architecture& architecture, const Adapter& adapter, const std::string& base_model,
                           const std::string& revision = "main");

}  // namespace dpo
