#include "src/model/parameters.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace dpo {
namespace {

Parameter norm_weight(const Architecture& model, Module module, std::string_view name, std::int64_t width) {
  const Start neutral = model.norm_offset == 0 ? Start::ones : Start::zeros;
  return {module, &ModuleTensors::weight, {{fmt::format("{}.weight", name), width}}, 1, true, neutral};
}

Parameter table(std::string_view name, const Architecture& model) {
  return {Module::table, &ModuleTensors::weight, {{fmt::format("{}.weight", name), model.vocabulary}}, model.width};
}

bool has_bias(const Architecture& model, Module linear) {
  return linear == Module::qkv ? model.qkv_bias : linear == Module::output ? model.output_bias : model.mlp_bias;
}

std::vector<Parameter> list_layer(const Architecture& model, std::int64_t layer) {
  std::vector<Parameter> list;
  for (const Module linear : kLinearModules) {
    Parameter weight{linear, &ModuleTensors::weight, {}, inputs_of(model, linear)};
    Parameter bias{linear, &ModuleTensors::bias, {}, 1, true, Start::zeros};
    for (const LinearPart& part : parts_of(model, linear)) {
      weight.pieces.push_back({module_name(model, layer, part.projection) + ".weight", part.outputs});
      bias.pieces.push_back({module_name(model, layer, part.projection) + ".bias", part.outputs});
    }
    list.push_back(weight);
    if (has_bias(model, linear)) list.push_back(bias);
  }
  const auto add_norm = [&](Module module, std::string_view name, std::int64_t width) {
    if (name.empty()) return;
    list.push_back(norm_weight(model, module, fmt::format("{}.{}.{}", model.names.layers, layer, name), width));
  };
  add_norm(Module::attention_norm, model.names.attention_norm, model.width);
  add_norm(Module::mlp_norm, model.names.mlp_norm, model.width);
  add_norm(Module::attention_output_norm, model.names.attention_output_norm, model.width);
  add_norm(Module::mlp_output_norm, model.names.mlp_output_norm, model.width);
  if (model.qk_norm) {
    add_norm(Module::q_norm, "self_attn.q_norm", model.head_width * (model.qk_norm_spans_heads ? model.heads : 1));
    add_norm(Module::k_norm, "self_attn.k_norm", model.head_width * (model.qk_norm_spans_heads ? model.kv_heads : 1));
  }
  std::stable_partition(list.begin(), list.end(), [](const Parameter& parameter) { return !parameter.is_vector; });
  return list;
}

}  // namespace

std::int64_t Parameter::rows() const {
  std::int64_t sum = 0;
  for (const Piece& piece : pieces) sum += piece.rows;
  return sum;
}

std::vector<std::int64_t> Parameter::shape_of(const Piece& piece) const {
  return is_vector ? std::vector{piece.rows} : std::vector{piece.rows, columns};
}

std::string factor_name(const std::string& weight_name, char factor) {
  return fmt::format("base_model.model.{}.lora_{}.weight", weight_name.substr(0, weight_name.rfind('.')), factor);
}

std::vector<LinearPart> parts_of(const Architecture& model, Module linear) {
  const std::int64_t kv_width = model.kv_heads * model.head_width;
  switch (linear) {
    case Module::qkv:
      if (model.names.of(Projection::k).empty())
        return {{Projection::q, model.heads * model.head_width + 2 * kv_width}};
      return {{Projection::q, model.heads * model.head_width}, {Projection::k, kv_width}, {Projection::v, kv_width}};
    case Module::output: return {{Projection::o, model.width}};
    case Module::gate_up:
      if (model.names.of(Projection::up).empty()) return {{Projection::gate, 2 * model.mlp_width}};
      return {{Projection::gate, model.mlp_width}, {Projection::up, model.mlp_width}};
    default: return {{Projection::down, model.width}};
  }
}

std::int64_t inputs_of(const Architecture& model, Module linear) {
  if (linear == Module::output) return model.heads * model.head_width;
  return linear == Module::down ? model.mlp_width : model.width;
}

std::int64_t linear_weights(const Architecture& model) {
  return model.width * (2 * (model.heads + model.kv_heads) * model.head_width + 3 * model.mlp_width);
}

ParameterList list_parameters(const Architecture& model) {
  ParameterList units = {{table(model.names.embedding, model)}};
  for (std::int64_t layer = 0; layer < model.layers; ++layer) units.push_back(list_layer(model, layer));
  if (!model.tied_head) units.push_back({table("lm_head", model)});
  units[head_unit(model)].push_back(norm_weight(model, Module::final_norm, model.names.final_norm, model.width));
  return units;
}

ParameterList with_exact_embedding(const Architecture& model, ParameterList units) {
  std::vector<Parameter>& unit = units[kEmbeddingUnit];
  if (unit.empty() || unit.front().module != Module::table) return units;
  if (model.tied_head) unit.insert(unit.begin(), Parameter(unit.front()));
  unit.front().member = &ModuleTensors::exact;
  return units;
}

ParameterList list_parameters(const Architecture& model, const Adapter& adapter) {
  ParameterList units(layer_unit(model.layers) + (model.tied_head ? 0 : 1));
  for (std::int64_t layer = 0; layer < model.layers; ++layer) {
    for (const Module linear : kLinearModules) {
      Parameter a{linear, &ModuleTensors::lora_a, {}, inputs_of(model, linear), false, Start::uniform};
      Parameter b{linear, &ModuleTensors::lora_b, {}, adapter.rank, false, Start::zeros};
      for (const LinearPart& part : parts_of(model, linear)) {
        if (!adapter.targets[layer][static_cast<int>(part.projection)]) continue;
        const std::string name = module_name(model, layer, part.projection) + ".weight";
        a.pieces.push_back({factor_name(name, 'A'), adapter.rank});
        b.pieces.push_back({factor_name(name, 'B'), part.outputs});
      }
      if (!a.pieces.empty()) units[layer_unit(layer)].insert(units[layer_unit(layer)].end(), {a, b});
    }
  }
  if (adapter.copies.empty()) return units;
  const ParameterList originals = list_parameters(model);
  for (std::size_t unit = 0; unit < units.size(); ++unit) {
    for (Parameter copy : originals[unit]) {
      std::string& name = copy.pieces.front().name;
      if (!adapter.copies.contains(name.substr(0, name.rfind('.')))) continue;
      name = copy_name(name);
      if (copy.module == Module::table && model.tied_head) copy.second_name = copy_name(kHeadWeight);
      units[unit].push_back(std::move(copy));
    }
  }
  return units;
}

}  // namespace dpo
