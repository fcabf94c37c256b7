#pragma once

#include <ctime>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "io/json.hpp"

namespace dpo {

/// A Jinja chat template, parsed once, that renders as Transformers' `apply_chat_template` does. Copies are cheap.
/// io/chat/limits.hpp bounds the size of a template and the work of one rendering.
class ChatTemplate {
 public:
  /// `origin` names the place in messages. Throws InputError for a syntax error or an unsupported construct.
  ChatTemplate(std::string source, std::string origin);

  /// The template that AutoTokenizer finds in a model's folder, if any. Where the model has several,
  /// `with_tools` prefers the one named `tool_use` to `default`.
  static std::optional<ChatTemplate> of_model(const std::filesystem::path& folder, bool with_tools = false);

  /// The option `chat_template`: a file, Jinja text, or one of chatml, llama2, llama3, tulu and zephyr.
  static ChatTemplate named(const std::string& file_or_name);

  [[nodiscard]] const std::string& source() const;

  /// `variables` is an object: messages, add_generation_prompt, tools, bos_token, eos_token, ...
  /// As in Transformers, `tools` and `documents` are none when left out, and `add_generation_prompt` is false.
  /// `now` is the time that `strftime_now` formats, as UTC. Safe to call from several threads.
  /// Throws InputError, with the template's own `raise_exception` text where that is the cause.
  [[nodiscard]] std::string render(const Json& variables, std::time_t now) const;

 private:
  struct Parsed;
  std::shared_ptr<const Parsed> parsed_;
};

}  // namespace dpo
