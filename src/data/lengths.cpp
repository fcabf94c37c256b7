#include "src/data/lengths.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "io/files.hpp"
#include "kernels/errors.hpp"
#include "kernels/math/hash.hpp"
#include "src/data/example_store.hpp"
#include "src/data/truncation.hpp"

namespace dpo {

constexpr std::int64_t kLongestPart = std::int64_t{1} << 20;

Examples pairs_of_lengths(const DataSettings& options, std::int64_t vocabulary) {
  std::uint64_t drawn = 0;
  const auto draw = [&](std::int64_t length) {
    CutCompletion completion{TokenIds(length), {{0, static_cast<std::int32_t>(length)}}};
    for (std::int32_t& id : completion.tokens)
      id = static_cast<std::int32_t>(math::hash(options.seed, drawn++) % vocabulary);
    return completion;
  };
  ExampleStore pairs;
  std::int64_t count = 0;
  std::istringstream text(read_text(options.lengths));
  std::string line;
  for (std::int64_t number = 1; std::getline(text, line) && count != options.pairs; ++number) {
    std::ranges::replace_if(
        line, [](char mark) { return mark == ',' || mark == ';' || mark == '"'; }, ' ');
    std::istringstream fields(line);
    std::array<std::string, 4> words;
    for (std::string& word : words) fields >> word;
    if (words[0].empty() || (count == 0 && words == std::array<std::string, 4>{"prompt", "chosen", "rejected"}))
      continue;
    const auto length = [&](const std::string& word) {
      char* end = nullptr;
      const std::int64_t value = std::strtoll(word.c_str(), &end, 10);
      if (*end == '\0' && value > 0 && value <= kLongestPart && words[3].empty()) return value;
      throw InputError(
          fmt::format("{}:{}: this is not three token counts from 1 to {}. Write lines such as 33,336,116 under "
                      "the header prompt,chosen,rejected.",
                      options.lengths, number, kLongestPart));
    };
    CutExample example{draw(length(words[0])).tokens, {draw(length(words[1])), draw(length(words[2]))}, number};
    if (!trains_on_pairs(options) && !estimates_kl(options)) example.completions.pop_back();
    if (is_kto(options)) example.is_desirable = count % 2 == 0;
    if (is_reward(options)) score_last_tokens(example, -1);
    pairs.add(example);
    ++count;
  }
  if (count == 0)
    throw InputError(fmt::format("{}: there are no lengths. Add lines such as 33,336,116.", options.lengths));
  return std::move(pairs).finish();
}

}  // namespace dpo
