#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/format.hpp"

namespace dpo {

struct ModuleTensors {
  Tensor weight, bias, lora_a, lora_b;
  Tensor fp32;        ///< the embedding in float32, where rounding it would lose something
  Tensor magnitudes;  ///< DoRA's, in float32: the adapted projections', end to end
  // Of experts:
  QuantizedMatrix quantized;  ///< then `weight` has a shape and no data
  float lora_scale = 0;
  std::int64_t first_expert = 0;  ///< of those in `weight`, which has only some where ranks share them out
};

/// The weights of a layer, of the embedding or of the head, or their gradients, by module. What is lacking is no
/// tensor.
class UnitTensors {
 public:
  const ModuleTensors& operator[](int module) const;
  ModuleTensors& at(int module);
  /// Takes the LoRA factors of `other`, and each module that it has whole.
  void overlay(const UnitTensors& other);

 private:
  std::vector<ModuleTensors> modules_;
};

/// One tensor of a checkpoint, under its Hugging Face name.
struct Piece {
  std::string name;
  std::int64_t rows = 0;
  std::vector<std::int64_t> shape;  ///< in the file, unless that is plainly [rows, columns] or [rows]
  Format format = Format::dense;    ///< in memory
  std::string parameter;            ///< that PEFT adapts in place of a module, for a router or experts
  std::int64_t first_row = 0;       ///< in that
  std::int64_t rows_before = 0;     ///< in its tensor, if it is a slice of the vocabulary. `shape` is then the whole's
};

/// In the order in which a unit holds them.
enum class Role : std::uint8_t {
  linear,     ///< may be quantized, and may have LoRA
  experts,    ///< likewise, and are a Stack
  embedding,  ///< or lm_head
  lora,
  small,  ///< from here on they are vectors, or little more, and are read in float32
  norm,   ///< or another that does not decay
  bias,   ///< read as the weights are; does not decay either
  buffer  ///< never trained
};

enum class Start : std::uint8_t { normal, wide, uniform, ones, zeros };

/// A matrix for each expert, one below the other.
struct Stack {
  std::int64_t experts = 0;
  std::int64_t rows = 0;       ///< of each
  bool is_transposed = false;  ///< each is [inputs, outputs]
  int ranks = 1;               ///< that share the experts out

  /// Each of those ranks keeps the experts from its own first to the next one's.
  [[nodiscard]] std::int64_t first_of(int member) const { return experts * member / ranks; }
};

/// Pieces, stacked into the one matrix or vector that a block uses.
struct Parameter {
  Role role = Role::linear;
  std::vector<Piece> pieces;
  std::int64_t columns = 1;
  Start start = Start::normal;
  int lane = 0;  ///< which of its layer's units holds it
  int module = 0;
  Tensor ModuleTensors::*member = &ModuleTensors::weight;
  std::string second_name;  ///< under which an adapter's file holds a tied embedding again
  Stack stack;              ///< of experts, and of their adapter's A
  bool is_router = false;   ///< a rounding would change its choices, so it is neither quantized nor multiplied in FP8
  bool is_input_embedding = false;  ///< whose rows are looked up in float32

  [[nodiscard]] std::int64_t rows() const;
  [[nodiscard]] bool is_vector() const { return role >= Role::small; }
  [[nodiscard]] bool is_fp32() const { return is_vector() && role != Role::bias; }
  [[nodiscard]] bool decays() const { return role <= Role::small; }
  [[nodiscard]] std::vector<std::int64_t> shape_of(const Piece& piece) const;
};

/// What a block asks for. One without pieces is absent.
struct Module {
  Parameter weight;
  bool has_bias = false;
  bool has_full_name = false;  ///< a layer holds it, but the checkpoint has it outside the layers

  [[nodiscard]] bool is_linear() const { return weight.role == Role::linear && !weight.pieces.empty(); }
};

/// How a family's RMSNorms compute.
struct NormStyle {
  float epsilon = 0;
  float offset = 0;  ///< added to each weight

  bool operator==(const NormStyle&) const = default;
};

struct Projection {
  std::string_view name;  ///< empty if the family stores it as one tensor with the projection before
  std::int64_t outputs;
};

/// Projections that read one input are one module, and so one matmul.
Module linear_module(const std::vector<Projection>& projections, std::int64_t inputs, bool has_bias);
/// Absent if `name` is empty.
Module norm_module(std::string_view name, std::int64_t size, const NormStyle& style);
Module embedding_module(std::string_view name, std::int64_t vocabulary, std::int64_t size);

/// A tensor that is no module's `weight`.
Module vector_module(Role role, std::string_view tensor, std::int64_t size, Start start);

/// "model.norm" for "model.norm.weight".
inline std::string module_name(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }
/// What an adapter calls the module or the parameter that `piece` belongs to.
inline std::string target_name(const Piece& piece) {
  return piece.parameter.empty() ? module_name(piece.name) : piece.parameter;
}

}  // namespace dpo
