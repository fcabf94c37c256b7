#include "src/model/parameters.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>

#include "src/model/blocks/embedding.hpp"

namespace dpo {
namespace {

void add_modules(const std::vector<Module>& modules, const std::string& prefix, int first_unit, ParameterList& units) {
  for (int index = 0; index < std::ssize(modules); ++index) {
    Parameter weight = modules[index].weight;
    if (weight.pieces.empty()) continue;
    weight.module = index;
    Parameter bias{Role::bias, {}, 1, Start::zeros, weight.lane, index, &ModuleTensors::bias};
    for (Piece& piece : weight.pieces) {
      if (!modules[index].has_full_name) piece.name = prefix + piece.name;
      if (!piece.parameter.empty()) piece.parameter = prefix + piece.parameter;
      if (modules[index].has_bias) bias.pieces.push_back({module_name(piece.name) + ".bias", piece.rows});
    }
    std::vector<Parameter>& unit = units[first_unit + weight.lane];
    unit.push_back(std::move(weight));
    if (modules[index].has_bias) unit.push_back(bias);
  }
}

/// It takes turns with no other unit, whose buffers would then be as large.
void add_per_layer_embedding(const Architecture& model, const Layers& layers, ParameterList& units) {
  for (const PerLayerInputsSpec& spec : blocks_of<PerLayerInputsSpec>(model)) {
    Parameter& table = units[layers.per_layer_embedding().units.first].emplace_back(spec.embedding().weight);
    table.lane = std::ranges::max_element(layers.kinds(), {}, &Layer::units)->units();
  }
}

/// The last slice keeps what else the unit holds.
ParameterList slices_of(const std::vector<Parameter>& unit, const VocabularyUnits& table) {
  ParameterList slices(table.units.count);
  for (const Parameter& whole : unit) {
    if (whole.role != Role::embedding) {
      slices.back().push_back(whole);
      continue;
    }
    for (int index = 0; index < table.units.count; ++index) {
      Piece& piece = slices[index].emplace_back(whole).pieces.front();
      piece.shape = whole.shape_of(piece);
      piece.rows_before = index * table.rows;
      piece.rows = std::min(table.rows, piece.rows - piece.rows_before);
    }
  }
  return slices;
}

bool stays_dense(const Architecture& model, const Piece& piece) {
  const std::string dotted = "." + piece.name + ".";
  return std::ranges::any_of(model.unquantized_names, [&](const std::string& name) {
    return dotted.find("." + name + ".") != std::string::npos;
  });
}

void set_format(const Architecture& model, Format format, Parameter& parameter) {
  if (parameter.role == Role::experts && !stays_dense(model, parameter.pieces.front())) {
    for (Piece& piece : parameter.pieces) piece.format = format;
  }
  // Only bitsandbytes' files may have a router that is rounded already.
  const bool may_be_rounded = model.stored_format != Format::dense && !is_native(model.stored_format);
  if (parameter.role != Role::linear || format == Format::mxfp4 || (parameter.is_router && !may_be_rounded)) return;
  for (Piece& piece : parameter.pieces) {
    if (!stays_dense(model, piece)) piece.format = format;
  }
}

void add_factors(const Parameter& weight, const Adapter& adapter, std::vector<Parameter>& unit) {
  Parameter a{Role::lora, {}, weight.columns, Start::uniform, weight.lane, weight.module, &ModuleTensors::lora_a};
  // Ranks may differ, so the projections' B are not stacked, but laid end to end.
  Parameter b{Role::lora, {}, 1, Start::zeros, weight.lane, weight.module, &ModuleTensors::lora_b};
  Parameter magnitudes{Role::small, {}, 1, Start::ones, weight.lane, weight.module, &ModuleTensors::magnitudes};
  a.stack = weight.stack;
  for (const LoraTarget& target : targets_in(weight)) {
    if (!adapter.targets.contains(target.name)) continue;
    const std::int64_t ranks = target.experts * adapter.size_of(target.name).rank;
    a.columns = target.inputs;
    a.pieces.push_back({adapter.factor_name(target.name, 'A'), ranks});
    b.pieces.push_back({adapter.factor_name(target.name, 'B'), target.outputs * ranks, {target.outputs, ranks}});
    if (adapter.is_dora) magnitudes.pieces.push_back({magnitudes_name(target.name), target.outputs});
  }
  if (!a.pieces.empty()) unit.insert(unit.end(), {a, b});
  if (!magnitudes.pieces.empty()) unit.push_back(magnitudes);
}

}  // namespace

LoraTarget target_of(const Parameter& weight, const Piece& piece) {
  const Stack& stack = weight.stack;
  if (stack.experts == 0) return {target_name(piece), 1, weight.columns, piece.rows};
  return {target_name(piece), stack.experts, stack.is_transposed ? stack.rows : weight.columns,
          stack.is_transposed ? weight.columns : stack.rows, stack.is_transposed};
}

std::vector<LoraTarget> targets_in(const Parameter& weight) {
  if (weight.role == Role::experts) return {target_of(weight, weight.pieces.front())};
  std::vector<LoraTarget> targets;
  for (const Piece& piece : weight.pieces) {
    if (weight.role == Role::linear) targets.push_back(target_of(weight, piece));
  }
  return targets;
}

bool is_adapted(const Adapter& adapter, const Piece& piece) {
  return (!piece.parameter.empty() || piece.name.ends_with(".weight")) && adapter.targets.contains(target_name(piece));
}

std::string magnitudes_name(const std::string& target) {
  return fmt::format("base_model.model.{}.lora_magnitude_vector", target);
}

ParameterList list_parameters(const Architecture& model, Format format) {
  const Layers layers(model);
  ParameterList units(layers.units());
  add_modules(Embedding::modules(model), "", layers.embedding().units.first, units);
  add_per_layer_embedding(model, layers, units);
  for (std::int64_t layer = 0; layer < layers.size(); ++layer) {
    add_modules(layers[layer].modules(), layer_prefix(model, layer), layers.units_of(layer).first, units);
  }
  add_modules(Head::modules(model), "", layers.head().units.first, units);
  for (std::vector<Parameter>& unit : units) {
    std::ranges::stable_sort(unit, {}, &Parameter::role);
    for (Parameter& parameter : unit) set_format(model, format, parameter);
  }
  return units;
}

ParameterList list_parameters(const Architecture& model, const Adapter& adapter) {
  ParameterList units;
  for (const std::vector<Parameter>& originals : list_parameters(model)) {
    std::vector<Parameter>& unit = units.emplace_back();
    for (Parameter parameter : originals) {
      add_factors(parameter, adapter, unit);
      std::string& name = parameter.pieces.front().name;
      if (!name.ends_with(".weight") || !adapter.modules_to_save.contains(module_name(name))) continue;
      if (model.tied_head && module_name(name) == model.names.embedding) parameter.second_name = copy_name(kHeadWeight);
      name = copy_name(name);
      unit.push_back(std::move(parameter));
    }
    std::ranges::stable_sort(unit, {}, &Parameter::is_vector);
  }
  return units;
}

ParameterList with_fp32_embedding(const Architecture& model, ParameterList units) {
  std::vector<Parameter>& unit = units.front();
  if (unit.empty() || unit.front().role != Role::embedding) return units;
  if (model.tied_head) unit.insert(unit.begin(), Parameter(unit.front()));
  unit.front().member = &ModuleTensors::fp32;
  return units;
}

ParameterList in_vocabulary_slices(const Architecture& model, ParameterList units, std::int64_t slices) {
  const Layers layers(model, slices);
  ParameterList cut;
  for (std::vector<Parameter>& unit : units) {
    const auto tables = {layers.embedding(), layers.per_layer_embedding(), layers.head()};
    const auto* table = std::ranges::find_if(
        tables, [&](const VocabularyUnits& one) { return one.units.holds(static_cast<int>(cut.size())); });
    if (table == tables.end()) {
      cut.push_back(std::move(unit));
    } else {
      std::ranges::move(slices_of(unit, *table), std::back_inserter(cut));
    }
  }
  return cut;
}

std::int64_t lora_columns_for(const ParameterList& adapter) {
  std::int64_t most = 0;
  for (const std::vector<Parameter>& unit : adapter) {
    for (const Parameter& parameter : unit) {
      if (parameter.member == &ModuleTensors::lora_a && parameter.stack.experts == 0)
        most = std::max(most, parameter.rows());
    }
  }
  return round_up(most, 64);  // keeps rows on 128-byte boundaries
}

}  // namespace dpo
