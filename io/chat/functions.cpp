#include <ctime>

#include "io/chat/builtins.hpp"
#include "io/chat/printing.hpp"
#include "io/chat/template_error.hpp"

namespace dpo::jinja {
namespace {

class BoundFunction final : public Object {
 public:
  BoundFunction(Function function, const Value& subject) : function_(function), subject_(subject) {}

  [[nodiscard]] std::string_view description() const override { return "a function"; }
  [[nodiscard]] bool is_callable() const override { return true; }
  Value call(const Call& call) override {
    if (subject_.is_text()) call.space.spend_on(subject_.as_text());
    return function_({call.space, subject_, call.positional, call.keywords});
  }

 private:
  Function function_;
  Value subject_;
};

class Namespace final : public Object {
 public:
  explicit Namespace(Workspace& space) : space_(space), attributes_(&space) {}

  [[nodiscard]] std::string_view description() const override { return "a namespace"; }
  Value attribute(std::string_view name) override {
    // Jinja's sandbox hides the names that start with an underscore.
    const Value* value = name.starts_with('_') ? nullptr : find(name);
    return value != nullptr ? *value : Value(Undefined{name});
  }
  void assign(std::string_view name, Value value) override {
    if (Value* known = find(name)) {
      *known = value;
    } else {
      attributes_.push_back({name, value});
    }
  }

 private:
  Value* find(std::string_view name) {
    space_.spend(attributes_.size() / 4);
    for (Keyword& attribute : attributes_) {
      if (attribute.name == name) return &attribute.value;
    }
    return nullptr;
  }

  Workspace& space_;
  std::pmr::vector<Keyword> attributes_;
};

/// Gives nothing on the first call, and its separator on each later one.
class Joiner final : public Object {
 public:
  explicit Joiner(const Value& separator) : separator_(separator) {}

  [[nodiscard]] std::string_view description() const override { return "a joiner"; }
  [[nodiscard]] bool is_callable() const override { return true; }
  Value call(const Call& /*call*/) override { return std::exchange(used_, true) ? separator_ : Value::view(""); }

 private:
  Value separator_;
  bool used_ = false;
};

Value make_dict(const Call& call) {
  if (call.positional.size() > 1) fail("dict() and namespace() take one mapping at most");
  std::vector<Entry> entries;
  for (const Value& source : call.positional) {
    if (const Mapping* mapping = source.mapping()) {
      entries.assign(mapping->entries.begin(), mapping->entries.end());
      continue;
    }
    for (const Value& item : iterate(call.space, source)) {
      const Values pair = iterate(call.space, item);
      if (pair.size() != 2) item.fail_as("a key with its value");
      entries.push_back({pair[0], pair[1]});
    }
  }
  for (const Keyword& keyword : call.keywords) entries.push_back({Value(keyword.name), keyword.value});
  return make_mapping(call.space, entries);
}

Value make_namespace(const Call& call) {
  const Value result = make_object<Namespace>(call.space, call.space);
  const Value initial = make_dict(call);
  for (const Entry& entry : initial.as_mapping().entries)
    result.get<Object*>()->assign(entry.key.as_text(), entry.value);
  return result;
}

Value make_joiner(const Call& call) {
  return make_object<Joiner>(call.space, call.bind("sep")[0].value_or(Value::view(", ")));
}

Value make_range(const Call& call) {
  const auto [first, second, third] = call.bind("start", "stop", "step");
  const int64_t stop = second.value_or(required(first)).as_integer();
  const int64_t step = integer_or(third, 1);
  if (step == 0) fail("a range has a step of zero");
  std::vector<Value> items;
  for (int64_t at = second ? required(first).as_integer() : 0; step > 0 ? at < stop : at > stop;) {
    if (items.size() == limits::kRangeItems) fail("a range passes the limit of {} items", limits::kRangeItems);
    items.emplace_back(at);
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  return make_sequence(call.space, Sequence::Kind::kRange, items);
}

Value raise_exception(const Call& call) {
  throw TemplateError(std::string(to_text(call.space, call.only("message"))), 0, TemplateError::Kind::kRaised);
}

/// Python fills in microseconds itself, and leaves the zone of a plain `datetime.now()` empty.
std::string c_time_pattern(std::string_view pattern) {
  std::string result;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view field = pattern.substr(i, pattern[i] == '%' ? 2 : 1);
    if (field != "%z" && field != "%Z") result += field == "%f" ? "000000" : field;
    i += field.size() - 1;
  }
  return result;
}

Value strftime_now(const Call& call) {
  constexpr size_t kLongestField = 32;
  const std::time_t now = call.space.now();
  std::tm parts{};
  gmtime_r(&now, &parts);
  const std::string pattern = c_time_pattern(call.only("format").as_text());
  const std::span<char> text = call.space.make_array<char>((pattern.size() + 1) * kLongestField);
  return Value::view({text.data(), std::strftime(text.data(), text.size(), pattern.c_str(), &parts)});
}

constexpr auto kGlobals = std::to_array<Builtin>({
    {"dict", make_dict},
    {"joiner", make_joiner},
    {"namespace", make_namespace},
    {"raise_exception", raise_exception},
    {"range", make_range},
    {"strftime_now", strftime_now},
});

}  // namespace

Value bind_function(Workspace& space, Function function, const Value& subject) {
  return make_object<BoundFunction>(space, function, subject);
}

Value find_global(Workspace& space, std::string_view name) {
  const Function function = find_builtin(kGlobals, name);
  return function != nullptr ? bind_function(space, function, {}) : Value(Undefined{name});
}

}  // namespace dpo::jinja
