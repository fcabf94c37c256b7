#include "src/config/words.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <numeric>
#include <vector>

namespace dpo {
namespace {

/// Insertions, deletions, replacements and swaps of neighbours.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::vector<std::size_t>> cost(a.size() + 1, std::vector<std::size_t>(b.size() + 1));
  std::iota(cost[0].begin(), cost[0].end(), 0);
  for (std::size_t i = 1; i <= a.size(); ++i) {
    cost[i][0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replace = cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1);
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1, replace});
      const bool swapped = i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1];
      if (swapped) cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
    }
  }
  return cost[a.size()][b.size()];
}

/// Of the words that are more than an initial already, so that lr is not lora_r.
std::string initials(std::string_view name) {
  std::string letters;
  for (std::size_t i = 0; i < name.size(); ++i) {
    const bool starts_word = i == 0 || name[i - 1] == '_';
    if (starts_word && i + 1 < name.size()) letters += name[i];
  }
  return letters;
}

constexpr std::size_t kLongestQuote = 80;
constexpr auto kBlanks = std::to_array<std::string_view>({" ", "\t", "\r", "\n", "\u00A0"});

}  // namespace

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

std::string_view leading_blanks(std::string_view text) {
  for (std::string_view rest = text;;) {
    const auto* blank = std::ranges::find_if(kBlanks, [&](std::string_view one) { return rest.starts_with(one); });
    if (blank == kBlanks.end()) return text.substr(0, text.size() - rest.size());
    rest.remove_prefix(blank->size());
  }
}

std::string_view trimmed(std::string_view text) {
  for (text.remove_prefix(leading_blanks(text).size());;) {
    const auto* blank = std::ranges::find_if(kBlanks, [&](std::string_view one) { return text.ends_with(one); });
    if (blank == kBlanks.end()) return text;
    text.remove_suffix(blank->size());
  }
}

std::vector<std::string_view> names_in(KeyList keys) {
  std::vector<std::string_view> names;
  for (std::size_t begin = 0, end = 0; begin < keys.size(); begin = end + 1) {
    end = std::min(keys.find(' ', begin), keys.size());
    names.push_back(keys.substr(begin, end - begin));
  }
  return names;
}

bool is_listed(KeyList keys, std::string_view name) {
  return std::ranges::any_of(names_in(keys), [name](std::string_view key) {
    return key.ends_with('*') ? name.starts_with(key.substr(0, key.size() - 1)) : name == key;
  });
}

std::pair<std::string_view, std::string_view> name_and_value(std::string_view assignment) {
  const std::size_t equals = assignment.find('=');
  return {assignment.substr(0, equals), equals == std::string_view::npos ? "" : assignment.substr(equals + 1)};
}

std::string in_quotes(std::string_view text) {
  std::size_t end = std::min(text.size(), kLongestQuote);
  while (end > 0 && end < text.size() && (text[end] & 0xC0) == 0x80) --end;  // not inside a UTF-8 character
  std::string shown(text.substr(0, end));
  std::replace_if(
      shown.begin(), shown.end(), [](unsigned char c) { return std::iscntrl(c) != 0; }, ' ');
  return "'" + shown + (end < text.size() ? "...'" : "'");
}

std::string listed(std::span<const std::string_view> words, std::string_view last) {
  std::string text;
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (i > 0) text += i + 1 < words.size() ? ", " : " " + std::string(last) + " ";
    text += words[i];
  }
  return text;
}

std::optional<std::string_view> nearest(std::string_view typed, std::span<const std::string_view> names) {
  if (typed.size() > kLongestQuote) return std::nullopt;
  const std::string word = lower_case(typed);
  std::optional<std::string_view> best;
  std::size_t least = word.size() / 3 + 1;
  for (const std::string_view name : names) {
    const std::size_t distance = edit_distance(word, name);
    if (distance >= least) continue;
    least = distance;
    best = name;
  }
  const auto begun = std::ranges::find_if(names, [&](std::string_view name) { return name.starts_with(word + '-'); });
  if (begun != names.end()) return *begun;  // a100 is one letter from a10, which is another card
  if (best && least <= 1) return best;
  for (const std::string_view name : names) {
    const bool is_part = word.size() >= 4 && name.find(word) != std::string_view::npos;
    if (is_part || (word.size() >= 2 && initials(name) == word)) return name;
  }
  return best;
}

std::optional<bool> as_boolean(std::string_view text) {
  const std::string word = lower_case(trimmed(text));
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  return std::nullopt;
}

std::optional<double> as_number(std::string_view text) {
  std::string digits(trimmed(text));
  if (digits.starts_with('+')) digits.erase(0, 1);
  std::erase(digits, '_');
  double value = 0;
  const char* end = digits.data() + digits.size();
  const auto parsed = std::from_chars(digits.data(), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end || !std::isfinite(value)) return std::nullopt;
  return value;
}

bool means_unset(std::string_view text) {
  const std::string word = lower_case(trimmed(text));
  return word.empty() || word == "null" || word == "none" || word == "~";
}

std::string duration(double seconds) {
  if (seconds < 120) return fmt::format("{:.3g} s", seconds);
  return seconds < 7200 ? fmt::format("{:.3g} min", seconds / 60) : fmt::format("{:.1f} h", seconds / 3600);
}

}  // namespace dpo
