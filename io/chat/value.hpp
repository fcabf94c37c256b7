#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "io/chat/workspace.hpp"

namespace dpo::jinja {

/// What a missing name, key or item gives: it prints as nothing, is false and empty, and fails in any other use.
struct Undefined {
  std::string_view name;
};
struct None {};
/// A string that went through `safe` or `escape`: what is added to it gets escaped for HTML.
struct Markup {
  std::string_view text;
};
/// A JSON integer above the signed range. It prints exactly and compares as a float.
struct HugeInteger {
  uint64_t value;
};
struct Sequence;
struct Mapping;
class Object;

/// A Python value. It owns nothing: it points into the template, the caller's JSON or the Workspace.
class Value {
 public:
  Value() = default;
  template <class T>
  requires(!std::same_as<T, Value>) explicit Value(T data) : data_(data) {}

  static Value integer(std::integral auto number) { return Value(static_cast<int64_t>(number)); }
  /// `text` must outlive the rendering.
  static Value view(std::string_view text) { return Value(text); }

  template <class T>
  [[nodiscard]] bool is() const {
    return std::holds_alternative<T>(data_);
  }
  template <class T>
  [[nodiscard]] T get() const {
    return std::get<T>(data_);
  }

  [[nodiscard]] bool is_text() const { return is<std::string_view>() || is<Markup>(); }
  /// True and False are integers too, as in Python.
  [[nodiscard]] bool is_integer() const { return is<int64_t>() || is<bool>(); }
  [[nodiscard]] bool is_number() const { return is_integer() || is<double>() || is<HugeInteger>(); }

  /// Null if the value is something else.
  [[nodiscard]] Sequence* sequence() const { return is<Sequence*>() ? get<Sequence*>() : nullptr; }
  [[nodiscard]] const Mapping* mapping() const { return is<Mapping*>() ? get<Mapping*>() : nullptr; }
  [[nodiscard]] Object* object() const { return is<Object*>() ? get<Object*>() : nullptr; }

  /// These fail if the value is something else.
  [[nodiscard]] std::string_view as_text() const;
  [[nodiscard]] int64_t as_integer() const;
  [[nodiscard]] double as_number() const;
  [[nodiscard]] const Mapping& as_mapping() const;
  [[noreturn]] void fail_as(std::string_view wanted) const;
  void require_defined() const;

  [[nodiscard]] bool truthy() const;
  /// For messages: "a string", "none".
  [[nodiscard]] std::string_view description() const;

 private:
  std::variant<Undefined, None, bool, int64_t, HugeInteger, double, std::string_view, Markup, Sequence*, Mapping*,
               Object*>
      data_;
};

using Values = std::span<const Value>;

struct Sequence {
  /// A generator, which `select` or `map` gives, is true even when empty, has no length and can be read once.
  enum class Kind : uint8_t { kList, kTuple, kRange, kKeys, kValues, kItems, kGenerator };

  Kind kind;
  Values items;

  [[nodiscard]] bool is_indexed() const { return kind <= Kind::kRange; }
  [[nodiscard]] bool is_list_or_tuple() const { return kind <= Kind::kTuple; }
};

struct Entry {
  Value key;
  Value value;
};

/// In the order of insertion.
struct Mapping {
  std::span<const Entry> entries;
};

struct Keyword {
  std::string_view name;
  Value value;
};

using Argument = std::optional<Value>;

/// The arguments of a call. `subject` is the value before the bar of a filter, the `is` of a test or a method's dot.
struct Call {
  Workspace& space;
  Value subject;
  Values positional;
  std::span<const Keyword> keywords;

  /// The arguments of these parameters, whether given by position or by name. Fails if there are others.
  template <class... Names>
  [[nodiscard]] std::array<Argument, sizeof...(Names)> bind(Names... names) const {
    std::array<Argument, sizeof...(Names)> bound;
    bind_into(bound, std::array<std::string_view, sizeof...(Names)>{names...});
    return bound;
  }
  /// The argument of a function that takes exactly one.
  [[nodiscard]] Value only(const char* name) const;

 private:
  void bind_into(std::span<Argument> bound, std::span<const std::string_view> names) const;
};

Value required(const Argument& argument);
/// False for an argument that was left out or is none.
inline bool given(const Argument& argument) { return argument && !argument->is<None>(); }
inline bool flag(const Argument& argument) { return argument && argument->truthy(); }
inline int64_t integer_or(const Argument& argument, int64_t fallback) {
  return given(argument) ? argument->as_integer() : fallback;
}

/// A value with behaviour: a namespace, a loop, a macro, a function.
class Object {
 public:
  virtual ~Object() = default;

  [[nodiscard]] virtual std::string_view description() const = 0;
  [[nodiscard]] virtual bool is_callable() const { return false; }
  virtual Value attribute(std::string_view name) { return Value(Undefined{name}); }
  virtual void assign(std::string_view name, Value value);
  virtual Value call(const Call& call);
};

template <class Kind, class... Parts>
Value make_object(Workspace& space, Parts&&... parts) {
  return Value(static_cast<Object*>(space.make<Kind>(std::forward<Parts>(parts)...)));
}

/// These copy into the workspace.
Value make_text(Workspace& space, std::string_view text);
Value make_sequence(Workspace& space, Sequence::Kind kind, Values items);
Value make_pair(Workspace& space, Value first, Value second);
/// A repeated key keeps its first place and its last value.
Value make_mapping(Workspace& space, std::span<const Entry> entries);
Value make_mapping(Workspace& space, std::span<const Keyword> keywords);

/// What a `for` visits: items, keys or code points.
Values iterate(Workspace& space, const Value& value);
/// A mapping's (key, value) tuples.
std::vector<Value> pairs_of(Workspace& space, const Mapping& mapping);
size_t length(Workspace& space, const Value& value);
const Value* find_key(Workspace& space, const Mapping& mapping, const Value& key);

bool equal(Workspace& space, const Value& left, const Value& right);
bool less(Workspace& space, const Value& left, const Value& right);
bool contains(Workspace& space, const Value& container, const Value& item);

}  // namespace dpo::jinja
