#include <algorithm>
#include <charconv>

#include "io/chat/access.hpp"
#include "io/chat/builtins.hpp"
#include "io/chat/operators.hpp"
#include "io/chat/printing.hpp"
#include "io/chat/template_error.hpp"
#include "io/chat/text.hpp"

namespace dpo::jinja {
namespace {

using Kind = Sequence::Kind;

Values items_of(const Call& call) { return iterate(call.space, call.subject); }

/// `map` and `select` read anything false, none included, as empty.
Values items_if_any(const Call& call) { return call.subject.truthy() ? items_of(call) : Values(); }

/// Follows an `attribute` argument such as "function.name" or "parts.0".
Value follow(Workspace& space, Value item, const Argument& attribute, const Argument& fallback = {}) {
  if (!given(attribute)) return item;
  const auto step = [&](const Value& key) {
    const Value found = get_item(space, item, key);
    return given(fallback) && found.is<Undefined>() ? *fallback : found;
  };
  if (!attribute->is_text()) return step(*attribute);
  const std::string_view path = attribute->as_text();
  space.spend_on(path);
  for (size_t start = 0; start <= path.size();) {
    const std::string_view part = path.substr(start, path.find('.', start) - start);
    int64_t index = -1;
    const bool numeric =
        std::from_chars(part.data(), part.data() + part.size(), index).ptr == part.data() + part.size();
    item = step(numeric && index >= 0 ? Value(index) : Value(part));
    start += part.size() + 1;
  }
  return item;
}

Value folded(Workspace& space, const Value& key, const Argument& case_sensitive) {
  if (flag(case_sensitive) || !key.is_text()) return key;
  space.spend(key.as_text().size());
  return make_text(space, lower(key.as_text()));
}

/// The subject's items, each under the key that it is compared by.
std::vector<Entry> keyed(const Call& call, const Argument& case_sensitive, const Argument& attribute) {
  std::vector<Entry> entries;
  for (const Value& item : items_of(call)) {
    entries.push_back({folded(call.space, follow(call.space, item, attribute), case_sensitive), item});
  }
  return entries;
}

Value sorted(Workspace& space, std::vector<Entry> entries, bool descending) {
  std::stable_sort(entries.begin(), entries.end(), [&](const Entry& a, const Entry& b) {
    return descending ? less(space, b.key, a.key) : less(space, a.key, b.key);
  });
  std::vector<Value> items;
  items.reserve(entries.size());
  for (const Entry& entry : entries) items.push_back(entry.value);
  return make_sequence(space, Kind::kList, items);
}

Value sort(const Call& call) {
  const auto [descending, case_sensitive, attribute] = call.bind("reverse", "case_sensitive", "attribute");
  std::vector<Argument> paths = {attribute};
  if (given(attribute) && attribute->is_text()) {
    const std::array comma = {Value::view(",")};
    const Values parts = iterate(call.space, find_string_method("split")({call.space, *attribute, comma, {}}));
    paths.assign(parts.begin(), parts.end());
  }
  std::vector<Entry> entries;
  for (const Value& item : items_of(call)) {
    std::vector<Value> key;
    key.reserve(paths.size());
    for (const Argument& path : paths)
      key.push_back(folded(call.space, follow(call.space, item, path), case_sensitive));
    entries.push_back({make_sequence(call.space, Kind::kList, key), item});
  }
  return sorted(call.space, std::move(entries), flag(descending));
}

Value dictsort(const Call& call) {
  const auto [case_sensitive, by, descending] = call.bind("case_sensitive", "by", "reverse");
  const std::string_view field = by ? by->as_text() : "key";
  if (field != "key" && field != "value") fail("dictsort sorts by 'key' or 'value', not by '{}'", field);
  std::vector<Entry> entries;
  for (const Entry& entry : call.subject.as_mapping().entries) {
    entries.push_back({folded(call.space, field == "key" ? entry.key : entry.value, case_sensitive),
                       make_pair(call.space, entry.key, entry.value)});
  }
  return sorted(call.space, std::move(entries), flag(descending));
}

Value unique(const Call& call) {
  const auto [case_sensitive, attribute] = call.bind("case_sensitive", "attribute");
  std::vector<Entry> seen;
  std::vector<Value> items;
  for (const Entry& entry : keyed(call, case_sensitive, attribute)) {
    if (find_key(call.space, {seen}, entry.key) != nullptr) continue;
    seen.push_back(entry);
    items.push_back(entry.value);
  }
  return make_sequence(call.space, Kind::kGenerator, items);
}

template <Operator beats>
Value extreme(const Call& call) {
  const auto [case_sensitive, attribute] = call.bind("case_sensitive", "attribute");
  std::optional<Entry> best;
  for (const Entry& entry : keyed(call, case_sensitive, attribute)) {
    if (!best || compare(call.space, beats, entry.key, best->key)) best = entry;
  }
  return best ? best->value : Value();
}

Value sum(const Call& call) {
  const auto [attribute, start] = call.bind("attribute", "start");
  Value total = start.value_or(Value::integer(0));
  for (const Value& item : items_of(call)) {
    total = compute(call.space, Operator::kAdd, total, follow(call.space, item, attribute));
  }
  return total;
}

Value join(const Call& call) {
  const auto [between, attribute] = call.bind("d", "attribute");
  const std::string_view separator = to_text(call.space, between.value_or(Value()));
  const Values items = items_of(call);
  std::string text;
  for (const Value& item : items) {
    if (&item != items.data()) call.space.append(text, separator);
    call.space.append(text, to_text(call.space, follow(call.space, item, attribute)));
  }
  return make_text(call.space, text);
}

Value first(const Call& call) {
  if (call.subject.is_text()) return get_item(call.space, call.subject, Value::integer(0));
  const Values items = items_of(call);
  if (items.empty()) return {};
  Sequence* source = call.subject.sequence();
  if (source != nullptr && source->kind == Kind::kGenerator) source->items = items.subspan(1);
  return items.front();
}

Value last(const Call& call) {
  if (call.subject.is_text()) return get_item(call.space, call.subject, Value::integer(-1));
  return length(call.space, call.subject) == 0 ? Value() : items_of(call).back();
}

Value reverse(const Call& call) {
  const Value none(None{});
  if (call.subject.is_text()) return get_slice(call.space, call.subject, none, none, Value::integer(-1));
  const Sequence* source = call.subject.sequence();
  const Values items = items_of(call);
  return make_sequence(call.space,
                       source != nullptr && source->kind == Kind::kGenerator ? Kind::kList : Kind::kGenerator,
                       std::vector(items.rbegin(), items.rend()));
}

Value batch(const Call& call) {
  const auto [count, filler] = call.bind("linecount", "fill_with");
  if (required(count).as_integer() <= 0) fail("batch needs a count above zero");
  const auto size = static_cast<size_t>(count->as_integer());
  std::vector<Value> rows;
  for (Values rest = items_of(call); !rest.empty();) {
    const Values row = rest.first(std::min(size, rest.size()));
    rest = rest.subspan(row.size());
    std::pmr::vector<Value> filled(row.begin(), row.end(), &call.space);
    while (given(filler) && filled.size() < size) filled.push_back(*filler);
    rows.push_back(make_sequence(call.space, Kind::kList, filled));
  }
  return make_sequence(call.space, Kind::kGenerator, rows);
}

Value items(const Call& call) {
  if (call.subject.is<Undefined>()) return make_sequence(call.space, Kind::kGenerator, {});
  return make_sequence(call.space, Kind::kGenerator, pairs_of(call.space, call.subject.as_mapping()));
}

/// Runs the filter or test that `arguments` names first, with the other arguments.
Value run_named(const Call& call, Function (*find)(std::string_view), std::string_view sort, Values arguments,
                const Value& item) {
  const Workspace::Level level(call.space);
  const Function function = find(arguments.front().as_text());
  if (function == nullptr) fail("the {} '{}' is not supported", sort, arguments.front().as_text());
  return function({call.space, item, arguments.subspan(1), call.keywords});
}

Value map(const Call& call) {
  std::vector<Value> mapped;
  for (const Value& item : items_if_any(call)) {
    if (call.positional.empty()) {
      const auto [attribute, fallback] = call.bind("attribute", "default");
      mapped.push_back(follow(call.space, item, required(attribute), fallback));
    } else {
      mapped.push_back(run_named(call, find_filter, "filter", call.positional, item));
    }
  }
  return make_sequence(call.space, Kind::kGenerator, mapped);
}

Value select_where(const Call& call, bool wanted, const Argument& attribute, Values test) {
  std::vector<Value> kept;
  for (const Value& item : items_if_any(call)) {
    const Value judged = follow(call.space, item, attribute);
    const Value verdict = test.empty() ? judged : run_named(call, find_test, "test", test, judged);
    if (verdict.truthy() == wanted) kept.push_back(item);
  }
  return make_sequence(call.space, Kind::kGenerator, kept);
}

template <bool wanted>
Value select(const Call& call) {
  return select_where(call, wanted, {}, call.positional);
}

template <bool wanted>
Value select_by_attribute(const Call& call) {
  if (call.positional.empty()) fail("selectattr and rejectattr need the name of an attribute");
  return select_where(call, wanted, call.positional.front(), call.positional.subspan(1));
}

Value count(const Call& call) { return Value::integer(length(call.space, call.subject)); }

Value list(const Call& call) { return Value(call.space.make<Sequence>(Kind::kList, items_of(call))); }

constexpr auto kSequenceFilters = std::to_array<Builtin>({
    {"batch", batch},
    {"count", count},
    {"dictsort", dictsort},
    {"first", first},
    {"items", items},
    {"join", join},
    {"last", last},
    {"length", count},
    {"list", list},
    {"map", map},
    {"max", extreme<Operator::kGreater>},
    {"min", extreme<Operator::kLess>},
    {"reject", select<false>},
    {"rejectattr", select_by_attribute<false>},
    {"reverse", reverse},
    {"select", select<true>},
    {"selectattr", select_by_attribute<true>},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
});

}  // namespace

Function find_sequence_filter(std::string_view name) { return find_builtin(kSequenceFilters, name); }

}  // namespace dpo::jinja
