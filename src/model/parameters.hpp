#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "src/model/adapter.hpp"
#include "src/model/blocks/head.hpp"
#include "src/model/layer.hpp"

namespace dpo {

/// By unit (see Layers), under their full names. Within a unit, they are in the order of their roles.
using ParameterList = std::vector<std::vector<Parameter>>;

/// Its linear weights are in `format`, but for those that the checkpoint keeps dense.
ParameterList list_parameters(const Architecture& model, Format format = Format::dense);
/// The adapter's factors and its modules_to_save. If it unties a model, `model` must be untied too.
ParameterList list_parameters(const Architecture& model, const Adapter& adapter);
/// Either list, with its embedding, if it has one, as ModuleTensors::fp32.
ParameterList with_fp32_embedding(const Architecture& model, ParameterList units);
/// Any of those, in the units of Layers(model, slices).
ParameterList in_vocabulary_slices(const Architecture& model, ParameterList units, std::int64_t slices);

/// What LoRA can adapt: a projection, or a stack of experts.
struct LoraTarget {
  std::string name;
  std::int64_t experts, inputs, outputs;  ///< A is [experts x rank, inputs], and B [outputs, rank x experts]
  bool is_transposed = false;             ///< see Stack
};
/// That `piece` is, or is a part of.
LoraTarget target_of(const Parameter& weight, const Piece& piece);
std::vector<LoraTarget> targets_in(const Parameter& weight);
bool is_adapted(const Adapter& adapter, const Piece& piece);

/// The name in an adapter's file of DoRA's magnitudes for a target.
std::string magnitudes_name(const std::string& target);
/// The name in an adapter's file of its copy of a weight of the model.
inline std::string copy_name(const std::string& weight_name) { return "base_model.model." + weight_name; }

/// Rows and columns to leave beside each linear weight and its activations, for the adapter; see Linear.
std::int64_t lora_columns_for(const ParameterList& adapter);

}  // namespace dpo
