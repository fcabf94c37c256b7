#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <variant>
#include <vector>

#include "io/json.hpp"
#include "src/data/remarks.hpp"
#include "src/data/row_layout.hpp"

namespace dpo {

struct PlainPair {
  std::string prompt;
  std::string chosen;
  std::string rejected;
};

/// Objects, each with a string `role`.
using Messages = std::vector<Json>;

struct ChatPair {
  Messages prompt;  ///< empty only if the two sides start with different messages of the user or the system
  Messages chosen;  ///< never empty
  Messages rejected;
  Json variables;  ///< for the chat template: `tools` (or null), and the row's `chat_template_kwargs`
};

/// A preference pair as text, whatever columns it came from.
struct Example {
  std::variant<PlainPair, ChatPair> pair;
  RowLayout layout = RowLayout::kStrings;
  Remarks remarks;
};

/// Reads a row in one of TRL's layouts. An InputError gives the cause and the remedy, not the place.
Example read_example(const Json& row);

/// False for the turns of users, tools and the system.
bool is_assistant(const Json& message);

/// The texts in a message's `content`: a string, or a list of parts.
std::vector<std::string_view> content_texts(const Json& message);

}  // namespace dpo
