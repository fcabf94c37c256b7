#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace dpo {

/// The text for a name between braces; none if it names nothing.
using Placeholders = std::function<std::optional<std::string>(std::string_view name)>;

/// `format` with its placeholders filled, and with `{{` and `}}` as braces. Braces around what is neither a word nor a
/// known name, as in JSON, are text. Throws InputError for an unknown word, or if nothing is filled in; `columns`
/// gives the row's for the message.
std::string fill_prompt_format(std::string_view format, const Placeholders& text_of_name,
                               const std::function<std::string()>& columns);

}  // namespace dpo
