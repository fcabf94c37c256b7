#include "src/data/messages.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "io/tables/table.hpp"
#include "kernels/errors.hpp"
#include "src/data/text.hpp"

namespace dpo {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kMostMessages = 512;  // finding an answer's turns renders the chat once for each

constexpr std::array kUsualRoles{"system"sv, "developer"sv, "user"sv, "assistant"sv, "tool"sv, "ipython"sv};
constexpr std::array kOtherRoles{"user"sv,         "human"sv,    "system"sv,  "developer"sv,  "tool"sv,
                                 "tool_results"sv, "function"sv, "ipython"sv, "observation"sv};

struct Speaker {
  const char* tag;  ///< the key of dataset_info.json that renames it
  std::string_view name;
  std::string_view role;
};
constexpr std::string_view kCall = "function_call";
constexpr std::array kSpeakers{
    Speaker{"user_tag", "human", "user"},      Speaker{"assistant_tag", "gpt", "assistant"},
    Speaker{"system_tag", "system", "system"}, Speaker{"observation_tag", "observation", "tool"},
    Speaker{"function_tag", kCall, kCall},     Speaker{"", "bot", "assistant"},
    Speaker{"", "chatgpt", "assistant"},       Speaker{"", "model", "assistant"},
};

bool is_among(const auto& roles, std::string_view role) {
  const std::string wanted = folded(role);
  return std::ranges::any_of(roles, [&](std::string_view known) { return folded(known) == wanted; });
}

std::string tag(const RowSchema& schema, const char* name, std::string_view usual) {
  const auto found = schema.tags.find(name);
  return found != schema.tags.end() ? found->second : std::string(usual);
}

/// Adds the calls in `text`: one object with `name` and `arguments`, or a list of them.
void add_calls(Json& message, const Json& text) {
  const Json parsed = unquoted(text, kCall);
  for (const Json& call : parsed.is_array() ? parsed : Json::array({parsed})) {
    if (!field(call, "name").is_string()) {
      throw InputError(R"(a tool call has no name. Write it as {"name": "...", "arguments": {...}}.)");
    }
    message["tool_calls"].push_back(Json{{"type", "function"}, {"function", call}});
  }
}

/// ShareGPT's {"from": "human", "value": "..."}.
Json from_sharegpt(const Json& turn, const RowSchema& schema) {
  const Json& speaker = field(turn, tag(schema, "role_tag", "from"));
  if (!speaker.is_string() || (schema.tags.empty() && field(turn, "role").is_string())) return turn;
  const auto* known = std::ranges::find_if(kSpeakers, [&](const Speaker& candidate) {
    return folded(tag(schema, candidate.tag, candidate.name)) == folded(text_of(speaker));
  });
  const std::string content_key = tag(schema, "content_tag", "value");
  if (field(turn, content_key).is_null() && field(turn, "content").is_null() && !turn.contains("tool_calls")) {
    throw InputError(
        fmt::format("a turn of '{}' has no `{}`. Give it its text.", printable(text_of(speaker), 40), content_key));
  }
  Json message{{"role", known != kSpeakers.end() ? known->role : text_of(speaker)},
               {"content", field(turn, turn.contains(content_key) ? content_key : "content")}};
  if (turn.contains("tool_calls")) message["tool_calls"] = turn["tool_calls"];
  if (text_of(message["role"]) != kCall) return message;
  Json call{{"role", "assistant"}, {"content", ""}};
  add_calls(call, message["content"]);
  return call;
}

/// LLaMA-Factory v1 writes content as [{"type": "text", "value": "..."}].
Json from_typed_values(const Json& turn) {
  const Json& parts = field(turn, "content");
  const auto is_known = [](const Json& part) {
    const Json& type = field(part, "type");
    return field(part, "value").is_string() && (type == "text" || type == "reasoning" || type == "tool_call");
  };
  if (!parts.is_array() || parts.empty() || !std::all_of(parts.begin(), parts.end(), is_known)) return turn;
  Json message{{"role", field(turn, "role")}, {"content", ""}};
  for (const Json& part : parts) {
    if (part["type"] == "tool_call") {
      add_calls(message, part["value"]);
      continue;
    }
    Json& text = message[part["type"] == "text" ? "content" : "reasoning_content"];
    if (text.is_null()) text = "";
    text.get_ref<std::string&>() += text_of(part["value"]);
  }
  return message;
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

void check_length(std::size_t messages, std::string_view column) {
  if (messages <= kMostMessages) return;
  throw InputError(fmt::format("`{}` has more than {} messages. Shorten the chat.", column, kMostMessages));
}

}  // namespace

const Json& field(const Json& object, const std::string& key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found != object.end() ? *found : kNull;
}

std::string keys_of(const Json& object) {
  std::string keys;
  for (const auto& item : object.items()) keys += fmt::format("{}'{}'", keys.empty() ? "" : ", ", item.key());
  return keys.empty() ? "none" : printable(keys, 400);
}

Json unquoted(const Json& value, std::string_view column) {
  if (!value.is_string()) return value;
  if (text_of(value).empty()) return nullptr;
  try {
    return parse_record(fmt::format(R"({{"value": {}}})", text_of(value))).at("value");
  } catch (const InputError&) {
    throw InputError(
        fmt::format("`{}` is a string that holds no valid JSON. Write it as a JSON list or object.", column));
  }
}

Messages read_messages(const Json& value, std::string_view column, std::string_view role, const RowSchema& schema) {
  if (value.is_string()) return Messages(1, Json{{"role", role}, {"content", value}});
  if (value.is_object()) return read_messages(Json::array({value}), column, role, schema);
  check_length(value.size(), column);
  Messages messages;
  for (const Json& turn : value) {
    Json message = from_typed_values(from_sharegpt(turn, schema));
    if (const std::string fault = fault_in_message(message); !fault.empty()) {
      throw InputError(fmt::format(R"(message {} of `{}` {}. Write it as {{"role": "{}", "content": "..."}}.)",
                                   messages.size() + 1, column, fault, role));
    }
    // A table's export gives each message every other one's keys, as null; templates test whether a key is there.
    Json& kept = messages.emplace_back(Json::object());
    for (const auto& item : message.items()) {
      if (!item.value().is_null() || item.key() == "content") kept[item.key()] = std::move(item.value());
    }
    if (has_usual_role(kept)) kept["role"] = folded(text_of(kept["role"]));
  }
  return messages;
}

Messages read_history(const Json& value, std::string_view column, const RowSchema& schema) {
  const Json history = unquoted(value, column);
  if (history.empty()) return {};
  if (history.is_array() && history.front().is_object()) return read_messages(history, column, "user", schema);
  check_length(2 * history.size(), column);
  Messages messages;
  for (const Json& round : history) {
    if (!round.is_array() || round.size() != 2 || !round[0].is_string() || !round[1].is_string()) {
      throw InputError(
          fmt::format(R"(`{}` is not a list of earlier turns. Write it as [["question", "answer"]].)", column));
    }
    messages.push_back(Json{{"role", "user"}, {"content", round[0]}});
    messages.push_back(Json{{"role", "assistant"}, {"content", round[1]}});
  }
  return messages;
}

Messages read_dialogue(std::string_view text) {
  constexpr std::string_view kHuman = "\n\nHuman:";
  constexpr std::string_view kAssistant = "\n\nAssistant:";
  Messages messages;
  if (!text.starts_with(kHuman)) return messages;
  for (bool asks = true; !text.empty(); asks = !asks) {
    text.remove_prefix((asks ? kHuman : kAssistant).size());
    if (text.starts_with(' ')) text.remove_prefix(1);
    const std::string_view turn = text.substr(0, text.find(asks ? kAssistant : kHuman));
    text.remove_prefix(turn.size());
    messages.push_back(Json{{"role", asks ? "user" : "assistant"}, {"content", turn}});
    check_length(messages.size(), "chosen");
  }
  return messages;
}

void parse_call_arguments(Messages& messages) {
  for (Json& message : messages) {
    if (!field(message, "tool_calls").is_array()) continue;
    for (Json& call : message["tool_calls"]) {
      const Json& arguments = field(field(call, "function"), "arguments");
      // A rejected answer may well be a call whose arguments are broken.
      if (!arguments.is_string() || !Json::accept(text_of(arguments))) continue;
      call["function"]["arguments"] = unquoted(arguments, "arguments");
    }
  }
}

bool is_assistant(const Json& message) {
  const Json& role = field(message, field(message, "role").is_string() ? "role" : "from");
  return !role.is_string() || !is_among(kOtherRoles, text_of(role));
}

bool has_usual_role(const Json& message) { return is_among(kUsualRoles, text_of(message["role"])); }

std::vector<std::string_view> content_texts(const Json& message) {
  const Json& content = field(message, "content");
  if (content.is_string()) return {text_of(content)};
  std::vector<std::string_view> texts;
  for (const Json& part : content) {
    if (const Json& text = field(part, "text"); text.is_string()) texts.push_back(text_of(text));
  }
  return texts;
}

}  // namespace dpo
