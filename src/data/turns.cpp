// The text of a chat's first messages is not always the start of the whole chat's text: templates drop earlier
// reasoning, move the system prompt to the last question, or close the chat with an extra token. So a turn is found
// by putting a mark in the message before it, and comparing only what the template writes after that mark.

#include "src/data/turns.hpp"

#include <algorithm>
#include <cctype>

#include "kernels/errors.hpp"
#include "src/data/text.hpp"

namespace dpo {
namespace {

constexpr std::string_view kMark = "dpo0hpc0turn0mark";  // no trimming or escaping changes it

void mark(Json& message) {
  Json& content = message["content"];
  const bool has_parts = content.is_array() && !content_texts(message).empty();
  content = has_parts ? Json::array({Json{{"type", "text"}, {"text", kMark}}}) : Json(kMark);
}

std::string after_mark(const std::string& text) {
  const std::size_t at = text.rfind(kMark);
  return at == std::string::npos ? text : text.substr(at + kMark.size());
}

/// The length of the longest start of `text` that occurs in `within`.
std::size_t longest_start_in(std::string_view text, std::string_view within) {
  std::size_t found = 0;
  for (std::size_t missing = std::min(text.size(), within.size()) + 1; found + 1 < missing;) {
    const std::size_t middle = (found + missing) / 2;
    (contains(within, text.substr(0, middle)) ? found : missing) = middle;
  }
  return found;
}

/// The turn made of messages [first, last).
AssistantTurn find_turn(Messages chat, std::size_t first, std::size_t last, std::string_view text,
                        const RenderChat& render) {
  if (first > 0) mark(chat[first - 1]);
  const auto tail_up_to = [&](std::size_t count, bool add_generation_prompt) {
    if (count == 0) return std::string();
    return after_mark(render({chat.begin(), chat.begin() + static_cast<std::ptrdiff_t>(count)}, add_generation_prompt));
  };
  const std::string header = tail_up_to(first, true);
  const std::string rest = tail_up_to(chat.size(), false);
  const std::size_t written = character_start(rest, agreement(header, rest));
  if (!text.ends_with(std::string_view(rest).substr(written))) {
    throw InputError(
        "the chat template hides where the assistant's turns start. Set chat_template to another one, or set "
        "token_boundary: trl to score all that follows the prompt.");
  }
  const std::size_t begin = text.size() - (rest.size() - written);
  const std::size_t end =
      last == chat.size() ? text.size() : begin + longest_start_in(text.substr(begin), tail_up_to(last, false));
  return {first, std::string(text.substr(0, begin)) + header.substr(written), character_start(text, end)};
}

std::string without_spaces(std::string_view text) {
  std::string kept(text);
  std::erase_if(kept, [](unsigned char byte) { return std::isspace(byte) != 0; });
  return kept;
}

/// Templates also trim Unicode's wider set of spaces, so characters outside ASCII at either end prove nothing.
std::string_view without_wide_ends(std::string_view text) {
  const auto is_wide = [](unsigned char byte) { return byte >= 0x80; };
  const auto* first = std::find_if_not(text.begin(), text.end(), is_wide);
  if (first == text.end()) return text;
  return {first, std::find_if_not(text.rbegin(), text.rend(), is_wide).base()};
}

}  // namespace

std::vector<AssistantTurn> find_assistant_turns(const Messages& chat, std::size_t from, std::string_view text,
                                                const RenderChat& render) {
  std::vector<AssistantTurn> turns;
  for (std::size_t first = 0, last = 0; first < chat.size(); first = last + 1) {
    last = first;
    while (last < chat.size() && is_assistant(chat[last])) ++last;
    if (last > first && last > from) turns.push_back(find_turn(chat, first, last, text, render));
  }
  return turns;
}

bool is_fully_rendered(const Json& message, std::string_view text) {
  std::vector<std::string_view> parts = content_texts(message);
  const auto add_part = [&](const Json& object, const char* key) {
    const auto found = object.find(key);
    if (found != object.end() && found->is_string()) parts.emplace_back(found->get_ref<const std::string&>());
  };
  for (const char* key : {"reasoning_content", "reasoning", "thinking"}) add_part(message, key);
  if (message.contains("tool_calls")) {
    for (const Json& call : message["tool_calls"])
      add_part(call.contains("function") ? call["function"] : call, "name");
  }
  std::erase_if(parts, [&](std::string_view part) { return contains(text, part); });
  if (parts.empty()) return true;
  const std::string dense_text = without_spaces(text);
  return std::ranges::all_of(
      parts, [&](std::string_view part) { return contains(dense_text, without_wide_ends(without_spaces(part))); });
}

}  // namespace dpo
