#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kernels/format.hpp"
#include "src/model/blocks/attention.hpp"
#include "src/model/blocks/deltanet.hpp"
#include "src/model/blocks/experts.hpp"
#include "src/model/blocks/mlp.hpp"
#include "src/model/blocks/per_layer_inputs.hpp"
#include "src/model/module.hpp"

namespace dpo {

using BlockSpec =
    std::variant<SelfAttentionSpec, DeltaNetSpec, MlpSpec, ExpertsSpec, PerLayerInputsSpec, PerLayerGateSpec>;

/// hidden += branch_scale * output_norm(block(input_norm(hidden))). A norm without a name is absent.
struct SublayerSpec {
  std::string_view input_norm;
  BlockSpec block;
  std::string_view output_norm;
  float branch_scale = 1;
  std::string_view output_scalar;  ///< a stored number that then multiplies all of hidden
  bool owns_unit = false;          ///< its block's weights are held, and travel, apart from the rest of the layer

  bool operator==(const SublayerSpec&) const = default;
};

using LayerSpec = std::vector<SublayerSpec>;

/// As Transformers has them in memory; by default Llama's.
struct ModelNames {
  std::string decoder = "model";
  std::string embedding = "model.embed_tokens";
  std::string layers = "model.layers";
  std::string final_norm = "model.norm";

  bool operator==(const ModelNames&) const = default;
};

/// A model as data: what a family makes of `config.json`.
struct Architecture {
  std::string model_type;
  ModelNames names;
  std::int64_t vocabulary = 0;
  std::int64_t hidden_size = 0;
  NormStyle norm;
  float embedding_scale = 1;
  std::int64_t padding_id = -1;  ///< looking this row up gives it no gradient, as in PyTorch
  std::vector<LayerSpec> layers;
  bool tied_head = false;
  bool has_score_head = false;  ///< a reward model's, with one output, in place of lm_head
  float logits_scale = 1;
  float logits_softcap = 0;  ///< 0 is none
  std::vector<std::string> default_lora_targets = {"q_proj", "v_proj"};

  // With experts:
  std::optional<double> router_loss_weight;  ///< config.json's, if the family has a balancing loss
  bool adapts_experts_as_modules = false;    ///< PEFT takes their old names, and the router's, among `target_modules`
  bool keeps_default_targets = false;        ///< PEFT adds the default ones to `target_parameters` that are given alone

  bool is_wrapped = false;                    ///< in a multimodal model, whose other parts text never reaches
  std::vector<std::string> ignored_prefixes;  ///< of tensors that a checkpoint may have beside the model's
  float initializer_range = 0.02F;
  DType stored_type = DType::float32;          ///< what config.json says of the checkpoint
  Format stored_format = Format::dense;        ///< of its linear modules
  std::vector<std::string> unquantized_names;  ///< of modules, or of their parents, that it keeps dense all the same

  [[nodiscard]] std::int64_t depth() const { return std::ssize(layers); }
  [[nodiscard]] const char* head_name() const { return has_score_head ? "score" : "lm_head"; }
  [[nodiscard]] std::int64_t head_outputs() const { return has_score_head ? 1 : vocabulary; }
  void take_score_head() {
    has_score_head = true;
    tied_head = false;
    logits_scale = 1;
    logits_softcap = 0;
  }
  bool operator==(const Architecture&) const = default;
};

/// Whether text never reaches a stored tensor, or a module of an adapter, of that name.
bool is_unused(const Architecture& model, std::string_view name);

/// Each distinct block of one kind.
template <typename Spec>
std::vector<Spec> blocks_of(const Architecture& model) {
  std::vector<Spec> found;
  for (const LayerSpec& layer : model.layers) {
    for (const SublayerSpec& sublayer : layer) {
      const Spec* block = std::get_if<Spec>(&sublayer.block);
      if (block && std::find(found.begin(), found.end(), *block) == found.end()) found.push_back(*block);
    }
  }
  return found;
}

/// The router of its layers with experts, which all have the same. Without any, it has 0 experts.
RouterSpec router_of(const Architecture& model);

/// Reads `config.json` in `folder`. Throws InputError for another family, or for any key that would change the
/// numbers and is not honoured.
Architecture read_architecture(const std::filesystem::path& folder);

}  // namespace dpo
