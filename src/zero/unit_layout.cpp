#include "src/zero/unit_layout.hpp"

namespace dpo {
namespace {

constexpr std::int64_t kAlignedElements = 128;

void cut_into_parts(UnitLayout& unit) {
  const StoredParameter& stored = unit.parameters.front();
  const Stack& stack = stored.parameter.stack;
  const StoredPiece& piece = stored.pieces.front();  // all are alike
  const std::int64_t expert_values = stack.rows * stored.matrix.columns;
  const std::int64_t piece_values = stored.matrix.elements() / std::ssize(stored.pieces);
  const auto in_piece = [&](std::int64_t expert) { return expert * expert_values % piece_values; };
  const auto offset_of = [&](std::int64_t expert) {
    return expert * expert_values / piece_values * piece.bytes() +
           ceil_div(in_piece(expert), piece.record_values) * piece.record_bytes;
  };
  std::int64_t most_experts = 0;
  for (int member = 0; member < stack.ranks; ++member) {
    std::int64_t first = stack.first_of(member);
    while (in_piece(first) % piece.record_values != 0) --first;
    const std::int64_t end = stack.first_of(member + 1);
    unit.stack_parts.push_back({{offset_of(first), offset_of(end)}, first, end});
    unit.largest_part = std::max(unit.largest_part, unit.stack_parts.back().bytes.size());
    most_experts = std::max(most_experts, end - first);
  }
  if (stored.is_quantized) unit.experts_bytes = most_experts * expert_values * size_of(stored.matrix.type);
}

void append(UnitLayout& unit, Parameter added, DType type, std::int64_t lora_columns) {
  const auto is_quantized = [](const Piece& piece) { return piece.format != Format::dense; };
  StoredParameter& stored = unit.parameters.emplace_back(StoredParameter{std::move(added)});
  const Parameter& parameter = stored.parameter;
  stored.is_quantized = std::ranges::any_of(parameter.pieces, is_quantized);
  stored.matrix = {nullptr, type, parameter.rows(), parameter.columns, parameter.columns + lora_columns};
  const std::int64_t row_bytes = stored.matrix.stride * size_of(type);
  std::int64_t& matrices_end = stored.is_dequantized() ? unit.dequantized_bytes
                               : stored.is_quantized   ? unit.experts_bytes
                                                       : unit.bytes;
  stored.matrix_offset = matrices_end;
  std::int64_t offset = unit.bytes;
  for (const Piece& piece : parameter.pieces) {
    const RecordShape record = record_shape(piece.format, parameter.columns);
    stored.pieces.push_back(
        is_quantized(piece)
            ? StoredPiece{offset, ceil_div(piece.rows * parameter.columns, record.values), record.bytes, record.values}
            : StoredPiece{offset, piece.rows, row_bytes, parameter.columns});
    offset += stored.pieces.back().bytes();
  }
  matrices_end += round_up((stored.matrix.rows + lora_columns) * row_bytes, unit.alignment);
  if (stored.is_quantized) unit.bytes = round_up(offset, unit.alignment);
  if (!parameter.is_vector()) unit.matrix_bytes = unit.bytes;
  if (parameter.decays()) unit.decaying_bytes = unit.bytes;
  unit.lane = parameter.lane;
  if (parameter.role == Role::experts && parameter.stack.ranks > 1) cut_into_parts(unit);
}

}  // namespace

ByteRange UnitLayout::shard_of(int rank, int index, std::int64_t size) const {
  const ByteRange part = part_of(rank);
  return part.within({part.begin + index * size, part.begin + (index + 1) * size});
}

std::vector<RankShard> UnitLayout::shards(int ranks) const {
  std::vector<RankShard> all;
  for (int part = 0; part < parts(); ++part) {
    for (int rank = part; rank < ranks; rank += parts())
      all.push_back({rank, shard_of(rank, rank / parts(), shard_bytes(ranks / parts()))});
  }
  return all;
}

UnitTensors UnitLayout::tensors_in(std::byte* unit, std::byte* dequantized, int rank) const {
  UnitTensors tensors;
  for (const StoredParameter& stored : parameters) {
    Tensor& tensor = tensors.at(stored.parameter.module).*stored.parameter.member;
    tensor = stored.matrix;
    if (stored.is_quantized == stored.is_dequantized()) {
      tensor.data = (stored.is_quantized ? dequantized : unit) + stored.matrix_offset;
      continue;
    }
    const Piece& piece = stored.parameter.pieces.front();
    const StoredPiece& place = stored.pieces.front();
    tensors.at(stored.parameter.module).quantized = {
        Tensor::dense(unit + place.offset, DType::uint8, place.bytes() * std::ssize(stored.pieces)), piece.format,
        piece.rows, place.bytes()};
  }
  if (stack_parts.empty()) return tensors;
  const StackPart& part = stack_parts[rank % parts()];
  const Parameter& stack = parameters.front().parameter;
  ModuleTensors& own = tensors.at(stack.module);
  own.first_expert = part.first_expert;
  own.weight.rows = (part.end_expert - part.first_expert) * stack.stack.rows;
  own.quantized.records = own.quantized.records.top(part.bytes.size());
  return tensors;
}

ModelLayout::ModelLayout(ParameterList list, DType dense_type, std::int64_t lora_columns, bool trained)
    : type(dense_type), is_trained(trained) {
  for (auto& parameters : list) {
    UnitLayout& unit = units.emplace_back();
    unit.alignment = kAlignedElements * size_of(type);
    for (Parameter& parameter : parameters) {
      const bool is_fp32 = parameter.is_fp32() || parameter.member == &ModuleTensors::fp32;
      const std::int64_t spare_columns = parameter.role == Role::linear ? lora_columns : 0;
      append(unit, std::move(parameter), is_fp32 && !trained ? DType::float32 : type, spare_columns);
    }
  }
}

}  // namespace dpo
