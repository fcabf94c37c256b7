#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct re_pattern_buffer;

namespace dpo::tokenizer {

/// Something to look for in UTF-8 text. Several threads may use one at once.
class Pattern {
 public:
  /// A stretch of text that is one match, or lies between matches.
  struct Run {
    std::size_t begin;
    std::size_t end;
    bool matches;
  };

  static Pattern literal(std::string text);
  /// In the dialect of Oniguruma, which is Hugging Face's engine. Throws std::invalid_argument.
  static Pattern regex(std::string_view source);

  /// Covers all of `text`, in order. Throws InputError if matching passes Oniguruma's limit on backtracking.
  [[nodiscard]] std::vector<Run> runs(std::string_view text) const;
  [[nodiscard]] bool occurs_in(std::string_view text) const;
  [[nodiscard]] std::string replace(std::string_view text, std::string_view replacement) const;

 private:
  Pattern() = default;

  std::string literal_;
  std::shared_ptr<re_pattern_buffer> regex_;
};

}  // namespace dpo::tokenizer
