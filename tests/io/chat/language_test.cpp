#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "io/chat/chat_template.hpp"
#include "tests/support/files.hpp"
#include "tests/support/refusal.hpp"

namespace dpo {
namespace {

std::string render(const std::string& source, const Json& variables = Json::object()) {
  constexpr std::time_t kMarch5th2024 = 1709647629;
  return ChatTemplate(source, "t.jinja").render(variables, kMarch5th2024);
}

std::string repeated(const std::string& text, int times) {
  std::string result;
  for (int i = 0; i < times; ++i) result += text;
  return result;
}

struct Refused {
  std::string source;
  std::string cause;
  int line = 1;
};

void expect_refused(const std::vector<Refused>& cases) {
  for (const Refused& entry : cases) {
    const std::string message = test::refusal([&] { render(entry.source); });
    SCOPED_TRACE(entry.source.substr(0, 200) + "\n" + message);
    EXPECT_TRUE(message.starts_with("t.jinja:" + std::to_string(entry.line) + ": "));
    EXPECT_NE(message.find(entry.cause), std::string::npos);
    EXPECT_TRUE(message.ends_with("the option chat_template."));
  }
}

TEST(ChatLanguage, RendersAndFailsAsTransformersDoes) {
  const Json file = read_json_object(test::source_dir() / "tests/io/chat/language_cases.json");
  for (const auto& topic : file["topics"].items()) {
    for (const Json& entry : topic.value()) {
      SCOPED_TRACE(topic.key() + ": " + entry[0].get<std::string>());
      Json text;
      const std::string message = test::refusal([&] { text = render(entry[0], file["variables"]); });
      EXPECT_EQ(text.dump(), entry[1].dump()) << message;
    }
  }
}

TEST(ChatLanguage, FormatsTheTimeThatItIsGiven) {
  EXPECT_EQ(render("{{ strftime_now('%d %b %Y, %-d %B %H:%M:%S.%f%z %%z') }}"),
            "05 Mar 2024, 5 March 14:07:09.000000 %z");
}

TEST(ChatLanguage, RefusesUnsupportedConstructsByName) {
  expect_refused({
      {"a\n{% include 'b' %}", "the tag 'include' is not supported", 2},
      {"{% for a in [] recursive %}{% endfor %}", "'recursive'"},
      {"{# a\r\nb #}\r\n{{ 1 | urlize }}", "the filter 'urlize' is not supported", 3},
      {"{% if true %}\n{{ [] | groupby('a') }}{% endif %}", "the filter 'groupby' is not supported", 2},
      {"{{ 1 is prime }}", "the test 'prime' is not supported"},
      {"{{ [1] | map('urlize') | list }}", "the filter 'urlize' is not supported"},
      {"\n\n{{ 'a'.swapcase() }}", "the method 'swapcase' is not supported on a string", 3},
      {"{{ lipsum() }}", "the function 'lipsum' is not supported"},
      {"{{ '{:>9}'.format('a') }}", "the format '>9' is not supported"},
      {"{{ [1] | select }}", "printing a generator is not supported"},
  });
}

TEST(ChatLanguage, NamesTheLineOfAFault) {
  expect_refused({
      {"\n{% if true %}\na\n", "no 'endif'", 2},
      {"{% if true %}\n{% endfor %}", "'endfor' does not belong", 2},
      {"\n{{ 1\n", "never closed", 2},
      {"{{ 'a }}\n\n", "a string is never closed"},
      {"{# a", "a comment is never closed"},
      {"{% raw %}a", "'endraw'"},
      {"{{ 1 + }}", "expected a value and found '}}'"},
      {"{{ a ? b }}", "'?'"},
      {"{{ '\\ud800' }}", "names no character"},
      {"{% break %}", "outside a loop"},
      {"a\n\xff", "not UTF-8", 2},
      {"{% macro f() %}\n{{ 'a'\n + nothing }}{% endmacro %}\n{{ f() }}", "'nothing' is undefined", 3},
      {"\n{{ raise_exception('No ' ~ 'system turn') }}", "refuses the conversation: \"No system turn\"", 2},
  });
}

TEST(ChatLanguage, StopsAtItsLimits) {
  const std::string grow = "{% set ns = namespace(a=[1], s='ab') %}{% for i in range(2000) %}";
  expect_refused({
      {std::string(2'000'000, 'a'), "limit of 1 MiB"},
      {"{{ " + repeated("(", 5000) + " }}", "limit of 200 levels"},
      {"{{ " + repeated("not ", 5000) + "1 }}", "limit of 200 levels"},
      {"{{ 1" + repeated(" + 1", 5000) + " }}", "limit of 200 levels"},
      {repeated("{% if 1 %}", 5000), "limit of 200 levels"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "limit of 1000 levels"},
      {grow + "{% set ns.a = [ns.a] %}{% endfor %}{{ ns.a | tojson }}", "limit of 1000 levels"},
      {grow + "{% set ns.s = ns.s + ns.s %}{% endfor %}", "limit of 64 MiB"},
      {"{{ 'a' * 10 ** 18 }}", "limit of 64 MiB"},
      {"{{ [1] * 30000000 }}", "limit of 512 MiB"},
      {"{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "limit of 50000000 steps"},
      {"{{ range(10 ** 12) | length }}", "limit of 100000 items"},
      {"{{ 2 ** 64 }}", "limit of 64 bits"},
  });
}

TEST(ChatLanguage, GathersALongConversationWithinItsLimits) {
  const Json variables = {{"messages", std::vector<std::string>(20'000, std::string(500, 'a'))}};
  EXPECT_EQ(render("{% set ns = namespace(text='', seen=[]) %}{% for turn in messages %}"
                   "{% set ns.text = ns.text ~ turn ~ '.' %}{% set ns.seen = ns.seen + [turn] %}{% endfor %}"
                   "{{ ns.text | length }} {{ ns.seen | length }}",
                   variables),
            "10020000 20000");
}

}  // namespace
}  // namespace dpo
