#include "src/data/prompt_format.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "kernels/errors.hpp"

namespace dpo {
namespace {

bool is_word(std::string_view name) {
  return std::ranges::all_of(
      name, [](unsigned char byte) { return std::isalnum(byte) != 0 || byte == '_' || byte == '.' || byte > 0x7F; });
}

}  // namespace

std::string fill_prompt_format(std::string_view format, const Placeholders& text_of_name,
                               const std::function<std::string()>& columns) {
  std::string text;
  bool is_filled = false;
  for (std::string_view rest = format; !rest.empty();) {
    const std::string_view name = rest.substr(1, rest.find_first_of("{}", 1) - 1);
    const bool is_braced = rest[0] == '{' && !name.empty() && rest.substr(name.size() + 1).starts_with('}');
    if (const auto value = is_braced ? text_of_name(name) : std::nullopt) {
      text += *value;
      rest.remove_prefix(name.size() + 2);
      is_filled = true;
    } else if (is_braced && is_word(name)) {
      throw InputError(
          fmt::format("prompt_format has {{{0}}}, and the row has no such column (its columns: {1}). Correct it, "
                      "or write {{{{{0}}}}} for the text itself.",
                      name, columns()));
    } else {
      text += rest[0];
      rest.remove_prefix(rest.starts_with("{{") || rest.starts_with("}}") ? 2 : 1);
    }
  }
  if (is_filled) return text;
  throw InputError(
      fmt::format("prompt_format names none of the row's columns ({}), so every pair would get the same prompt. Write "
                  "one between single braces, as in {{prompt}}.",
                  columns()));
}

}  // namespace dpo
