#pragma once

#include <cstdint>
#include <vector>

namespace dpo {

using TokenIds = std::vector<std::int32_t>;

/// What follows a pair's prefix on one side.
struct Branch {
  TokenIds tokens;
  /// Ascending and disjoint [begin, end) ranges of `tokens` whose log-probabilities count. A sequence's very first
  /// token is never among them: nothing predicts it.
  struct Range {
    std::int32_t begin = 0;
    std::int32_t end = 0;

    bool operator==(const Range&) const = default;
  };
  std::vector<Range> scored;
};

/// A preference pair before truncation.
struct TokenizedPair {
  TokenIds prompt_ids;
  TokenIds chosen_ids;
  TokenIds rejected_ids;
  std::int64_t line = 0;
  std::vector<Branch::Range> chosen_scored;  ///< of `chosen_ids`: all of it, unless it holds others' turns
  std::vector<Branch::Range> rejected_scored;
};

/// A preference pair after truncation. The model reads prefix + chosen and prefix + rejected.
struct Pair {
  TokenIds prefix;  ///< never scored; may be empty
  Branch chosen;
  Branch rejected;
  std::int64_t line = 0;  ///< in the data file, from 1; the row, where the file has no lines
  std::int32_t file = 0;  ///< among the data set's files

  [[nodiscard]] std::int64_t tokens() const {
    return static_cast<std::int64_t>(prefix.size() + chosen.tokens.size() + rejected.tokens.size());
  }
};

}  // namespace dpo
