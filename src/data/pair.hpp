#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace dpo {

using TokenIds = std::vector<std::int32_t>;
using TokenSpan = std::span<const std::int32_t>;

/// What follows a pair's prefix on one side.
struct Branch {
  TokenSpan tokens;
  /// Ascending and disjoint [begin, end) ranges of `tokens` whose log-probabilities count. A sequence's very first
  /// token is never among them: nothing predicts it.
  struct Range {
    std::int32_t begin = 0;
    std::int32_t end = 0;

    bool operator==(const Range&) const = default;
  };
  std::span<const Range> scored;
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

/// A preference pair after truncation, as a view into Pairs. The model reads prefix + chosen and prefix + rejected.
struct Pair {
  TokenSpan prefix;  ///< never scored; may be empty
  Branch chosen;
  Branch rejected;
  std::int64_t line = 0;   ///< in the data file, from 1; the row, where the file has no lines
  std::int32_t file = 0;   ///< among the data set's files
  std::uint64_t hash = 0;  ///< of the ids and the scored ranges, so that a look-up pages in no token

  [[nodiscard]] std::int64_t tokens() const {
    return static_cast<std::int64_t>(prefix.size() + chosen.tokens.size() + rejected.tokens.size());
  }
};

/// A Branch and a Pair that own their tokens, on the way into a PairStore.
struct CutBranch {
  TokenIds tokens;
  std::vector<Branch::Range> scored;
};
struct CutPair {
  TokenIds prefix;
  CutBranch chosen;
  CutBranch rejected;
  std::int64_t line = 0;
  std::int32_t file = 0;
};

/// A range of pairs that keeps their tokens alive.
class Pairs {
 public:
  Pairs() = default;
  Pairs(std::vector<Pair> pairs, std::shared_ptr<const void> storage)
      : pairs_(std::move(pairs)), storage_(std::move(storage)) {}

  [[nodiscard]] auto begin() const { return pairs_.begin(); }
  [[nodiscard]] auto end() const { return pairs_.end(); }
  [[nodiscard]] std::size_t size() const { return pairs_.size(); }
  [[nodiscard]] const Pair& at(std::size_t index) const { return pairs_.at(index); }

 private:
  std::vector<Pair> pairs_;
  std::shared_ptr<const void> storage_;
};

}  // namespace dpo
