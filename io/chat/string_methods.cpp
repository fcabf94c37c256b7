#include <algorithm>

#include "io/chat/access.hpp"
#include "io/chat/builtins.hpp"
#include "io/chat/interpolation.hpp"
#include "io/chat/template_error.hpp"
#include "io/chat/text.hpp"

namespace dpo::jinja {
namespace {

constexpr size_t kMissing = std::string_view::npos;

template <std::string (*convert)(std::string_view)>
Value recased(const Call& call) {
  call.space.spend(call.subject.as_text().size());
  return make_text(call.space, convert(call.subject.as_text()));
}

template <bool (*holds)(char32_t)>
Value all_points(const Call& call) {
  for (std::string_view rest = call.subject.as_text(); !rest.empty();) {
    if (!holds(pop_front(rest))) return Value(false);
  }
  return Value(call.subject.truthy());
}

template <std::string (*same)(std::string_view), std::string (*other)(std::string_view)>
Value has_case(const Call& call) {
  const std::string_view text = call.subject.as_text();
  call.space.spend(2 * text.size());
  return Value(same(text) == text && other(text) != text);
}

template <Side side>
Value stripped(const Call& call) {
  const auto [points] = call.bind("chars");
  if (given(points)) call.space.spend(points->as_text().size());
  const std::string_view text =
      strip(call.subject.as_text(), side, given(points) ? std::optional(points->as_text()) : std::nullopt);
  return call.subject.is<Markup>() ? Value(Markup{text}) : Value(text);
}

/// The arguments (part, start, end) of a search: what to look for, and the stretch of the subject to look in.
struct Search {
  Value wanted;
  std::string_view window;
};

Search search_of(const Call& call) {
  const auto [wanted, start, end] = call.bind("sub", "start", "end");
  if (!start && !end) return {required(wanted), call.subject.as_text()};
  const Value none(None{});
  return {required(wanted),
          get_slice(call.space, call.subject, start.value_or(none), end.value_or(none), none).as_text()};
}

/// Searches the reversed texts, because `rfind` takes quadratic time on repetitive text.
size_t find_last(std::string_view text, std::string_view part) {
  if (part.size() > text.size()) return kMissing;
  const size_t from_end = find_bytes(std::string(text.rbegin(), text.rend()), std::string(part.rbegin(), part.rend()));
  return from_end == kMissing ? kMissing : text.size() - from_end - part.size();
}

size_t find_from(Side side, std::string_view text, std::string_view part) {
  return side == Side::kLeft ? find_bytes(text, part) : find_last(text, part);
}

template <Side side>
Value has_affix(const Call& call) {
  const Search search = search_of(call);
  const Values affixes = search.wanted.is<Sequence*>() ? iterate(call.space, search.wanted) : Values(&search.wanted, 1);
  return Value(std::any_of(affixes.begin(), affixes.end(), [&](const Value& affix) {
    call.space.spend_on(affix.as_text());
    return side == Side::kLeft ? search.window.starts_with(affix.as_text()) : search.window.ends_with(affix.as_text());
  }));
}

template <Side side>
Value without_affix(const Call& call) {
  const std::string_view affix = call.only("affix").as_text();
  std::string_view text = call.subject.as_text();
  if (side == Side::kLeft && text.starts_with(affix)) text.remove_prefix(affix.size());
  if (side == Side::kRight && text.ends_with(affix)) text.remove_suffix(affix.size());
  return Value(text);
}

template <Side side>
Value position(const Call& call) {
  const Search search = search_of(call);
  const size_t found = find_from(side, search.window, search.wanted.as_text());
  if (found == kMissing) return Value::integer(-1);
  return Value::integer(count_points({call.subject.as_text().data(), search.window.data() + found}));
}

template <Side side>
Value required_position(const Call& call) {
  const Value found = position<side>(call);
  if (found.as_integer() < 0) fail("index() does not find its text");
  return found;
}

Value count(const Call& call) {
  const Search search = search_of(call);
  const std::string_view part = search.wanted.as_text();
  if (part.empty()) return Value::integer(count_points(search.window) + 1);
  int64_t total = 0;
  for (size_t at = find_bytes(search.window, part); at != kMissing;
       at = find_bytes(search.window, part, at + part.size()))
    ++total;
  return Value(total);
}

std::string_view separator_of(const Value& value) {
  if (value.as_text().empty()) fail("a string is split at an empty separator");
  return value.as_text();
}

/// Removes the word at one end of `text`, and returns it.
std::string_view pop_word(std::string_view& text, Side side) {
  const std::string_view whole = text;
  for (std::string_view rest = text; !rest.empty(); text = rest) {
    if (is_space(side == Side::kLeft ? pop_front(rest) : pop_back(rest))) break;
  }
  return whole.substr(side == Side::kLeft ? 0 : text.size(), whole.size() - text.size());
}

/// Both give the parts in the order in which they are cut off. A negative count of `cuts` never runs out.
std::pmr::vector<Value> split_at_spaces(Workspace& space, std::string_view text, Side side, int64_t cuts) {
  std::pmr::vector<Value> parts(&space);
  for (text = strip(text, side); !text.empty(); text = strip(text, side)) {
    parts.emplace_back(cuts-- == 0 ? std::exchange(text, {}) : pop_word(text, side));
  }
  return parts;
}

std::pmr::vector<Value> split_at(Workspace& space, std::string_view text, std::string_view separator, Side side,
                                 int64_t cuts) {
  std::pmr::vector<Value> parts(&space);
  const bool forward = side == Side::kLeft;
  const std::string reversed_text = forward ? "" : std::string(text.rbegin(), text.rend());
  const std::string reversed_separator(separator.rbegin(), separator.rend());
  space.spend_on(separator);
  for (size_t start = 0;;) {
    const size_t found =
        forward ? find_bytes(text, separator, start) : find_bytes(reversed_text, reversed_separator, start);
    const size_t end = found == kMissing || cuts-- == 0 ? text.size() : found;
    parts.emplace_back(text.substr(forward ? start : text.size() - end, end - start));
    if (end == text.size()) return parts;
    start = end + separator.size();
  }
}

template <Side side>
Value split(const Call& call) {
  const auto [separator, most] = call.bind("sep", "maxsplit");
  const std::string_view text = call.subject.as_text();
  const int64_t cuts = std::max<int64_t>(integer_or(most, -1), -1);
  std::pmr::vector<Value> parts = given(separator) ? split_at(call.space, text, separator_of(*separator), side, cuts)
                                                   : split_at_spaces(call.space, text, side, cuts);
  if (side == Side::kRight) std::reverse(parts.begin(), parts.end());
  return make_sequence(call.space, Sequence::Kind::kList, parts);
}

Value splitlines(const Call& call) {
  std::pmr::vector<Value> lines(&call.space);
  for (const std::string_view line : split_lines(call.subject.as_text(), flag(call.bind("keepends")[0]))) {
    lines.emplace_back(line);
  }
  return make_sequence(call.space, Sequence::Kind::kList, lines);
}

template <Side side>
Value partition(const Call& call) {
  const std::string_view text = call.subject.as_text();
  std::string_view separator = separator_of(call.only("sep"));
  size_t at = find_from(side, text, separator);
  if (at == kMissing) {
    at = side == Side::kLeft ? text.size() : 0;
    separator = "";
  }
  const std::array parts = {Value(text.substr(0, at)), Value(separator), Value(text.substr(at + separator.size()))};
  return make_sequence(call.space, Sequence::Kind::kTuple, parts);
}

Value replace(const Call& call) {
  const auto [old_part, new_part, most] = call.bind("old", "new", "count");
  const std::string_view from = required(old_part).as_text();
  const std::string_view to = required(new_part).as_text();
  const std::string_view text = call.subject.as_text();
  std::string result;
  size_t copied = 0;
  size_t at = find_bytes(text, from);
  for (int64_t left = std::max<int64_t>(integer_or(most, -1), -1); left != 0 && at != kMissing; --left) {
    call.space.append(result, text.substr(copied, at - copied));
    call.space.append(result, to);
    copied = at + from.size();
    // The empty string is found once between any two code points.
    at = find_bytes(text, from, from.empty() ? at + std::max<size_t>(1, offset_of_point(text.substr(at), 1)) : copied);
  }
  call.space.append(result, text.substr(copied));
  return make_text(call.space, result);
}

Value join(const Call& call) {
  const Values parts = iterate(call.space, call.only("iterable"));
  std::string text;
  for (const Value& part : parts) {
    if (&part != parts.data()) call.space.append(text, call.subject.as_text());
    call.space.append(text, part.as_text());
  }
  return make_text(call.space, text);
}

int64_t shortfall(const Call& call, const Argument& width) {
  const auto size = static_cast<int64_t>(count_points(call.subject.as_text()));
  return std::max(required(width).as_integer(), size) - size;
}

/// `side` is where the filling goes.
template <Side side>
Value padded(const Call& call) {
  const auto [width, filler] = call.bind("width", "fillchar");
  const std::string_view fill = filler ? filler->as_text() : " ";
  const int64_t missing = shortfall(call, width);
  int64_t before = side == Side::kLeft ? missing : 0;
  if (side == Side::kBoth) before = missing / 2 + (missing % 2) * (required(width).as_integer() % 2);
  std::string text;
  call.space.append_repeated(text, fill, before);
  call.space.append(text, call.subject.as_text());
  call.space.append_repeated(text, fill, missing - before);
  return make_text(call.space, text);
}

Value zfill(const Call& call) {
  const std::string_view digits = call.subject.as_text();
  const size_t sign = digits.starts_with('-') || digits.starts_with('+') ? 1 : 0;
  std::string text(digits.substr(0, sign));
  call.space.append_repeated(text, "0", shortfall(call, call.only("width")));
  call.space.append(text, digits.substr(sign));
  return make_text(call.space, text);
}

constexpr auto kStringMethods = std::to_array<Builtin>({
    {"capitalize", recased<capitalize>},
    {"center", padded<Side::kBoth>},
    {"count", count},
    {"endswith", has_affix<Side::kRight>},
    {"find", position<Side::kLeft>},
    {"format", brace_format},
    {"index", required_position<Side::kLeft>},
    {"isalnum", all_points<is_alphanumeric>},
    {"isalpha", all_points<is_letter>},
    {"isdigit", all_points<is_digit>},
    {"islower", has_case<lower, upper>},
    {"isspace", all_points<is_space>},
    {"isupper", has_case<upper, lower>},
    {"join", join},
    {"ljust", padded<Side::kRight>},
    {"lower", recased<lower>},
    {"lstrip", stripped<Side::kLeft>},
    {"partition", partition<Side::kLeft>},
    {"removeprefix", without_affix<Side::kLeft>},
    {"removesuffix", without_affix<Side::kRight>},
    {"replace", replace},
    {"rfind", position<Side::kRight>},
    {"rindex", required_position<Side::kRight>},
    {"rjust", padded<Side::kLeft>},
    {"rpartition", partition<Side::kRight>},
    {"rsplit", split<Side::kRight>},
    {"rstrip", stripped<Side::kRight>},
    {"split", split<Side::kLeft>},
    {"splitlines", splitlines},
    {"startswith", has_affix<Side::kLeft>},
    {"strip", stripped<Side::kBoth>},
    {"title", recased<title>},
    {"upper", recased<upper>},
    {"zfill", zfill},
});

}  // namespace

Function find_string_method(std::string_view name) { return find_builtin(kStringMethods, name); }

}  // namespace dpo::jinja
