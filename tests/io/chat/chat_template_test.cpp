#include "io/chat/chat_template.hpp"

#include <gtest/gtest.h>

#include <future>
#include <nlohmann/json.hpp>

#include "tests/support/files.hpp"
#include "tests/support/refusal.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

Json short_chat() {
  return Json::parse(R"({"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": true, "messages": [
      {"role": "system", "content": "S"}, {"role": "user", "content": "Q"}, {"role": "assistant", "content": " A"}]})");
}

std::string text_of(const std::optional<ChatTemplate>& chat) { return chat ? chat->render(short_chat(), 0) : "none"; }

bool holds(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

/// With `same_errors`, a refusal must carry the text that the file's own template raises.
void expect_cases(const ChatTemplate& chat, const Json& file, bool same_errors) {
  for (const Json& entry : file["cases"]) {
    SCOPED_TRACE(file["name"].get<std::string>() + ": " + entry["name"].get<std::string>());
    Json variables = entry["kwargs"];
    for (const char* key : {"bos_token", "eos_token"}) {
      if (!file[key].is_null()) variables[key] = file[key];
    }
    for (const char* key : {"messages", "tools", "add_generation_prompt"}) variables[key] = entry[key];
    if (entry.contains("expected")) {
      EXPECT_EQ(chat.render(variables, 0), entry["expected"].get<std::string>());
      continue;
    }
    const std::string error = entry["error"];
    const std::string message = test::refusal([&] { return chat.render(variables, 0); });
    EXPECT_TRUE(holds(message, same_errors ? error.substr(error.find(": ") + 2) : "refuses")) << message;
  }
}

TEST(ChatTemplate, RendersPublishedTemplates) {
  const fs::path folder = test::public_dir() / "chat-templates";
  if (!fs::exists(folder)) GTEST_SKIP() << "needs " << folder;
  int templates = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const Json file = read_json_object(entry.path());
    if (!file.contains("cases")) continue;
    expect_cases(ChatTemplate(file["chat_template"], entry.path()), file, true);
    ++templates;
  }
  EXPECT_GT(templates, 0);
}

TEST(ChatTemplate, BuiltInsMatchThePublishedTemplates) {
  const fs::path folder = test::public_dir() / "chat-templates";
  if (!fs::exists(folder)) GTEST_SKIP() << "needs " << folder;
  for (const auto& [name, file] : {std::pair{"llama2", "llama-2.json"},
                                   {"llama3", "llama-3.json"},
                                   {"tulu", "tulu-3.json"},
                                   {"zephyr", "zephyr.json"}}) {
    expect_cases(ChatTemplate::named(name), read_json_object(folder / file), false);
  }
}

TEST(ChatTemplate, BuiltInsWriteTheirFormats) {
  const std::vector<std::pair<std::string, std::string>> formats = {
      {"chatml",
       "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n A<|im_end|>\n"
       "<|im_start|>assistant\n"},
      {"llama2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] A </s>"},
      {"llama3",
       "<s><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|><|start_header_id|>user<|end_header_id|>\n\n"
       "Q<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>"
       "<|start_header_id|>assistant<|end_header_id|>\n\n"},
      {"tulu", "<|system|>\nS\n<|user|>\nQ\n<|assistant|>\n A</s><|assistant|>\n"},
      {"zephyr", "<|system|>\nS</s>\n<|user|>\nQ</s>\n<|assistant|>\n A</s>\n<|assistant|>\n"},
  };
  for (const auto& [name, text] : formats) EXPECT_EQ(text_of(ChatTemplate::named(name)), text);
}

TEST(ChatTemplate, RendersTheGoldenModels) {
  const std::vector<std::pair<std::string, std::string>> models = {
      {"llama",
       "<s><|role|>system<|body|>\n\nS</s><|role|>user<|body|>\n\nQ</s><|role|>assistant<|body|>\n\nA</s>"
       "<|role|>assistant<|body|>\n\n"},
      {"llama2", "<s>[Q] (S)\nQ [A] A </s>"},
      {"mistral", "<s>Note: S\nQ: Q\nA:  A</s>A:"},
      {"qwen2", text_of(ChatTemplate::named("chatml"))},
      {"qwen3",
       "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
       "<think>\n\n</think>\n\n A<|im_end|>\n<|im_start|>assistant\n"},
  };
  for (const auto& [name, text] : models) {
    EXPECT_EQ(text_of(ChatTemplate::of_model(test::golden_dir() / "models" / name)), text);
  }
}

TEST(ChatTemplate, FindsAModelsTemplateAsAutoTokenizerDoes) {
  const test::Scratch model;
  const auto expect_found = [&](const std::string& plain, const std::string& with_tools) {
    EXPECT_EQ(text_of(ChatTemplate::of_model(model.path())), plain);
    EXPECT_EQ(text_of(ChatTemplate::of_model(model.path(), true)), with_tools);
  };
  expect_found("none", "none");
  model.write("tokenizer_config.json", R"({"chat_template": null})");
  expect_found("none", "none");
  model.write("tokenizer_config.json", R"({"chat_template": "one"})");
  expect_found("one", "one");
  model.write(
      "tokenizer_config.json",
      R"({"chat_template": [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]})");
  expect_found("plain", "tools");
  model.write("chat_template.jinja", "file\n");
  expect_found("file", "file");
  fs::create_directory(model / "additional_chat_templates");
  model.write("additional_chat_templates/tool_use.jinja", "tool file");
  expect_found("file", "tool file");
}

TEST(ChatTemplate, RefusesAModelWhoseTemplatesAreUnusable) {
  const test::Scratch model;
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"3", "tokenizer_config.json: 'chat_template' is neither"},
      {R"([{"name": "default"}])", "tokenizer_config.json: 'chat_template' is neither"},
      {R"([{"name": "rag", "template": "a"}])", "is named 'default'"},
      {R"("a\n{{")", "tokenizer_config.json (chat_template):2: "},
  };
  for (const auto& [stored, cause] : cases) {
    model.write("tokenizer_config.json", R"({"chat_template": )" + stored + "}");
    const std::string message = test::refusal([&] { ChatTemplate::of_model(model.path()); });
    EXPECT_TRUE(holds(message, cause)) << message;
  }
}

TEST(ChatTemplate, ReadsAFileAsEditorsSaveIt) {
  const test::Scratch folder;
  const fs::path file =
      folder.write("t.jinja", "\uFEFF{% for turn in messages %}\r\n{{ turn.content }}\r\n{% endfor %}\r\n");
  EXPECT_EQ(text_of(ChatTemplate::named(file)), "S\nQ\n A\n");
}

TEST(ChatTemplate, ListsTheBuiltInsForAnUnknownName) {
  EXPECT_TRUE(holds(test::refusal([] { ChatTemplate::named("alpaca"); }), "chatml, llama2, llama3, tulu, zephyr"));
}

TEST(ChatTemplate, RendersOnSeveralThreadsAtOnce) {
  const ChatTemplate chat(
      "{% set ns = namespace(sum=0) %}{% for i in range(n) %}{% set ns.sum = ns.sum + n %}{% endfor %}{{ ns.sum }}",
      "t");
  const auto count_right = [&](int n) {
    int right = 0;
    for (int i = 0; i < 200; ++i) right += chat.render({{"n", n}}, 0) == std::to_string(n * n) ? 1 : 0;
    return right;
  };
  std::vector<std::future<int>> results;
  for (const int n : {300, 301, 302, 303}) results.push_back(std::async(std::launch::async, count_right, n));
  for (std::future<int>& result : results) EXPECT_EQ(result.get(), 200);
}

}  // namespace
}  // namespace dpo
