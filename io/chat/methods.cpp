#include <algorithm>

#include "io/chat/builtins.hpp"
#include "io/chat/template_error.hpp"

namespace dpo::jinja {
namespace {

using Kind = Sequence::Kind;

Value get(const Call& call) {
  const auto [key, fallback] = call.bind("key", "default");
  const Value* found = find_key(call.space, call.subject.as_mapping(), required(key));
  return found != nullptr ? *found : fallback.value_or(Value(None{}));
}

Value items(const Call& call) {
  return make_sequence(call.space, Kind::kItems, pairs_of(call.space, call.subject.as_mapping()));
}

Value keys(const Call& call) {
  return Value(call.space.make<Sequence>(Kind::kKeys, iterate(call.space, call.subject)));
}

Value values(const Call& call) {
  std::vector<Value> found;
  for (const Entry& entry : call.subject.as_mapping().entries) found.push_back(entry.value);
  return make_sequence(call.space, Kind::kValues, found);
}

/// Nothing can change a list or a mapping, so it serves as its own copy.
Value copy(const Call& call) { return call.subject; }

Value count(const Call& call) {
  const Value wanted = call.only("value");
  const Values all = iterate(call.space, call.subject);
  return Value::integer(
      std::count_if(all.begin(), all.end(), [&](const Value& item) { return equal(call.space, item, wanted); }));
}

Value index(const Call& call) {
  const Value wanted = call.only("value");
  const Values all = iterate(call.space, call.subject);
  const auto found =
      std::find_if(all.begin(), all.end(), [&](const Value& item) { return equal(call.space, item, wanted); });
  if (found == all.end()) fail("index() does not find its value in the list");
  return Value::integer(found - all.begin());
}

constexpr auto kMappingMethods =
    std::to_array<Builtin>({{"copy", copy}, {"get", get}, {"items", items}, {"keys", keys}, {"values", values}});
constexpr auto kListMethods = std::to_array<Builtin>({{"copy", copy}, {"count", count}, {"index", index}});

/// Transformers' sandbox makes these undefined, and they hide keys of the same name.
constexpr auto kMappingMutators = std::to_array<std::string_view>({"clear", "pop", "popitem", "setdefault", "update"});

}  // namespace

std::optional<Value> find_method(Workspace& space, const Value& owner, std::string_view name) {
  Function method = nullptr;
  if (owner.is<Mapping*>()) {
    if (std::find(kMappingMutators.begin(), kMappingMutators.end(), name) != kMappingMutators.end()) {
      return Value(Undefined{name});
    }
    method = find_builtin(kMappingMethods, name);
  } else if (owner.is_text()) {
    method = find_string_method(name);
  } else if (const Sequence* list = owner.sequence(); list != nullptr && list->is_indexed()) {
    method = find_builtin(kListMethods, name);
  }
  if (method == nullptr) return std::nullopt;
  return bind_function(space, method, owner);
}

}  // namespace dpo::jinja
