#include <algorithm>
#include <charconv>
#include <cmath>

#include "io/chat/builtins.hpp"
#include "io/chat/interpolation.hpp"
#include "io/chat/operators.hpp"
#include "io/chat/printing.hpp"
#include "io/chat/template_error.hpp"
#include "io/chat/text.hpp"

namespace dpo::jinja {
namespace {

Value string(const Call& call) {
  return call.subject.is_text() ? call.subject : Value(to_text(call.space, call.subject));
}

/// Many filters are a string's method, on any value's text.
Value via_method(const Call& call, std::string_view method, Values arguments) {
  const Value text = string(call);
  call.space.spend_on(text.as_text());
  return find_string_method(method)({call.space, text, arguments, {}});
}

Value trim(const Call& call) {
  return via_method(call, "strip", std::array{call.bind("chars")[0].value_or(Value(None{}))});
}

Value center(const Call& call) {
  return via_method(call, "center", std::array{call.bind("width")[0].value_or(Value::integer(80))});
}

Value replace(const Call& call) {
  const auto [old_part, new_part, count] = call.bind("old", "new", "count");
  return via_method(call, "replace",
                    std::array{Value(to_text(call.space, required(old_part))),
                               Value(to_text(call.space, required(new_part))), count.value_or(Value(None{}))});
}

/// Unlike the method, starts a word only after white space, a hyphen or an opening bracket.
Value title_words(const Call& call) {
  std::string_view text = to_text(call.space, call.subject);
  call.space.spend(text.size());
  const auto is_gap = [](char32_t point) {
    return is_space(point) || std::u32string_view(U"-({[<").find(point) != std::u32string_view::npos;
  };
  std::string result;
  while (!text.empty()) {
    std::string_view rest = text;
    while (!rest.empty() && !is_gap(pop_front(rest))) continue;
    const std::string_view word = text.substr(0, text.size() - rest.size());
    const size_t initial = offset_of_point(word, 1);
    result += upper(word.substr(0, initial)) + lower(word.substr(initial));
    text = rest;
  }
  return make_text(call.space, result);
}

Value wordcount(const Call& call) {
  std::string_view text = to_text(call.space, call.subject);
  call.space.spend(text.size());
  int64_t words = 0;
  for (bool in_word = false; !text.empty();) {
    const char32_t point = pop_front(text);
    const bool was_in_word = std::exchange(in_word, point == '_' || is_alphanumeric(point));
    if (in_word && !was_in_word) ++words;
  }
  return Value(words);
}

std::string indentation(Workspace& space, const Value& width) {
  std::string text;
  space.append_repeated(text, width.is_text() ? width.as_text() : " ", width.is_text() ? 1 : width.as_integer());
  return text;
}

Value indent(const Call& call) {
  const auto [width, first, blank] = call.bind("width", "first", "blank");
  const std::string margin = indentation(call.space, width.value_or(Value::integer(4)));
  const std::vector<std::string_view> lines = split_lines(call.space.join(call.subject.as_text(), "\n"), false);
  std::string text;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) text += '\n';
    if (i == 0 ? flag(first) : flag(blank) || !lines[i].empty()) call.space.append(text, margin);
    call.space.append(text, lines[i]);
  }
  return make_text(call.space, text);
}

Value truncate(const Call& call) {
  const auto [most, kill_words, ending, leeway] = call.bind("length", "killwords", "end", "leeway");
  const Value end = ending.value_or(Value::view("..."));
  const int64_t size = integer_or(most, 255);
  const auto end_size = static_cast<int64_t>(length(call.space, end));
  if (size < end_size) fail("truncate is given a length below that of its ending");
  if (static_cast<int64_t>(length(call.space, call.subject)) - size <= integer_or(leeway, 5)) return call.subject;
  std::string_view text = call.subject.as_text();
  text = text.substr(0, offset_of_point(text, static_cast<size_t>(size - end_size)));
  return Value(call.space.join(flag(kill_words) ? text : text.substr(0, text.rfind(' ')), end.as_text()));
}

Value format(const Call& call) {
  return percent_format(call.space, to_text(call.space, call.subject),
                        call.keywords.empty() ? make_sequence(call.space, Sequence::Kind::kTuple, call.positional)
                                              : make_mapping(call.space, call.keywords));
}

Value safe(const Call& call) { return Value(Markup{to_text(call.space, call.subject)}); }

Value escape(const Call& call) {
  if (call.subject.is<Markup>()) return call.subject;
  return Value(Markup{call.space.keep(html_escape(to_text(call.space, call.subject)))});
}

/// Transformers' own filter: `json.dumps`, with no escapes for HTML or beyond ASCII.
Value tojson(const Call& call) {
  const auto [ensure_ascii, width, separators, sort_keys] =
      call.bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ensure_ascii = flag(ensure_ascii), .sort_keys = flag(sort_keys)};
  if (given(width)) {
    style.indent = indentation(call.space, *width);
    style.item_separator = ",";
  }
  if (given(separators)) {
    const Values pair = iterate(call.space, *separators);
    if (pair.size() != 2) separators->fail_as("a pair of separators");
    style.item_separator = pair[0].as_text();
    style.key_separator = pair[1].as_text();
  }
  return Value(to_json(call.space, call.subject, style));
}

Value with_default(const Call& call) {
  const auto [fallback, when_false] = call.bind("default_value", "boolean");
  const bool missing = flag(when_false) ? !call.subject.truthy() : call.subject.is<Undefined>();
  return missing ? fallback.value_or(Value::view("")) : call.subject;
}

template <class Number, class... Base>
std::optional<Number> parse_number(Workspace& space, std::string_view text, Base... base) {
  space.spend_on(text);
  text = strip(text, Side::kBoth);
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base...);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

std::optional<double> float_of(const Call& call) {
  call.subject.require_defined();
  if (call.subject.is_text()) return parse_number<double>(call.space, call.subject.as_text());
  return call.subject.is_number() ? std::optional(call.subject.as_number()) : std::nullopt;
}

Value to_float(const Call& call) {
  const std::optional<double> number = float_of(call);
  return number ? Value(*number) : call.bind("default")[0].value_or(Value(0.0));
}

Value to_integer(const Call& call) {
  const auto [fallback, radix] = call.bind("default", "base");
  if (call.subject.is_integer()) return Value(call.subject.as_integer());
  if (const int64_t base = integer_or(radix, 10); call.subject.is_text() && base >= 2 && base <= 36) {
    if (const auto whole = parse_number<int64_t>(call.space, call.subject.as_text(), static_cast<int>(base))) {
      return Value(*whole);
    }
  }
  const std::optional<double> number = float_of(call);
  if (!number || !std::isfinite(*number)) return fallback.value_or(Value::integer(0));
  if (std::abs(*number) >= 0x1p63) fail("an integer passes the limit of 64 bits");
  return Value(static_cast<int64_t>(*number));
}

Value absolute(const Call& call) {
  return std::signbit(call.subject.as_number()) ? negate(call.space, call.subject) : call.subject;
}

Value rounded(const Call& call) {
  constexpr int64_t kMostDigits = 300;
  const auto [precision, how] = call.bind("precision", "method");
  const int64_t digits = std::clamp(integer_or(precision, 0), -kMostDigits, kMostDigits);
  const std::string_view method = how ? how->as_text() : "common";
  const double number = call.subject.as_number();
  const double scale = std::pow(10.0, static_cast<double>(digits));
  if (method == "ceil") return Value(std::ceil(number * scale) / scale + 0.0);
  if (method == "floor") return Value(std::floor(number * scale) / scale + 0.0);
  if (method != "common" || digits < 0) fail("rounding by '{}' to {} digits is not supported", method, digits);
  if (!call.subject.is<double>()) return call.subject;
  // Python rounds the exact decimal expansion, as printing does.
  return Value(parse_number<double>(call.space, fmt::format("{:.{}f}", number, digits)).value_or(number));
}

constexpr auto kFilters = std::to_array<Builtin>({
    {"abs", absolute},
    {"capitalize", [](const Call& call) { return via_method(call, "capitalize", {}); }},
    {"center", center},
    {"d", with_default},
    {"default", with_default},
    {"e", escape},
    {"escape", escape},
    {"float", to_float},
    {"format", format},
    {"indent", indent},
    {"int", to_integer},
    {"lower", [](const Call& call) { return via_method(call, "lower", {}); }},
    {"replace", replace},
    {"round", rounded},
    {"safe", safe},
    {"string", string},
    {"title", title_words},
    {"tojson", tojson},
    {"trim", trim},
    {"truncate", truncate},
    {"upper", [](const Call& call) { return via_method(call, "upper", {}); }},
    {"wordcount", wordcount},
});

}  // namespace

Function find_filter(std::string_view name) {
  const Function filter = find_builtin(kFilters, name);
  return filter != nullptr ? filter : find_sequence_filter(name);
}

}  // namespace dpo::jinja
