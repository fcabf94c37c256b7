#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "src/data/dataset.hpp"
#include "src/data/text.hpp"

namespace dpo {
namespace {

constexpr std::size_t kPairsShown = 3;
constexpr std::size_t kLongestText = 400;

/// The text of ids[begin, end). Decoded alone, they could lose a leading space.
std::string text_between(const Tokenizer& tokenizer, std::span<const std::int32_t> ids, std::size_t begin,
                         std::size_t end) {
  const std::string text = tokenizer.decode(ids.first(end));
  const std::size_t start = character_start(text, agreement(text, tokenizer.decode(ids.first(begin))));
  return printable(std::string_view(text).substr(start), kLongestText);
}

std::string branch_text(const Tokenizer& tokenizer, const TokenIds& prefix, const Branch& branch) {
  TokenIds ids = prefix;
  ids.insert(ids.end(), branch.tokens.begin(), branch.tokens.end());
  std::string text;
  std::size_t done = prefix.size();
  for (const Branch::Range& range : branch.scored) {
    const std::size_t begin = prefix.size() + range.begin;
    const std::size_t end = prefix.size() + range.end;
    text += fmt::format("{}⟦{}⟧", text_between(tokenizer, ids, done, begin), text_between(tokenizer, ids, begin, end));
    done = end;
  }
  return text + text_between(tokenizer, ids, done, ids.size());
}

/// Collects what the readable view shows, without holding the pairs.
class Overview {
 public:
  void add(const TokenizedPair& whole, Pair cut) {
    const std::size_t longer = std::max(whole.chosen_ids.size(), whole.rejected_ids.size());
    const std::array sizes{whole.prompt_ids.size(), whole.chosen_ids.size(), whole.rejected_ids.size(),
                           whole.prompt_ids.size() + longer};
    for (std::size_t part = 0; part < sizes.size(); ++part) lengths_[part].push_back(sizes[part]);
    tokens_ += cut.tokens();
    for (const Branch* branch : {&cut.chosen, &cut.rejected}) {
      for (const Branch::Range& range : branch->scored) scored_ += range.end - range.begin;
    }
    if (first_pairs_.size() < kPairsShown) first_pairs_.push_back(std::move(cut));
  }

  void print(std::FILE* out, std::string_view file, const Dataset& dataset, const Tokenizer& tokenizer) {
    fmt::print(out, "{}: {} of {} pairs kept\nLayout: {}\n", file, lengths_[0].size(), dataset.rows,
               describe(dataset.layout));
    fmt::print(out, "\nThe first pairs, as the model reads them. Text in ⟦ ⟧ is scored.\n");
    for (const Pair& pair : first_pairs_) {
      fmt::print(out, "\nline {}\n  shared    {}\n  chosen    {}\n  rejected  {}\n", pair.line,
                 text_between(tokenizer, pair.prefix, 0, pair.prefix.size()),
                 branch_text(tokenizer, pair.prefix, pair.chosen), branch_text(tokenizer, pair.prefix, pair.rejected));
    }
    print_lengths(out);
    fmt::print(out, "\nAn epoch computes {} tokens and scores {}.\n\n", tokens_, scored_);
    if (dataset.notes.empty()) fmt::print(out, "Nothing was cut or dropped.\n");
  }

 private:
  static constexpr std::array kParts{"prompt", "chosen", "rejected", "prompt + longer answer"};

  void print_lengths(std::FILE* out) {
    constexpr std::array kPercentiles{0, 50, 90, 99, 100};
    fmt::print(out, "\n{:<26}{:>9}\n", "Tokens before truncation",
               fmt::join(std::array{"min", "median", "90%", "99%", "max", "mean"}, ""));
    for (std::size_t part = 0; part < kParts.size(); ++part) {
      std::vector<std::size_t>& lengths = lengths_[part];
      std::ranges::sort(lengths);
      fmt::print(out, "  {:<24}", kParts[part]);
      for (const int percent : kPercentiles) {
        const std::size_t rank = (lengths.size() * percent + 99) / 100;
        fmt::print(out, "{:>9}", lengths[std::max<std::size_t>(rank, 1) - 1]);
      }
      fmt::print(out, "{:>9.1f}\n",
                 std::accumulate(lengths.begin(), lengths.end(), 0.0) / static_cast<double>(lengths.size()));
    }
  }

  std::vector<Pair> first_pairs_;
  std::array<std::vector<std::size_t>, kParts.size()> lengths_;
  std::int64_t tokens_ = 0;
  std::int64_t scored_ = 0;
};

void print_json(std::FILE* out, const TokenizedPair& pair) {
  fmt::print(out, "{{\"prompt_ids\":[{}],\"chosen_ids\":[{}],\"rejected_ids\":[{}]}}\n",
             fmt::join(pair.prompt_ids, ","), fmt::join(pair.chosen_ids, ","), fmt::join(pair.rejected_ids, ","));
}

}  // namespace

void PairSource::inspect(const std::string& dataset_name, const World& world, std::FILE* out) const {
  Overview overview;
  std::vector<TokenizedPair> pairs;  // held back, so that a file which is refused prints nothing
  const Dataset dataset = read(dataset_name, world, [&](const TokenizedPair& whole, Pair cut) {
    if (!world.leads()) return;
    if (options_.json) {
      pairs.push_back(whole);
    } else {
      overview.add(whole, std::move(cut));
    }
  });
  world.on_leader([&] {
    for (const TokenizedPair& pair : pairs) print_json(out, pair);
    if (!options_.json) overview.print(out, dataset_name, dataset, tokenizer_);
    for (const std::string& note : dataset.notes) fmt::print(options_.json ? stderr : out, "note: {}\n", note);
  });
}

}  // namespace dpo
