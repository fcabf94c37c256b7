#include "src/zero/unit_layout.hpp"

namespace dpo {
namespace {

constexpr std::int64_t kAlignedElements = 128;

void append(UnitLayout& unit, const Parameter& parameter, DType type, Format format, std::int64_t margin) {
  StoredParameter stored{parameter, format};
  stored.matrix = {nullptr, type, parameter.rows(), parameter.columns, parameter.columns + margin};
  const std::int64_t row_bytes = stored.matrix.stride * size_of(type);
  std::int64_t& matrices_end = format == Format::dense ? unit.bytes : unit.expanded_bytes;
  stored.matrix_offset = matrices_end;
  std::int64_t offset = unit.bytes;
  for (const Piece& piece : parameter.pieces) {
    const RecordShape record = record_shape(format, parameter.columns);
    stored.pieces.push_back(format == Format::dense
                                ? StoredPiece{offset, piece.rows, row_bytes, parameter.columns}
                                : StoredPiece{offset, ceil_div(piece.rows * parameter.columns, record.values),
                                              record.bytes, record.values});
    offset += stored.pieces.back().bytes();
  }
  matrices_end += round_up((stored.matrix.rows + margin) * row_bytes, unit.alignment);
  if (format != Format::dense) unit.bytes = round_up(offset, unit.alignment);
  if (!parameter.is_vector) unit.decaying_bytes = unit.bytes;
  unit.parameters.push_back(std::move(stored));
}

}  // namespace

UnitTensors UnitLayout::tensors_in(std::byte* unit, std::byte* expanded) const {
  UnitTensors tensors;
  for (const StoredParameter& stored : parameters) {
    Tensor& tensor = tensors[stored.parameter.module].*stored.parameter.member;
    tensor = stored.matrix;
    tensor.data = (stored.format == Format::dense ? unit : expanded) + stored.matrix_offset;
  }
  return tensors;
}

ModelLayout::ModelLayout(const ParameterList& list, DType dense_type, Format format, std::int64_t margin, bool trained)
    : type(dense_type), is_trained(trained) {
  for (const auto& parameters : list) {
    UnitLayout& unit = units.emplace_back();
    unit.alignment = kAlignedElements * size_of(type);
    for (const Parameter& parameter : parameters) {
      const bool is_linear = parameter.is_linear_weight();
      const bool is_exact = parameter.is_norm() || parameter.member == &ModuleTensors::exact;
      append(unit, parameter, is_exact && !trained ? DType::float32 : type, is_linear ? format : Format::dense,
             is_linear ? margin : 0);
    }
  }
}

}  // namespace dpo
