#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "io/json.hpp"
#include "io/tokenizer/vocabulary.hpp"

namespace dpo::tokenizer {

/// The two large parts of tokenizer.json.
struct BpeTables {
  TextList tokens;
  std::vector<std::int32_t> ids;
  TextList merges;  ///< left, right, left, right, ...
};

/// Returns the document with `model.vocab` and `model.merges` left empty, and streams those into `tables`: as a tree
/// they would take minutes, since Json looks through all keys for each new one. Throws std::invalid_argument.
Json parse_tokenizer_json(std::string_view text, BpeTables& tables);

}  // namespace dpo::tokenizer
