#include "src/data/truncation.hpp"

#include <algorithm>
#include <limits>

#include "src/data/text.hpp"

namespace dpo {
namespace {

/// What is kept of prompt + answer.
Branch cut(const TokenIds& prompt, const TokenIds& answer, const std::vector<Branch::Range>& scored,
           std::int64_t max_length, bool keep_end) {
  TokenIds whole = prompt;
  whole.insert(whole.end(), answer.begin(), answer.end());
  const std::int64_t length = std::min<std::int64_t>(std::ssize(whole), max_length);
  const std::int64_t first = keep_end ? std::ssize(whole) - length : 0;

  Branch side{TokenIds(whole.begin() + first, whole.begin() + first + length), {}};
  const std::int64_t answer_start = std::ssize(prompt) - first;
  for (const Branch::Range& range : scored) {
    const std::int64_t begin = std::max<std::int64_t>(answer_start + range.begin, 1);
    const std::int64_t end = std::min(answer_start + range.end, length);
    if (begin < end) side.scored.push_back({static_cast<std::int32_t>(begin), static_cast<std::int32_t>(end)});
  }
  return side;
}

Branch after_prefix(const Branch& side, std::int32_t prefix) {
  Branch branch{TokenIds(side.tokens.begin() + prefix, side.tokens.end()), {}};
  for (const Branch::Range& range : side.scored) branch.scored.push_back({range.begin - prefix, range.end - prefix});
  return branch;
}

}  // namespace

Pair truncate(const TokenizedPair& whole, const Options& options, Remarks& remarks) {
  const std::int64_t max_length = options.max_length.value_or(std::numeric_limits<std::int64_t>::max());
  const bool keep_end = options.truncation_mode == "keep_end";
  const std::int64_t prompt = std::ssize(whole.prompt_ids);
  const Branch chosen = cut(whole.prompt_ids, whole.chosen_ids, whole.chosen_scored, max_length, keep_end);
  const Branch rejected = cut(whole.prompt_ids, whole.rejected_ids, whole.rejected_scored, max_length, keep_end);
  if (chosen.scored.empty() || rejected.scored.empty()) {
    remarks.add(!keep_end && prompt >= max_length ? Remark::kPromptTooLong : Remark::kNothingScored);
    return {};
  }

  const bool identical = whole.chosen_ids == whole.rejected_ids;
  remarks.add(Remark::kCut,
              prompt + std::max(std::ssize(whole.chosen_ids), std::ssize(whole.rejected_ids)) > max_length);
  remarks.add(Remark::kIdentical, identical);
  remarks.add(Remark::kIdenticalWhenCut, !identical && chosen.tokens == rejected.tokens);

  const std::int32_t prefix = std::min({static_cast<std::int32_t>(agreement(chosen.tokens, rejected.tokens)),
                                        chosen.scored.front().begin, rejected.scored.front().begin});
  return {TokenIds(chosen.tokens.begin(), chosen.tokens.begin() + prefix), after_prefix(chosen, prefix),
          after_prefix(rejected, prefix), whole.line};
}

}  // namespace dpo
