#pragma once

#include <string>
#include <string_view>

#include "io/tables/table.hpp"
#include "src/data/pair.hpp"
#include "src/data/remarks.hpp"
#include "src/data/row_layout.hpp"

namespace dpo {

/// All that is kept of a row once it is tokenized.
struct EncodedRow {
  static constexpr std::int32_t kNoToken = -1;

  TokenizedPair pair;
  RowLayout layout = RowLayout::kStrings;
  Remarks remarks;
  std::int32_t end_token = kNoToken;  ///< the special token that ends the chosen answer
  std::int32_t file = 0;
  bool has_lines = true;  ///< whether `pair.line` counts lines, or rows
  std::string columns;    ///< those that were read, in words

  [[nodiscard]] RowPlace place() const { return {pair.line, has_lines}; }
};

/// Appends `row` to bytes that travel between ranks, and into the token cache.
void pack(const EncodedRow& row, std::string& bytes);
/// Takes the first row off `bytes`.
EncodedRow unpack_row(std::string_view& bytes);

}  // namespace dpo
