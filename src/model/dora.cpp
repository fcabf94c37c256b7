#include "src/model/dora.hpp"

#include <algorithm>

namespace dpo {

std::vector<DoraBuffers> take_dora_buffers(Arena& arena, Arena& prepared, const std::vector<Module>& modules,
                                           const DecoderShape& shape) {
  const auto take = [&](DType type, std::int64_t rows, std::int64_t columns = 1) {
    return arena.take(Part::scratch, Memory::device, type, rows, columns);
  };
  std::int64_t widest = 0;
  for (const Module& module : modules) widest = std::max(widest, module.is_linear() ? module.weight.rows() : 0);
  const std::int64_t tokens = shape.chunk.tokens, spare = shape.lora_columns;
  const DoraBuffers shared{.by_a = take(DType::float32, widest + spare, spare),
                           .product = take(DType::float32, tokens, widest),
                           .dropped_product = take(DType::float32, shape.has_dropout ? tokens : 0, widest),
                           .d_product = take(shape.type, shape.has_backward ? tokens : 0, widest + spare),
                           .d_magnitudes = take(DType::float32, widest)};
  std::vector<DoraBuffers> buffers(modules.size());
  for (std::size_t i = 0; i < modules.size(); ++i) {
    if (!modules[i].is_linear()) continue;
    const std::int64_t outputs = modules[i].weight.rows();
    const auto narrowed = [&](const Tensor& room, std::int64_t padding) {
      return Tensor{room.data, room.type, room.rows, outputs, outputs + padding};
    };
    const auto gain = [&] { return prepared.take(Part::scratch, Memory::device, DType::float32, outputs); };
    buffers[i] = {{gain(), gain()},
                  shared.by_a,
                  narrowed(shared.product, 0),
                  narrowed(shared.dropped_product, 0),
                  narrowed(shared.d_product, spare),
                  shared.d_magnitudes.top(outputs)};
  }
  return buffers;
}

void Dora::measure_rows(float scale, const Tensor& magnitudes) const {
  const Tensor& weight = adapter_.weight;
  const Tensor by_a = buffers_.by_a.top(weight.rows + adapter_.columns).column_range(0, adapter_.columns);  // [W; A] A'
  backend_.matmul({by_a, plain(weight.top(by_a.rows)), transposed(weight.row_range(weight.rows, adapter_.columns))});
  const auto& [norms, excess] = buffers_.gains;
  for (const Tensor& vector : {norms, excess}) backend_.zero(vector, Stream::compute);  // for rows with no adapter
  std::int64_t first_magnitude = 0;
  for (const LoraPart& part : adapter_.parts) {
    if (part.outputs == 0) continue;
    const auto own_rows = [&](const Tensor& tensor) { return tensor.row_range(part.first_output, part.outputs); };
    const Tensor by_own_a = by_a.column_range(part.first_rank, part.rank);
    backend_.measure_rows({own_rows(norms), own_rows(excess)},
                          {.weight = own_rows(weight),
                           .b = own_rows(weight).column_range(weight.columns + part.first_rank, part.rank),
                           .weight_by_a = own_rows(by_own_a),
                           .a_by_a = by_own_a.row_range(weight.rows + part.first_rank, part.rank),
                           .magnitudes = magnitudes.row_range(first_magnitude, part.outputs),
                           .scale = scale});
    first_magnitude += part.outputs;
  }
}

Tensor Dora::backward(const Tensor& dy, const Tensor& scaled, const Tensor& d_magnitudes) const {
  const Tensor dz = buffers_.d_product.top(dy.rows);
  backend_.magnify_backward(dz, dy, buffers_.gains, 1, scaled);
  // All columns are summed together, since a projection need not start where a GPU can load eight at once.
  backend_.zero(buffers_.d_magnitudes, Stream::compute);
  backend_.add_column_sums(buffers_.d_magnitudes, scaled);
  std::int64_t first_magnitude = 0;
  for (const LoraPart& part : adapter_.parts) {
    backend_.blend(d_magnitudes.row_range(first_magnitude, part.outputs), 1,
                   buffers_.d_magnitudes.row_range(part.first_output, part.outputs), 1, Stream::compute);
    first_magnitude += part.outputs;
  }
  return dz;
}

void Dora::keep_excess(const Tensor& dy) const {
  backend_.magnify_backward(buffers_.d_product.top(dy.rows), dy, buffers_.gains, 0, {});
}

}  // namespace dpo
