#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "src/config/options.hpp"
#include "src/data/dataset.hpp"
#include "tests/support/files.hpp"

namespace dpo::test {

/// MPI starts once in a process.
inline const World& world() {
  static const World kWorld;
  return kWorld;
}

inline std::filesystem::path golden_model(std::string_view name) { return golden_dir() / "models" / name; }

inline TokenIds joined(TokenSpan first, TokenSpan second) {
  TokenIds ids(first.begin(), first.end());
  ids.insert(ids.end(), second.begin(), second.end());
  return ids;
}

inline Options options_with(const DataOptions& data) {
  Options options;
  static_cast<DataOptions&>(options) = data;
  return options;
}

inline Options cached_in(const Scratch& scratch, Options options) {
  options.cache_dir = scratch / "cache";
  return options;
}

/// Reads rows given as text, with one model's tokenizer.
class Reading {
 public:
  explicit Reading(const std::filesystem::path& model, const DataOptions& options = {})
      : source_(cached_in(scratch_, options_with(options)), model, 0) {}

  /// The same path on every rank, which only rank 0 reads.
  [[nodiscard]] std::string write(std::string_view rows) const {
    std::string path = scratch_.write("rows.jsonl", rows);
    world().broadcast(path);
    return path;
  }
  /// An Example that is taken from it lasts as long as this object.
  [[nodiscard]] Dataset load(std::string_view rows) const {
    return loaded_.emplace_back(source_.load(write(rows), world()));
  }
  [[nodiscard]] const Tokenizer& tokenizer() const { return source_.tokenizer(); }

  /// All that the model reads on one side.
  [[nodiscard]] std::string text(const Example& pair, const Completion& side) const {
    return tokenizer().decode(joined(pair.prefix, side.tokens));
  }
  /// The text of each scored range.
  [[nodiscard]] std::vector<std::string> scored(const Completion& side) const {
    std::vector<std::string> texts;
    texts.reserve(side.scored.size());
    for (const Completion::Range& range : side.scored) {
      texts.push_back(tokenizer().decode(TokenIds(side.tokens.begin() + range.begin, side.tokens.begin() + range.end)));
    }
    return texts;
  }

 private:
  Scratch scratch_;
  PairSource source_;
  mutable std::vector<Dataset> loaded_;
};

/// The one note that holds `words`, or "".
inline std::string note_on(const Dataset& dataset, std::string_view words) {
  for (const std::string& note : dataset.notes) {
    if (note.find(words) != std::string::npos) return note;
  }
  return "";
}

}  // namespace dpo::test
