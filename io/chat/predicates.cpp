#include "io/chat/builtins.hpp"
#include "io/chat/operators.hpp"
#include "io/chat/printing.hpp"

namespace dpo::jinja {
namespace {

template <class... Types>
Value holds(const Call& call) {
  return Value((call.subject.is<Types>() || ...));
}

template <bool constant>
Value is_constant(const Call& call) {
  return Value(call.subject.is<bool>() && call.subject.truthy() == constant);
}

template <Operator operation>
Value compared(const Call& call) {
  return Value(compare(call.space, operation, call.subject, call.only("other")));
}

Value leaves(const Call& call, const Value& divisor, int64_t remainder) {
  return Value(equal(call.space, compute(call.space, Operator::kModulo, call.subject, divisor), Value(remainder)));
}

Value text_passes(const Call& call, std::string_view method) {
  return find_string_method(method)({call.space, Value(to_text(call.space, call.subject)), {}, {}});
}

/// Anything with a length and items, so strings, mappings and undefined values too.
Value is_sequence(const Call& call) {
  if (const Sequence* list = call.subject.sequence()) return Value(list->is_indexed());
  return holds<std::string_view, Markup, Mapping*, Undefined>(call);
}

Value is_callable(const Call& call) {
  const Object* object = call.subject.object();
  return Value(object != nullptr ? object->is_callable() : call.subject.is<Undefined>());
}

Value is_same(const Call& call) {
  const Value& one = call.subject;
  const Value other = call.only("other");
  return Value(!one.is<Undefined>() && one.description() == other.description() && one.sequence() == other.sequence() &&
               one.mapping() == other.mapping() && equal(call.space, one, other));
}

template <Function (*find)(std::string_view)>
Value names_builtin(const Call& call) {
  return Value(call.subject.is_text() && find(call.subject.as_text()) != nullptr);
}

constexpr auto kTests = std::to_array<Builtin>({
    {"equalto", compared<Operator::kEqual>},
    {"eq", compared<Operator::kEqual>},
    {"==", compared<Operator::kEqual>},
    {"ne", compared<Operator::kNotEqual>},
    {"!=", compared<Operator::kNotEqual>},
    {"lessthan", compared<Operator::kLess>},
    {"lt", compared<Operator::kLess>},
    {"<", compared<Operator::kLess>},
    {"le", compared<Operator::kLessOrEqual>},
    {"<=", compared<Operator::kLessOrEqual>},
    {"greaterthan", compared<Operator::kGreater>},
    {"gt", compared<Operator::kGreater>},
    {">", compared<Operator::kGreater>},
    {"ge", compared<Operator::kGreaterOrEqual>},
    {">=", compared<Operator::kGreaterOrEqual>},
    {"in", compared<Operator::kIn>},
    {"sameas", is_same},
    {"defined", [](const Call& call) { return Value(!call.subject.is<Undefined>()); }},
    {"undefined", holds<Undefined>},
    {"none", holds<None>},
    {"true", is_constant<true>},
    {"false", is_constant<false>},
    {"boolean", holds<bool>},
    {"integer", holds<int64_t, HugeInteger>},
    {"float", holds<double>},
    {"number", [](const Call& call) { return Value(call.subject.is_number()); }},
    {"string", holds<std::string_view, Markup>},
    {"escaped", holds<Markup>},
    {"mapping", holds<Mapping*>},
    {"sequence", is_sequence},
    {"iterable", holds<std::string_view, Markup, Sequence*, Mapping*, Undefined>},
    {"callable", is_callable},
    {"even", [](const Call& call) { return leaves(call, Value::integer(2), 0); }},
    {"odd", [](const Call& call) { return leaves(call, Value::integer(2), 1); }},
    {"divisibleby", [](const Call& call) { return leaves(call, call.only("num"), 0); }},
    {"lower", [](const Call& call) { return text_passes(call, "islower"); }},
    {"upper", [](const Call& call) { return text_passes(call, "isupper"); }},
    {"filter", names_builtin<find_filter>},
    {"test", names_builtin<find_test>},
});

}  // namespace

Function find_test(std::string_view name) { return find_builtin(kTests, name); }

}  // namespace dpo::jinja
