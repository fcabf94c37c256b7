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
  tables.pairs = next(size.pairs, sizeof(PairState), DType::uint8);  // first, for its doubles' alignment
  tables.ids = next(size.tokens);
  tables.rows_by_id = next(size.tokens);
  tables.positions = next(size.tokens);
  tables.dropout_keys = next(size.tokens);
  tables.copies = next(size.tokens, 2);
  tables.uses = next(size.tokens, 2);
  tables.owners = next(size.attention_rows);
  tables.predictors = next(size.scored);
  tables.targets = next(size.scored);
  tables.sequence_starts = next(3 * size.pairs);  // two sequences a pair, and an end for each chunk
  return tables;
}

}  // namespace dpo
