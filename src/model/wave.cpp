#include "src/model/wave.hpp"

#include "kernels/objective.hpp"

namespace dpo {

WaveTables WaveTables::in(std::byte* block, const Extent& size) {
  WaveTables tables;
  const auto next = [&](std::int64_t rows, std::int64_t columns = 1, DType type = DType::int32) {
    const Tensor table = Tensor::dense(block != nullptr ? block + tables.bytes : nullptr, type, rows, columns);
    tables.bytes += table.bytes();
    return table;
  };
  tables.examples = next(size.examples, sizeof(ExampleState), DType::uint8);  // first, for their doubles' alignment
  tables.completions = next(size.completions, sizeof(CompletionState), DType::uint8);
  tables.ids = next(size.tokens);
  tables.rows_by_id = next(size.tokens);
  tables.positions = next(size.tokens);
  tables.dropout_keys = next(size.tokens);
  tables.owners = next(size.tokens);
  tables.repeats = next(size.tokens);
  tables.predicted = next(size.tokens);
  tables.predictors = next(size.scored);
  tables.targets = next(size.scored);
  tables.segments = next(size.segments() + 3 * size.pieces, kSegmentColumns);
  return tables;
}

}  // namespace dpo
