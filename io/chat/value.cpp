#include "io/chat/value.hpp"

#include <algorithm>

#include "io/chat/template_error.hpp"
#include "io/chat/text.hpp"

namespace dpo::jinja {
namespace {

using Kind = Sequence::Kind;

bool equal_sequences(Workspace& space, const Sequence& left, const Sequence& right) {
  if (left.kind != right.kind || left.items.size() != right.items.size()) return false;
  if (left.kind == Kind::kGenerator || left.kind == Kind::kValues) return &left == &right;
  const auto same = [&](const Value& a, const Value& b) { return equal(space, a, b); };
  if (left.is_indexed()) return std::equal(left.items.begin(), left.items.end(), right.items.begin(), same);
  return std::is_permutation(left.items.begin(), left.items.end(), right.items.begin(), same);
}

bool equal_mappings(Workspace& space, const Mapping& left, const Mapping& right) {
  return left.entries.size() == right.entries.size() &&
         std::all_of(left.entries.begin(), left.entries.end(), [&](const Entry& entry) {
           const Value* other = find_key(space, right, entry.key);
           return other != nullptr && equal(space, entry.value, *other);
         });
}

Values points_of(Workspace& space, std::string_view text) {
  const std::span<Value> points = space.make_array<Value>(count_points(text));
  for (Value& point : points) {
    point = Value(text.substr(0, offset_of_point(text, 1)));
    text.remove_prefix(point.as_text().size());
  }
  return points;
}

}  // namespace

std::string_view Value::as_text() const {
  if (is<std::string_view>()) return get<std::string_view>();
  if (!is<Markup>()) fail_as("a string");
  return get<Markup>().text;
}

int64_t Value::as_integer() const {
  if (!is_integer()) fail_as("an integer");
  return is<bool>() ? static_cast<int64_t>(get<bool>()) : get<int64_t>();
}

double Value::as_number() const {
  if (!is_number()) fail_as("a number");
  if (is<HugeInteger>()) return static_cast<double>(get<HugeInteger>().value);
  return is<double>() ? get<double>() : static_cast<double>(as_integer());
}

const Mapping& Value::as_mapping() const {
  if (!is<Mapping*>()) fail_as("a mapping");
  return *get<Mapping*>();
}

void Value::fail_as(std::string_view wanted) const {
  require_defined();
  fail("found {} where {} is needed", description(), wanted);
}

void Value::require_defined() const {
  if (!is<Undefined>()) return;
  const std::string_view name = get<Undefined>().name;
  if (name.empty()) fail("an item or a value that does not exist is used");
  fail("'{}' is undefined", name);
}

bool Value::truthy() const {
  if (is<bool>()) return get<bool>();
  if (is_text()) return !as_text().empty();
  if (is_number()) return as_number() != 0;
  if (const Sequence* list = sequence()) return !list->items.empty() || list->kind == Kind::kGenerator;
  if (const Mapping* map = mapping()) return !map->entries.empty();
  return is<Object*>();
}

std::string_view Value::description() const {
  constexpr std::array<std::string_view, 7> kSequences = {
      "a list", "a tuple", "a range", "a view of keys", "a view of values", "a view of items", "a generator"};
  if (const Sequence* list = sequence()) return kSequences.at(static_cast<size_t>(list->kind));
  if (const Object* thing = object()) return thing->description();
  if (is_text()) return "a string";
  if (is<Mapping*>()) return "a mapping";
  if (is<bool>()) return "a boolean";
  if (is_number()) return is<double>() ? "a float" : "an integer";
  return is<None>() ? "none" : "an undefined value";
}

void Call::bind_into(std::span<Argument> bound, std::span<const std::string_view> names) const {
  if (positional.size() > bound.size()) fail("a call has {} arguments and takes {}", positional.size(), bound.size());
  std::copy(positional.begin(), positional.end(), bound.begin());
  for (const Keyword& keyword : keywords) {
    const auto index = static_cast<size_t>(std::find(names.begin(), names.end(), keyword.name) - names.begin());
    if (index == names.size() || bound[index]) fail("the argument '{}' is unknown or given twice", keyword.name);
    bound[index] = keyword.value;
  }
}

Value Call::only(const char* name) const { return required(bind(name)[0]); }

Value required(const Argument& argument) {
  if (!argument) fail("a call lacks an argument");
  return *argument;
}

void Object::assign(std::string_view name, Value /*value*/) {
  fail("'{}' is set on {}, and only a namespace allows that", name, description());
}

Value Object::call(const Call& /*call*/) { fail("{} cannot be called", description()); }

Value make_text(Workspace& space, std::string_view text) { return Value(space.keep(text)); }

Value make_sequence(Workspace& space, Kind kind, Values items) {
  const std::span<Value> copy = space.make_array<Value>(items.size());
  std::copy(items.begin(), items.end(), copy.begin());
  return Value(space.make<Sequence>(kind, copy));
}

Value make_pair(Workspace& space, Value first, Value second) {
  return make_sequence(space, Kind::kTuple, std::array{first, second});
}

Value make_mapping(Workspace& space, std::span<const Entry> entries) {
  const std::span<Entry> unique = space.make_array<Entry>(entries.size());
  size_t count = 0;
  for (const Entry& entry : entries) {
    size_t place = 0;
    while (place < count && !equal(space, unique[place].key, entry.key)) ++place;
    if (place == count) unique[count++].key = entry.key;
    unique[place].value = entry.value;
  }
  return Value(space.make<Mapping>(unique.first(count)));
}

Value make_mapping(Workspace& space, std::span<const Keyword> keywords) {
  std::vector<Entry> entries;
  for (const Keyword& keyword : keywords) entries.push_back({Value(keyword.name), keyword.value});
  return make_mapping(space, entries);
}

Values iterate(Workspace& space, const Value& value) {
  if (Sequence* list = value.sequence()) {
    space.spend(list->items.size());
    return list->kind == Kind::kGenerator ? std::exchange(list->items, {}) : list->items;
  }
  if (const Mapping* map = value.mapping()) {
    const std::span<Value> keys = space.make_array<Value>(map->entries.size());
    std::transform(map->entries.begin(), map->entries.end(), keys.begin(),
                   [](const Entry& entry) { return entry.key; });
    return keys;
  }
  if (value.is_text()) return points_of(space, value.as_text());
  if (!value.is<Undefined>()) value.fail_as("a list");
  return {};
}

std::vector<Value> pairs_of(Workspace& space, const Mapping& mapping) {
  std::vector<Value> pairs;
  pairs.reserve(mapping.entries.size());
  for (const Entry& entry : mapping.entries) pairs.push_back(make_pair(space, entry.key, entry.value));
  return pairs;
}

size_t length(Workspace& space, const Value& value) {
  if (value.is_text()) {
    space.spend_on(value.as_text());
    return count_points(value.as_text());
  }
  if (const Mapping* map = value.mapping()) return map->entries.size();
  const Sequence* list = value.sequence();
  if (list != nullptr && list->kind != Kind::kGenerator) return list->items.size();
  if (!value.is<Undefined>()) value.fail_as("something with a length");
  return 0;
}

const Value* find_key(Workspace& space, const Mapping& mapping, const Value& key) {
  for (const Entry& entry : mapping.entries) {
    if (equal(space, entry.key, key)) return &entry.value;
  }
  return nullptr;
}

bool equal(Workspace& space, const Value& left, const Value& right) {
  const Workspace::Level level(space);
  if (left.is_text() && right.is_text()) {
    if (left.as_text().size() != right.as_text().size()) return false;
    space.spend(left.as_text().size() / limits::kBytesInStep);
    return left.as_text() == right.as_text();
  }
  if (left.is_integer() && right.is_integer()) return left.as_integer() == right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_number() == right.as_number();
  if (left.is<Sequence*>() && right.is<Sequence*>()) return equal_sequences(space, *left.sequence(), *right.sequence());
  if (left.is<Mapping*>() && right.is<Mapping*>()) return equal_mappings(space, left.as_mapping(), right.as_mapping());
  if (left.is<Object*>()) return left.object() == right.object();
  return (left.is<None>() && right.is<None>()) || (left.is<Undefined>() && right.is<Undefined>());
}

bool less(Workspace& space, const Value& left, const Value& right) {
  const Workspace::Level level(space);
  if (left.is_integer() && right.is_integer()) return left.as_integer() < right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_number() < right.as_number();
  if (left.is_text() && right.is_text()) {
    space.spend_on(left.as_text());
    return left.as_text() < right.as_text();  // UTF-8 sorts as code points do
  }
  const Sequence* a = left.sequence();
  const Sequence* b = right.sequence();
  if (a == nullptr || b == nullptr || a->kind != b->kind || !a->is_list_or_tuple()) {
    left.require_defined();
    right.require_defined();
    fail("{} and {} cannot be put in order", left.description(), right.description());
  }
  for (size_t i = 0; i < std::min(a->items.size(), b->items.size()); ++i) {
    if (!equal(space, a->items[i], b->items[i])) return less(space, a->items[i], b->items[i]);
  }
  return a->items.size() < b->items.size();
}

bool contains(Workspace& space, const Value& container, const Value& item) {
  if (container.is_text()) {
    space.spend_on(container.as_text());
    return find_bytes(container.as_text(), item.as_text()) != std::string_view::npos;
  }
  if (const Mapping* map = container.mapping()) return find_key(space, *map, item) != nullptr;
  const Values items = iterate(space, container);
  return std::any_of(items.begin(), items.end(), [&](const Value& other) { return equal(space, other, item); });
}

}  // namespace dpo::jinja
