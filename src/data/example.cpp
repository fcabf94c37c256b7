#include "src/data/example.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "io/json_lines.hpp"
#include "kernels/errors.hpp"
#include "src/data/text.hpp"

namespace dpo {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kMostMessages = 512;  // finding an answer's turns renders the chat once for each

/// The roles that chat templates know.
constexpr std::array kStandardRoles{"system"sv, "developer"sv, "user"sv, "assistant"sv, "tool"sv, "ipython"sv};
constexpr std::array kOtherRoles{"user"sv,         "human"sv,    "system"sv,  "developer"sv,  "tool"sv,
                                 "tool_results"sv, "function"sv, "ipython"sv, "observation"sv};
/// What other layouts call their prompt.
constexpr std::array kPromptColumns{"prompt"sv,   "prompts"sv,      "question"sv,     "instruction"sv,
                                    "input"sv,    "query"sv,        "context"sv,      "problem"sv,
                                    "messages"sv, "conversation"sv, "conversations"sv};
/// Arguments of apply_chat_template that a row may not set.
constexpr std::array kReservedVariables{"messages", "add_generation_prompt", "continue_final_message", "chat_template"};

/// `name` in lower case, without spaces.
std::string folded(std::string_view name) {
  std::string letters;
  for (const unsigned char letter : name) {
    if (std::isspace(letter) == 0) letters.push_back(static_cast<char>(std::tolower(letter)));
  }
  return letters;
}

bool is_among(const auto& names, std::string_view name) {
  return std::ranges::find(names, folded(name)) != names.end();
}

/// Null where `key` is missing, or `object` is no object.
const Json& field(const Json& object, const char* key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found != object.end() ? *found : kNull;
}

std::string_view text_of(const Json& value) { return value.get_ref<const std::string&>(); }

bool is_filled(const Json& value) { return value.is_string() ? !text_of(value).empty() : !value.empty(); }

std::string keys_of(const Json& object) {
  std::string keys;
  for (const auto& item : object.items()) keys += fmt::format("{}'{}'", keys.empty() ? "" : ", ", item.key());
  return keys.empty() ? "none" : printable(keys, 200);
}

const Json& text_or_messages(const Json& row, const char* column) {
  if (!row.contains(column)) {
    throw InputError(
        fmt::format("the row has no `{}` (its columns: {}). Name the columns `prompt` (which may be left "
                    "out), `chosen` and `rejected`.",
                    column, keys_of(row)));
  }
  const Json& value = row.at(column);
  if (value.is_string() || value.is_array()) return value;
  throw InputError(
      fmt::format("`{}` is a JSON {}. Make it a string or a list of messages.", column, value.type_name()));
}

std::string fault_in_message(const Json& message) {
  if (!message.is_object()) return fmt::format("is a JSON {}", message.type_name());
  if (!field(message, "role").is_string()) return fmt::format("has no string `role` (its keys: {})", keys_of(message));
  const Json& content = field(message, "content");
  if (content.is_null() && !is_filled(field(message, "tool_calls"))) {
    return fmt::format("has no `content` (its keys: {})", keys_of(message));
  }
  if (content.is_string() || content.is_null() ||
      !(is_assistant(message) || folded(text_of(message["role"])) == "user")) {
    return "";  // a tool may return any JSON
  }
  if (!content.is_array()) return fmt::format("has a JSON {} as its `content`", content.type_name());
  return content_texts(message).size() == content.size() ? "" : "has content that is not text";
}

/// The messages in a column. A string is one message of `role`.
Messages read_messages(const Json& value, std::string_view column, std::string_view role) {
  if (value.is_string()) return Messages(1, Json{{"role", role}, {"content", value}});
  if (value.size() > kMostMessages) {
    throw InputError(fmt::format("`{}` has more than {} messages. Shorten the chat.", column, kMostMessages));
  }
  Messages messages;
  for (const Json& message : value) {
    if (const std::string fault = fault_in_message(message); !fault.empty()) {
      throw InputError(fmt::format(R"(message {} of `{}` {}. Write it as {{"role": "{}", "content": "..."}}.)",
                                   messages.size() + 1, column, fault, role));
    }
    // A table's export gives each message every other one's keys, as null; templates test whether a key is there.
    Json& kept = messages.emplace_back(Json::object());
    for (const auto& item : message.items()) {
      if (!item.value().is_null() || item.key() == "content") kept[item.key()] = item.value();
    }
    if (is_among(kStandardRoles, text_of(kept["role"]))) kept["role"] = folded(text_of(kept["role"]));
  }
  return messages;
}

/// Key order aside.
bool same_message(const Json& first, const Json& second) {
  return first.size() == second.size() && std::ranges::all_of(first.items(), [&](const auto& item) {
           return item.value() == field(second, item.key().c_str());
         });
}

std::size_t shared_messages(const Messages& first, const Messages& second) {
  return std::ranges::mismatch(first, second, same_message).in1 - first.begin();
}

void drop_first_messages(ChatPair& pair, std::size_t count) {
  for (Messages* side : {&pair.chosen, &pair.rejected}) {
    side->erase(side->begin(), side->begin() + static_cast<std::ptrdiff_t>(count));
  }
}

Json read_tools(const Json& column) {
  if (!column.is_string()) return column;
  if (text_of(column).empty()) return nullptr;
  try {
    return parse_record(fmt::format(R"({{"tools": {}}})", text_of(column))).at("tools");
  } catch (const InputError&) {
    throw InputError("`tools` is a string that holds no valid JSON. Make it a list of JSON schemas.");
  }
}

Json read_variables(const Json& row) {
  Json variables = {{"tools", read_tools(field(row, "tools"))}};
  const Json& extra = field(row, "chat_template_kwargs");
  if (!extra.is_null() && !extra.is_object()) {
    throw InputError(fmt::format("`chat_template_kwargs` is a JSON {}. Make it an object.", extra.type_name()));
  }
  for (const char* name : kReservedVariables) {
    if (extra.contains(name)) {
      throw InputError(fmt::format("`chat_template_kwargs` sets `{}`, which the trainer decides. Remove it.", name));
    }
  }
  if (extra.is_object()) variables.update(extra);
  if (const Json& tools = variables["tools"]; !tools.is_null() && !tools.is_array()) {
    throw InputError(fmt::format("`tools` is a JSON {}. Make it a list of JSON schemas.", tools.type_name()));
  }
  return variables;
}

/// A prompt under another name would be left out, and the answers trained with no question.
void refuse_misnamed_prompt(const Json& row, std::string_view chosen) {
  for (const auto& item : row.items()) {
    const Json& value = item.value();
    if (!is_among(kPromptColumns, item.key()) || !is_filled(value)) continue;
    if (value.is_string() && contains(chosen, text_of(value))) continue;
    throw InputError(
        fmt::format("the row has no `prompt`, and its column '{}' is not read. Rename that column to "
                    "`prompt`, or remove it if `chosen` and `rejected` hold the prompt.",
                    printable(item.key(), 40)));
  }
}

/// TRL's extract_prompt: each side keeps a character at least, and a space before the parting goes to the answers.
PlainPair split_texts(std::string_view chosen, std::string_view rejected) {
  std::size_t shared = character_start(chosen, agreement(chosen, rejected));
  const bool one_ends = shared == std::min(chosen.size(), rejected.size());
  if (shared > 0 && (one_ends || chosen[shared - 1] == ' ')) shared = character_start(chosen, shared - 1);
  return {std::string(chosen.substr(0, shared)), std::string(chosen.substr(shared)),
          std::string(rejected.substr(shared))};
}

Example read_plain(const Json& row) {
  const std::string_view chosen = text_of(row["chosen"]);
  const std::string_view rejected = text_of(row["rejected"]);
  if (!row.contains("prompt")) {
    refuse_misnamed_prompt(row, chosen);
    return {split_texts(chosen, rejected), RowLayout::kWholeStrings};
  }
  const std::string_view prompt = text_of(text_or_messages(row, "prompt"));
  return {PlainPair{std::string(prompt), std::string(chosen), std::string(rejected)}, RowLayout::kStrings};
}

Messages read_answer(const Json& row, const char* column) {
  Messages answer = read_messages(row[column], column, "assistant");
  if (answer.empty()) throw InputError(fmt::format("`{}` is an empty list. Give it the assistant's message.", column));
  return answer;
}

Example read_chat(const Json& row) {
  ChatPair pair{{}, read_answer(row, "chosen"), read_answer(row, "rejected"), read_variables(row)};
  const bool answers_only = is_assistant(pair.chosen.front()) || is_assistant(pair.rejected.front());
  const bool has_prompt = !field(row, "prompt").is_null() && is_filled(text_or_messages(row, "prompt"));
  const std::size_t most_shared = std::min(pair.chosen.size(), pair.rejected.size()) - 1;  // each side keeps a message

  // A string beside whole chats, as in UltraFeedback, only repeats their question.
  if (has_prompt && (row["prompt"].is_array() || answers_only)) {
    pair.prompt = read_messages(row["prompt"], "prompt", "user");
    const std::size_t repeated =
        std::min({shared_messages(pair.prompt, pair.chosen), shared_messages(pair.prompt, pair.rejected), most_shared});
    Remarks remarks;
    if (repeated == pair.prompt.size()) {
      drop_first_messages(pair, repeated);
      remarks.add(Remark::kPromptRepeated);
    }
    return {std::move(pair), RowLayout::kMessages, remarks};
  }

  const std::size_t shared = std::min(shared_messages(pair.chosen, pair.rejected), most_shared);
  if (shared == 0 && answers_only) {
    throw InputError(
        fmt::format("the row has no prompt (its columns: {}). Put the question in `prompt`, or at the "
                    "start of both `chosen` and `rejected`.",
                    keys_of(row)));
  }
  pair.prompt.assign(pair.chosen.begin(), pair.chosen.begin() + static_cast<std::ptrdiff_t>(shared));
  drop_first_messages(pair, shared);
  return {std::move(pair), RowLayout::kWholeChats};
}

bool has_unknown_role(const Messages& messages) {
  return std::ranges::any_of(messages,
                             [](const Json& message) { return !is_among(kStandardRoles, text_of(message["role"])); });
}

bool prompt_holds(const PlainPair& pair, std::string_view text) { return contains(pair.prompt, text); }

bool prompt_holds(const ChatPair& pair, std::string_view text) {
  return std::ranges::any_of(pair.prompt, [&](const Json& message) {
    return std::ranges::any_of(content_texts(message), [&](std::string_view part) { return contains(part, text); });
  });
}

bool is_unread(const Json& column, const Example& example) {
  if (!column.is_string()) return is_filled(column);
  return is_filled(column) &&
         !std::visit([&](const auto& pair) { return prompt_holds(pair, text_of(column)); }, example.pair);
}

}  // namespace

bool is_assistant(const Json& message) { return !is_among(kOtherRoles, text_of(message["role"])); }

std::vector<std::string_view> content_texts(const Json& message) {
  const Json& content = field(message, "content");
  if (content.is_string()) return {text_of(content)};
  std::vector<std::string_view> texts;
  for (const Json& part : content) {
    if (const Json& text = field(part, "text"); text.is_string()) texts.push_back(text_of(text));
  }
  return texts;
}

Example read_example(const Json& row) {
  const Json& chosen = text_or_messages(row, "chosen");
  const Json& rejected = text_or_messages(row, "rejected");
  if (chosen.type() != rejected.type()) {
    throw InputError(fmt::format("`chosen` is a JSON {} and `rejected` a JSON {}. Write both the same way.",
                                 chosen.type_name(), rejected.type_name()));
  }
  Example example = chosen.is_array() || field(row, "prompt").is_array() ? read_chat(row) : read_plain(row);
  for (const char* column : {"system", "history"}) {
    example.remarks.add(Remark::kUnreadColumn, is_unread(field(row, column), example));
  }
  if (const auto* chat = std::get_if<ChatPair>(&example.pair)) {
    for (const Messages* part : {&chat->prompt, &chat->chosen, &chat->rejected}) {
      example.remarks.add(Remark::kUnknownRole, has_unknown_role(*part));
    }
  }
  return example;
}

}  // namespace dpo
