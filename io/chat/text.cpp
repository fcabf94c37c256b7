#include "io/chat/text.hpp"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace dpo::jinja {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

utf8proc_int32_t code(char32_t point) { return static_cast<utf8proc_int32_t>(point); }

utf8proc_ssize_t decode(std::string_view text, utf8proc_int32_t& point) {
  return utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                          static_cast<utf8proc_ssize_t>(text.size()), &point);
}

bool in_categories(char32_t point, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(code(point));
  return category >= first && category <= last;
}

bool is_cased(char32_t point) { return in_categories(point, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT); }

/// `rest` is the text after `point`: a sigma that ends a word has a form of its own.
void push_lower(std::string& text, char32_t point, bool after_cased, std::string_view rest) {
  if (point == U'İ') {
    text += "i\u0307";
  } else if (point == U'Σ' && after_cased && (rest.empty() || !is_cased(pop_front(rest)))) {
    text += "ς";
  } else {
    push_back(text, static_cast<char32_t>(utf8proc_tolower(code(point))));
  }
}

/// The letters that a small letter stands for: ß has two, and so two capitals.
std::u32string spelled_out(char32_t point) {
  std::array<utf8proc_int32_t, 4> folded{};
  const auto count = utf8proc_decompose_char(code(point), folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  if (count < 2 || utf8proc_category(code(point)) == UTF8PROC_CATEGORY_LU) return {point};
  return {folded.begin(), folded.begin() + count};
}

void push_title(std::string& text, char32_t point) {
  std::u32string letters = spelled_out(point);
  letters[0] = static_cast<char32_t>(utf8proc_totitle(code(letters[0])));
  for (const char32_t letter : letters) push_back(text, letter);
}

enum class Capitals : uint8_t { kNone, kFirst, kEachWord };

std::string recase(std::string_view text, Capitals capitals) {
  std::string result;
  bool after_cased = false;
  while (!text.empty()) {
    const char32_t point = pop_front(text);
    if ((capitals == Capitals::kFirst && result.empty()) || (capitals == Capitals::kEachWord && !after_cased)) {
      push_title(result, point);
    } else {
      push_lower(result, point, after_cased, text);
    }
    after_cased = is_cased(point);
  }
  return result;
}

}  // namespace

char32_t pop_front(std::string_view& text) {
  utf8proc_int32_t point = static_cast<unsigned char>(text.front());
  const utf8proc_ssize_t size = point < 0x80 ? 1 : decode(text, point);
  text.remove_prefix(size > 0 ? static_cast<size_t>(size) : 1);
  return size > 0 ? static_cast<char32_t>(point) : kReplacement;
}

char32_t pop_back(std::string_view& text) {
  size_t start = text.size() - 1;
  while (start > 0 && is_continuation(text[start])) --start;
  std::string_view last = text.substr(start);
  text = text.substr(0, start);
  return pop_front(last);
}

void push_back(std::string& text, char32_t point) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code(point), bytes.data()));
}

size_t valid_prefix(std::string_view text) {
  size_t valid = 0;
  utf8proc_int32_t point = 0;
  while (valid < text.size()) {
    const utf8proc_ssize_t size = decode(text.substr(valid), point);
    if (size <= 0) break;
    valid += static_cast<size_t>(size);
  }
  return valid;
}

size_t count_points(std::string_view text) {
  return text.size() - static_cast<size_t>(std::count_if(text.begin(), text.end(), is_continuation));
}

size_t offset_of_point(std::string_view text, size_t index) {
  for (size_t offset = 0; offset < text.size(); ++offset) {
    if (!is_continuation(text[offset]) && index-- == 0) return offset;
  }
  return text.size();
}

bool is_space(char32_t point) {
  if (point <= 0x85) return (point >= '\t' && point <= '\r') || (point >= 0x1C && point <= ' ') || point == 0x85;
  return in_categories(point, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_letter(char32_t point) { return in_categories(point, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO); }

bool is_digit(char32_t point) { return utf8proc_category(code(point)) == UTF8PROC_CATEGORY_ND; }

bool is_alphanumeric(char32_t point) {
  return is_letter(point) || in_categories(point, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool is_printable(char32_t point) {
  return point == ' ' || in_categories(point, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

std::string_view strip(std::string_view text, Side side, std::optional<std::string_view> points) {
  std::u32string set;
  for (std::string_view rest = points.value_or(""); !rest.empty();) set += pop_front(rest);
  std::sort(set.begin(), set.end());
  const auto strip_with = [&](char32_t (*pop)(std::string_view&)) {
    for (std::string_view rest = text; !rest.empty(); text = rest) {
      const char32_t point = pop(rest);
      if (!(points ? std::binary_search(set.begin(), set.end(), point) : is_space(point))) break;
    }
  };
  if (side != Side::kRight) strip_with(pop_front);
  if (side != Side::kLeft) strip_with(pop_back);
  return text;
}

size_t find_bytes(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size() || part.size() > text.size() - from) return std::string_view::npos;
  if (part.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found == nullptr ? std::string_view::npos : static_cast<size_t>(static_cast<const char*>(found) - text.data());
}

std::vector<std::string_view> split_lines(std::string_view text, bool keep_ends) {
  constexpr std::u32string_view kBreaks = U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029";
  std::vector<std::string_view> lines;
  for (std::string_view rest = text; !rest.empty();) {
    const size_t before = text.size() - rest.size();
    const char32_t point = pop_front(rest);
    if (kBreaks.find(point) == std::u32string_view::npos) continue;
    if (point == '\r' && rest.starts_with('\n')) rest.remove_prefix(1);
    lines.push_back(text.substr(0, keep_ends ? text.size() - rest.size() : before));
    text = rest;
  }
  if (!text.empty()) lines.push_back(text);
  return lines;
}

std::string lower(std::string_view text) { return recase(text, Capitals::kNone); }

std::string capitalize(std::string_view text) { return recase(text, Capitals::kFirst); }

std::string title(std::string_view text) { return recase(text, Capitals::kEachWord); }

std::string upper(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    for (const char32_t letter : spelled_out(pop_front(text))) {
      push_back(result, static_cast<char32_t>(utf8proc_toupper(code(letter))));
    }
  }
  return result;
}

std::string hex_escape(char32_t point) {
  const auto number = static_cast<uint32_t>(point);
  if (number <= 0xFF) return fmt::format("\\x{:02x}", number);
  return number <= 0xFFFF ? fmt::format("\\u{:04x}", number) : fmt::format("\\U{:08x}", number);
}

std::string html_escape(std::string_view text) {
  std::string result;
  for (const char byte : text) {
    switch (byte) {
      case '&': result += "&amp;"; break;
      case '<': result += "&lt;"; break;
      case '>': result += "&gt;"; break;
      case '"': result += "&#34;"; break;
      case '\'': result += "&#39;"; break;
      default: result += byte;
    }
  }
  return result;
}

}  // namespace dpo::jinja
