#include "io/chat/access.hpp"

#include <algorithm>

#include "io/chat/builtins.hpp"
#include "io/chat/template_error.hpp"
#include "io/chat/text.hpp"

namespace dpo::jinja {
namespace {

Value get_index(Workspace& space, const Value& owner, int64_t index) {
  const Sequence* list = owner.sequence();
  if (!owner.is_text() && (list == nullptr || !list->is_indexed())) return {};
  if (index < 0) index += static_cast<int64_t>(length(space, owner));
  if (index < 0) return {};
  const auto place = static_cast<size_t>(index);
  if (list != nullptr) return place < list->items.size() ? list->items[place] : Value();
  const size_t offset = offset_of_point(owner.as_text(), place);
  space.spend(offset / limits::kBytesInStep);
  const std::string_view rest = owner.as_text().substr(offset);
  return rest.empty() ? Value() : Value(rest.substr(0, offset_of_point(rest, 1)));
}

struct Stride {
  int64_t first;
  int64_t step;
  size_t count;
};

Stride stride_of(int64_t size, const Value& start, const Value& stop, int64_t step) {
  if (step == 0) fail("a slice has a step of zero");
  step = std::clamp(step, -size - 1, size + 1);
  const int64_t low = step > 0 ? 0 : -1;
  const int64_t high = size + low;
  const auto place = [&](const Value& bound, int64_t fallback) {
    if (bound.is<None>()) return fallback;
    return std::clamp(bound.as_integer() + (bound.as_integer() < 0 ? size : 0), low, high);
  };
  const int64_t first = place(start, step > 0 ? low : high);
  const int64_t distance = place(stop, step > 0 ? high : low) - first;
  return {first, step, static_cast<size_t>(std::max<int64_t>(0, (distance + step + (step > 0 ? -1 : 1)) / step))};
}

Values pick(Workspace& space, Values items, const Stride& stride) {
  if (stride.step == 1) return items.subspan(static_cast<size_t>(stride.first), stride.count);
  const std::span<Value> picked = space.make_array<Value>(stride.count);
  int64_t place = stride.first;
  for (Value& item : picked) item = items[static_cast<size_t>(std::exchange(place, place + stride.step))];
  return picked;
}

}  // namespace

Value get_attribute(Workspace& space, const Value& owner, std::string_view name) {
  owner.require_defined();
  if (Object* object = owner.object()) return object->attribute(name);
  if (const std::optional<Value> method = find_method(space, owner, name)) return *method;
  const Value* found = owner.is<Mapping*>() ? find_key(space, owner.as_mapping(), Value(name)) : nullptr;
  return found != nullptr ? *found : Value(Undefined{name});
}

Value get_item(Workspace& space, const Value& owner, const Value& key) {
  owner.require_defined();
  if (const Value* found = owner.is<Mapping*>() ? find_key(space, owner.as_mapping(), key) : nullptr) return *found;
  if (key.is_text()) return get_attribute(space, owner, key.as_text());
  return key.is_integer() ? get_index(space, owner, key.as_integer()) : Value();
}

Value get_slice(Workspace& space, const Value& owner, const Value& start, const Value& stop, const Value& step) {
  const Sequence* list = owner.sequence();
  if (!owner.is_text() && (list == nullptr || !list->is_indexed())) owner.fail_as("a string or a list");
  const Stride stride = stride_of(static_cast<int64_t>(length(space, owner)), start, stop, integer_or(step, 1));
  if (list != nullptr) return Value(space.make<Sequence>(list->kind, pick(space, list->items, stride)));
  if (stride.step == 1) {
    const std::string_view rest =
        owner.as_text().substr(offset_of_point(owner.as_text(), static_cast<size_t>(stride.first)));
    return Value(rest.substr(0, offset_of_point(rest, stride.count)));
  }
  std::string text;
  for (const Value& point : pick(space, iterate(space, owner), stride)) text += point.as_text();
  return make_text(space, text);
}

}  // namespace dpo::jinja
