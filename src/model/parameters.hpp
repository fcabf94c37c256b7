#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/tensor.hpp"
#include "src/model/adapter.hpp"
#include "src/model/architecture.hpp"

namespace dpo {

/// The first four are linear. Projections that read one input are one module, and so one product.
enum class Module : std::uint8_t {
  qkv,
  output,
  gate_up,
  down,
  attention_norm,
  mlp_norm,
  attention_output_norm,
  mlp_output_norm,
  q_norm,
  k_norm,
  table,
  final_norm
};
constexpr int kModules = 12;
inline constexpr std::array kLinearModules = {Module::qkv, Module::output, Module::gate_up, Module::down};

struct ModuleTensors {
  Tensor weight, bias, lora_a, lora_b;
  Tensor exact;  ///< the embedding in float32, where rounding the table would lose something
};

/// The weights of a unit, or their gradients. What a unit lacks is no tensor.
struct UnitTensors {
  std::array<ModuleTensors, kModules> modules;

  ModuleTensors& operator[](Module module) { return modules[static_cast<int>(module)]; }
  const ModuleTensors& operator[](Module module) const { return modules[static_cast<int>(module)]; }
};

/// One tensor of a checkpoint, under its Hugging Face name.
struct Piece {
  std::string name;
  std::int64_t rows = 0;
};

enum class Start : std::uint8_t { normal, uniform, ones, zeros };

/// Pieces, stacked into the one matrix or vector that the decoder uses.
struct Parameter {
  Module module;
  Tensor ModuleTensors::*member;
  std::vector<Piece> pieces;
  std::int64_t columns = 1;
  bool is_vector = false;  ///< biases and norm weights; they do not decay
  Start start = Start::normal;
  std::string second_name;  ///< under which an adapter's file holds a tied table again

  [[nodiscard]] std::int64_t rows() const;
  [[nodiscard]] bool is_norm() const { return is_vector && member == &ModuleTensors::weight; }
  [[nodiscard]] bool is_linear_weight() const { return module <= Module::down && member == &ModuleTensors::weight; }
  [[nodiscard]] std::vector<std::int64_t> shape_of(const Piece& piece) const;
};

/// By unit: the embedding, each layer, and the head unless it is tied. In a unit, vectors come last.
using ParameterList = std::vector<std::vector<Parameter>>;

constexpr int kEmbeddingUnit = 0;
constexpr int layer_unit(std::int64_t layer) { return static_cast<int>(layer) + 1; }
/// It holds the final norm too.
inline int head_unit(const Architecture& model) { return model.tied_head ? kEmbeddingUnit : layer_unit(model.layers); }

ParameterList list_parameters(const Architecture& model);
/// The adapter's factors and copies. If it unties a model, `model` must be untied too.
ParameterList list_parameters(const Architecture& model, const Adapter& adapter);
/// Either list, with its embedding, if it has one, as ModuleTensors::exact.
ParameterList with_exact_embedding(const Architecture& model, ParameterList units);

/// The name in an adapter's file of the factor ('A' or 'B') that adapts a weight of the model.
std::string factor_name(const std::string& weight_name, char factor);

/// The name in an adapter's file of its copy of a weight of the model.
inline std::string copy_name(const std::string& weight_name) { return "base_model.model." + weight_name; }
inline constexpr const char* kHeadWeight = "lm_head.weight";

struct LinearPart {
  Projection projection;
  std::int64_t outputs;
};
std::vector<LinearPart> parts_of(const Architecture& model, Module linear);
std::int64_t inputs_of(const Architecture& model, Module linear);
/// The weights of one layer's linear modules.
std::int64_t linear_weights(const Architecture& model);

/// Rows and columns to leave beside each linear weight and its activations, for the adapter to ride in.
/// A multiple of 64 keeps rows on 128-byte boundaries.
inline std::int64_t margin_for(const Adapter& adapter) { return round_up(3 * adapter.rank, 64); }

}  // namespace dpo
