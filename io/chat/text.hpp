#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// Python's view of a string, a row of code points, over UTF-8 bytes.
namespace dpo::jinja {

constexpr char32_t kLastCodePoint = 0x10FFFF;

/// Both remove the code point that they return. A byte that is not UTF-8 counts as U+FFFD.
char32_t pop_front(std::string_view& text);
char32_t pop_back(std::string_view& text);
void push_back(std::string& text, char32_t point);

/// The length of the longest prefix that is UTF-8.
size_t valid_prefix(std::string_view text);
size_t count_points(std::string_view text);
/// The byte at which a code point starts; the size if the text is shorter.
size_t offset_of_point(std::string_view text, size_t index);

bool is_space(char32_t point);
bool is_letter(char32_t point);
bool is_digit(char32_t point);
bool is_alphanumeric(char32_t point);
bool is_printable(char32_t point);

enum class Side : uint8_t { kLeft, kRight, kBoth };

/// Without `points`, strips white space.
std::string_view strip(std::string_view text, Side side, std::optional<std::string_view> points = std::nullopt);

/// `str.find` in bytes, in linear time.
size_t find_bytes(std::string_view text, std::string_view part, size_t from = 0);

std::vector<std::string_view> split_lines(std::string_view text, bool keep_ends);

std::string lower(std::string_view text);
std::string upper(std::string_view text);
std::string capitalize(std::string_view text);
/// `str.title`: a word is a run of cased letters.
std::string title(std::string_view text);

/// `\xe9`, `\u20ac` or `\U0001f600`.
std::string hex_escape(char32_t point);
std::string html_escape(std::string_view text);

}  // namespace dpo::jinja
