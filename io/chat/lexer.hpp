#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace dpo::jinja {

struct Token {
  /// kText is what lies between tags. The marks that open and close a tag are symbols, without their `-` or `+`.
  enum class Kind : uint8_t { kText, kName, kSymbol, kString, kInteger, kFloat, kEnd };

  Kind kind;
  /// A string's escapes are resolved, and neighbouring strings are one token.
  std::string text;
  int line;
};

/// Applies white-space control, with Jinja's `trim_blocks` and `lstrip_blocks` on. The last token is kEnd.
std::vector<Token> tokenize(std::string_view source);

}  // namespace dpo::jinja
