#pragma once

#include <random>
#include <string>
#include <string_view>
#include <vector>

namespace dpo::test {

/// A parser of files that come with a download, as the property tests and libFuzzer drive it.
struct Parser {
  std::string_view name;
  /// Parses `input` and uses the result. Throws InputError to refuse it; any other exception is a fault.
  void (*exercise)(std::string_view input);
  /// Inputs that are accepted.
  std::vector<std::string> seeds;
};

std::vector<Parser> parsers();

/// `input` with one change: to a byte, or to a word, number or quoted text, which more often leaves it well-formed.
std::string mutate(std::string input, std::mt19937& random);

}  // namespace dpo::test
