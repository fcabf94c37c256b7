#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "io/log.hpp"
#include "kernels/errors.hpp"
#include "kernels/handle.hpp"
#include "src/data/dataset.hpp"
#include "src/data/encoded_row.hpp"
#include "src/data/sources.hpp"
#include "src/data/text.hpp"

namespace dpo {
namespace {

constexpr std::size_t kPairsShown = 3;
constexpr std::size_t kLongestText = 400;

/// The text of ids[begin, end). Decoded alone, they could lose a leading space, so decoding starts at `context`.
std::string text_between(const Tokenizer& tokenizer, TokenSpan ids, std::size_t context, std::size_t begin,
                         std::size_t end, std::size_t longest) {
  const std::string text = tokenizer.decode(ids.subspan(context, end - context));
  const std::size_t start =
      character_start(text, agreement(text, tokenizer.decode(ids.subspan(context, begin - context))));
  return printable(std::string_view(text).substr(start), longest);
}

std::string completion_text(const Tokenizer& tokenizer, const TokenIds& prefix, const CutCompletion& completion,
                            std::size_t longest) {
  TokenIds ids = prefix;
  ids.insert(ids.end(), completion.tokens.begin(), completion.tokens.end());
  std::size_t context = 0;
  std::size_t done = prefix.size();
  const auto text_up_to = [&](std::size_t end) {
    std::string text = text_between(tokenizer, ids, context, done, prefix.size() + end, longest);
    if (prefix.size() + end > done) context = std::exchange(done, prefix.size() + end);
    return text;
  };
  std::string text;
  for (const Completion::Range& range : completion.scored) {
    text += text_up_to(range.begin);
    text += fmt::format("⟦{}⟧", text_up_to(range.end));
  }
  return text + text_up_to(completion.tokens.size());
}

void print_example(std::FILE* out, const Tokenizer& tokenizer, const ObjectiveOptions& options, CutExample example,
                   std::size_t longest) {
  const bool is_pair = example.completions.size() == 2;
  fmt::print(out, "  {:<10}{}\n", is_pair ? "shared" : "context", printable(tokenizer.decode(example.prefix), longest));
  for (CutCompletion& answer : example.completions) {
    // A reward is read at the token before the one that would be predicted.
    if (is_reward(options) && !answer.scored.empty())
      answer.scored = {{std::max(answer.scored[0].begin - 1, 0), answer.scored[0].begin}};
    const bool is_first = &answer == &example.completions.front();
    const char* name = is_pair           ? (is_first ? "chosen" : "rejected")
                       : is_kto(options) ? (example.is_desirable ? "good" : "bad")
                                         : "answer";
    fmt::print(out, "  {:<10}{}\n", name, completion_text(tokenizer, example.prefix, answer, longest));
  }
}

/// A row that is dropped, whole.
CutExample uncut(const EncodedRow& row) {
  CutExample example{
      .prefix = row.pair.prompt_ids, .completions = {{row.pair.chosen_ids}}, .is_desirable = row.is_desirable};
  if (!row.pair.is_single) example.completions.push_back({row.pair.rejected_ids});
  return example;
}

/// A row as the option `rows` names it: "17", or "part-2.jsonl:17".
struct RowName {
  std::string text;
  std::string file;
  std::int64_t number = 0;
  bool is_found = false;

  explicit RowName(std::string given) : text(std::move(given)) {
    const std::size_t start = text.rfind(':') + 1;
    if (start > 0) file = text.substr(0, start - 1);
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data() + start, end, number).ptr == end && number > 0) return;
    throw InputError(
        fmt::format("rows: '{}' names no row. Write its number as a note gives it, such as 17 or part-2.jsonl:17.",
                    printable(text, 80)));
  }

  [[nodiscard]] bool names(const std::string& path, std::int64_t line) const {
    return line == number && (file.empty() || path == file || path.ends_with("/" + file));
  }
};

/// Collects what the readable view shows, without holding the pairs.
class Overview {
 public:
  void add(const EncodedRow& row, CutExample cut) {
    const TokenizedPair& whole = row.pair;
    const std::size_t longer = std::max(whole.chosen_ids.size(), whole.rejected_ids.size());
    const std::array sizes{whole.prompt_ids.size(), whole.chosen_ids.size(), whole.rejected_ids.size(),
                           whole.prompt_ids.size() + longer};
    for (std::size_t part = 0; part < sizes.size(); ++part) lengths_[part].push_back(sizes[part]);
    has_pairs_ = has_pairs_ || !whole.is_single;
    undesirable_ += row.is_desirable ? 0 : 1;
    tokens_ += std::ssize(cut.prefix);
    for (const CutCompletion& completion : cut.completions) {
      tokens_ += std::ssize(completion.tokens);
      for (const Completion::Range& range : completion.scored) scored_ += range.end - range.begin;
    }
    if (first_pairs_.size() < kPairsShown) first_pairs_.emplace_back(row.has_lines ? "line" : "row", std::move(cut));
  }

  void print(std::FILE* out, const Dataset& dataset, const Tokenizer& tokenizer, const ObjectiveOptions& options) {
    for (const std::string& line : dataset.summary) fmt::print(out, "{}\n", line);
    fmt::print(out, "\nThe first {}s, as the model reads them. {}; --rows names others.\n", example_noun(options),
               is_reward(options) ? "The reward is read at the token in ⟦ ⟧" : "Text in ⟦ ⟧ is scored");
    for (const auto& [unit, pair] : first_pairs_) {
      fmt::print(out, "\n{} {}\n", unit, pair.line);
      print_example(out, tokenizer, options, pair, kLongestText);
    }
    print_lengths(out);
    if (is_kto(options))
      fmt::print(out, "\n{} rows are desirable and {} undesirable.", std::ssize(lengths_[0]) - undesirable_,
                 undesirable_);
    fmt::print(out, "\nAn epoch computes {} tokens and scores {}{}.\n\n", tokens_, scored_,
               estimates_kl(options) ? ", and the answers once more for the KL term" : "");
    if (dataset.notes.empty()) fmt::print(out, "Nothing was cut or dropped.\n");
  }

 private:
  static constexpr std::array kParts{"prompt", "chosen", "rejected", "prompt + longer answer"};
  static constexpr std::array kPartsOfSingles{"prompt", "answer", "", "prompt + answer"};

  void print_lengths(std::FILE* out) {
    constexpr std::array kPercentiles{0, 50, 90, 99, 100};
    fmt::print(out, "\n{:<26}{:>9}\n", "Tokens before truncation",
               fmt::join(std::array{"min", "median", "90%", "99%", "max", "mean"}, ""));
    for (std::size_t part = 0; part < kParts.size(); ++part) {
      const std::string_view name = (has_pairs_ ? kParts : kPartsOfSingles)[part];
      if (name.empty()) continue;
      std::vector<std::size_t>& lengths = lengths_[part];
      std::ranges::sort(lengths);
      fmt::print(out, "  {:<24}", name);
      for (const int percent : kPercentiles) {
        const std::size_t rank = (lengths.size() * percent + 99) / 100;
        fmt::print(out, "{:>9}", lengths[std::max<std::size_t>(rank, 1) - 1]);
      }
      fmt::print(out, "{:>9.1f}\n",
                 std::accumulate(lengths.begin(), lengths.end(), 0.0) / static_cast<double>(lengths.size()));
    }
  }

  std::vector<std::pair<std::string_view, CutExample>> first_pairs_;
  std::array<std::vector<std::size_t>, kParts.size()> lengths_;
  std::int64_t tokens_ = 0;
  std::int64_t scored_ = 0;
  std::int64_t undesirable_ = 0;
  bool has_pairs_ = false;
};

/// Nothing where all of the answer is scored.
std::string scored_field(std::string_view name, const TokenIds& answer, const std::vector<Completion::Range>& scored) {
  if (scored.size() == 1 && scored[0].begin == 0 && scored[0].end == std::ssize(answer)) return "";
  std::string ranges;
  for (const Completion::Range& range : scored)
    ranges += fmt::format("{}[{},{}]", ranges.empty() ? "" : ",", range.begin, range.end);
  return fmt::format(",\"{}\":[{}]", name, ranges);
}

std::string json_line(const EncodedRow& row, const ObjectiveOptions& options) {
  const TokenizedPair& pair = row.pair;
  if (pair.is_single) {
    return fmt::format("{{\"prompt_ids\":[{}],\"completion_ids\":[{}]{}{}}}\n", fmt::join(pair.prompt_ids, ","),
                       fmt::join(pair.chosen_ids, ","),
                       scored_field("completion_scored", pair.chosen_ids, pair.chosen_scored),
                       is_kto(options) ? fmt::format(",\"label\":{}", row.is_desirable) : "");
  }
  return fmt::format("{{\"prompt_ids\":[{}],\"chosen_ids\":[{}],\"rejected_ids\":[{}]{}{}}}\n",
                     fmt::join(pair.prompt_ids, ","), fmt::join(pair.chosen_ids, ","),
                     fmt::join(pair.rejected_ids, ","),
                     scored_field("chosen_scored", pair.chosen_ids, pair.chosen_scored),
                     scored_field("rejected_scored", pair.rejected_ids, pair.rejected_scored));
}

/// Holds lines back on disk, so that a data set which is refused prints nothing.
class HeldLines {
 public:
  void add(std::string_view line) {
    if (file_.get() != nullptr) std::fwrite(line.data(), 1, line.size(), file_.get());
  }

  void print(std::FILE* out) {
    if (file_.get() == nullptr || std::fflush(file_.get()) != 0 || std::ferror(file_.get()) != 0) {
      throw std::runtime_error("/tmp has no room for the token ids. Free some, or take a slice of the data.");
    }
    std::rewind(file_.get());
    std::vector<char> block(std::size_t{1} << 16);
    while (const std::size_t size = std::fread(block.data(), 1, block.size(), file_.get())) {
      fmt::print(out, "{}", std::string_view(block.data(), size));
    }
  }

 private:
  Handle<std::FILE*, std::fclose> file_{std::tmpfile()};
};

}  // namespace

void PairSource::show_named_rows(const World& world, const InspectOptions& asked, bool as_json, std::FILE* out) const {
  std::vector<RowName> names(asked.rows.begin(), asked.rows.end());
  std::map<std::tuple<std::string, std::int64_t, bool>, std::pair<EncodedRow, std::optional<CutExample>>> named;
  for (const Purpose purpose : {Purpose::training, Purpose::evaluation}) {
    // Notes also cite the rows to evaluate on.
    if (purpose == Purpose::evaluation &&
        (std::ranges::all_of(names, &RowName::is_found) || !options_.has_evaluation_set))
      break;
    std::vector<std::pair<EncodedRow, std::optional<CutExample>>> rows;
    const Dataset dataset =
        read(options_, purpose, Effort::whole, world, [&](const EncodedRow& whole, std::optional<CutExample> cut) {
          if (std::ranges::count(names, whole.pair.line, &RowName::number) > 0)
            rows.emplace_back(whole, std::move(cut));
        });
    for (const auto& row : rows) {
      const std::string& file = dataset.files[row.first.file];
      for (RowName& name : names) {
        if (!name.names(file, row.first.pair.line)) continue;
        name.is_found = true;
        named.try_emplace({file, name.number, row.first.is_second_answer}, row);
      }
    }
  }
  if (const auto missing = std::ranges::find(names, false, &RowName::is_found); missing != names.end()) {
    throw InputError(fmt::format("rows: none of the selected rows starts at {}. Write its number as a note gives it.",
                                 printable(missing->text, 80)));
  }
  world.on_leader([&] {
    for (const auto& [place, shown] : named) {
      const auto& [row, cut] = shown;
      if (as_json) {
        fmt::print(out, "{}", json_line(row, options_));
      } else {
        fmt::print(out, "{}{}\n", describe(std::get<0>(place), row.place()), cut ? "" : " (dropped)");
        print_example(out, tokenizer_, options_, cut.value_or(uncut(row)), std::string::npos);
      }
      Tally tally(example_noun(options_));
      tally.count(row.file, row.place(), row.remarks);
      for (const std::string& note : tally.notes(std::get<0>(place), {}))
        as_json ? log_line("note: " + note) : fmt::print(out, "note: {}\n", note);
    }
  });
}

std::optional<std::int32_t> PairSource::inspect(const World& world, const InspectOptions& asked, bool as_json,
                                                std::FILE* out) const {
  if (!asked.rows.empty()) {
    show_named_rows(world, asked, as_json, out);
    return std::nullopt;
  }
  Overview overview;
  std::optional<HeldLines> lines;
  if (as_json && world.leads()) lines.emplace();
  const Dataset dataset = read(options_, Purpose::training, Effort::whole, world,
                               [&](const EncodedRow& whole, std::optional<CutExample> cut) {
                                 if (!cut) return;
                                 if (lines) {
                                   lines->add(json_line(whole, options_));
                                 } else if (world.leads()) {
                                   overview.add(whole, std::move(*cut));
                                 }
                               });
  const auto ignore = [](const EncodedRow&, const std::optional<CutExample>&) {};
  const Dataset evaluation = options_.has_evaluation_set
                                 ? read(options_, Purpose::evaluation, Effort::whole, world, ignore, &dataset)
                                 : Dataset();
  world.on_leader([&] {
    const auto say = [&](const std::string& line) { lines ? log_line(line) : fmt::print(out, "{}\n", line); };
    if (lines) {
      lines->print(out);
      for (const std::string& line : dataset.summary) log_line(line);
    } else {
      overview.print(out, dataset, tokenizer_, options_);
    }
    for (const std::string& note : dataset.notes) say("note: " + note);
    for (const std::string& line : evaluation.summary) say("To evaluate on: " + line);
    for (const std::string& note : evaluation.notes) say("note: " + note);
  });
  return dataset.end_token;
}

}  // namespace dpo
