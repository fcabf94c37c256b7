#pragma once

#include <string>
#include <string_view>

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
};

/// Appends `row` to bytes that travel between ranks.
void pack(const EncodedRow& row, std::string& bytes);
/// Takes the first row off `bytes`.
EncodedRow unpack_row(std::string_view& bytes);

}  // namespace dpo
