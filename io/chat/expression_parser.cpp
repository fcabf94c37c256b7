#include "io/chat/expression_parser.hpp"

#include <algorithm>
#include <charconv>

#include "io/chat/template_error.hpp"

namespace dpo::jinja {
namespace {

using Kind = Expression::Kind;

void check_nesting(int levels, int line) {
  if (levels > limits::kNesting) fail_at(line, "tags or operations nest past the limit of {} levels", limits::kNesting);
}

template <class Number>
Value number_of(const Token& token) {
  Number number{};
  if (std::from_chars(token.text.data(), token.text.data() + token.text.size(), number).ec != std::errc()) {
    fail_at(token.line, "the number {} passes the limit of 64 bits", token.text);
  }
  return Value(number);
}

}  // namespace

ExpressionParser::Nested::Nested(ExpressionParser& parser) : parser_(parser) {
  check_nesting(++parser.nesting_, parser.peek().line);
}

ExpressionParser::ExpressionParser(Program& program) : program_(program) {
  program.names.assign(kImplicitNames.begin(), kImplicitNames.end());
  for (const std::string_view name : kImplicitNames) slots_.emplace(name, slots_.size());
}

const Token& ExpressionParser::peek(size_t ahead) const {
  return program_.tokens[std::min(position_ + ahead, program_.tokens.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  ++position_;
  return token;
}

bool ExpressionParser::at(std::string_view word, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) && token.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) fail_expecting(fmt::format("'{}'", word));
}

std::string_view ExpressionParser::expect_name() {
  if (peek().kind != Token::Kind::kName) fail_expecting("a name");
  return next().text;
}

void ExpressionParser::fail_expecting(std::string_view wanted) const {
  if (peek().kind == Token::Kind::kString) fail_at(peek().line, "expected {} and found a string", wanted);
  fail_at(peek().line, "expected {} and found '{}'", wanted, peek().text);
}

void ExpressionParser::refuse_unsupported() const {
  if (unsupported_.empty()) return;
  const Expression& use = unsupported_.front();
  fail_at(use.line, "the {} '{}' is not supported", use.kind == Kind::kTest ? "test" : "filter", use.name);
}

Expression ExpressionParser::node(Kind kind, std::vector<Expression> operands) const {
  Expression result{.kind = kind, .line = program_.tokens[position_ - 1].line, .operands = std::move(operands)};
  for (const Expression& operand : result.operands) result.height = std::max(result.height, operand.height + 1);
  check_nesting(result.height, result.line);
  return result;
}

Expression ExpressionParser::constant(Value value) const {
  Expression result = node(Kind::kConstant, {});
  result.constant = value;
  return result;
}

Expression ExpressionParser::variable() {
  const std::string_view name = expect_name();
  const auto [place, is_new] = slots_.emplace(name, slots_.size());
  if (is_new) program_.names.push_back(name);
  Expression result = node(Kind::kVariable, {});
  result.name = name;
  result.slot = place->second;
  return result;
}

Expression ExpressionParser::expressions(bool with_conditional) {
  const auto item = [&] { return with_conditional ? expression() : disjunction(); };
  Expression first = item();
  if (!at(",")) return first;
  std::vector<Expression> items;
  items.push_back(std::move(first));
  while (accept(",") && !at(")") && !at("%}") && !at("}}")) items.push_back(item());
  return node(Kind::kTuple, std::move(items));
}

Expression ExpressionParser::expression() {
  const size_t unsupported_before = count_unsupported();
  Expression result = disjunction();
  while (accept("if")) {
    const Nested nested(*this);
    Expression condition = disjunction();
    Expression otherwise = accept("else") ? expression() : constant({});
    result = node_of(Kind::kConditional, std::move(condition), std::move(result), std::move(otherwise));
    excuse_unsupported_since(unsupported_before);
  }
  return result;
}

Expression ExpressionParser::logical(Rule operand, std::string_view word, Kind kind) {
  Expression result = (this->*operand)();
  while (accept(word)) result = node_of(kind, std::move(result), (this->*operand)());
  return result;
}

Expression ExpressionParser::disjunction() { return logical(&ExpressionParser::conjunction, "or", Kind::kOr); }

Expression ExpressionParser::conjunction() { return logical(&ExpressionParser::negation, "and", Kind::kAnd); }

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nested nested(*this);
  return node_of(Kind::kNot, negation());
}

std::optional<Operator> ExpressionParser::accept_operator(std::initializer_list<Spelling> spellings) {
  for (const Spelling& spelling : spellings) {
    if (accept(spelling.symbol)) return spelling.operation;
  }
  return std::nullopt;
}

Expression ExpressionParser::comparison() {
  std::vector<Expression> operands;
  std::vector<Operator> operators;
  operands.push_back(sum());
  while (const auto operation = accept_operator({{"==", Operator::kEqual},
                                                 {"!=", Operator::kNotEqual},
                                                 {"<", Operator::kLess},
                                                 {"<=", Operator::kLessOrEqual},
                                                 {">", Operator::kGreater},
                                                 {">=", Operator::kGreaterOrEqual},
                                                 {"in", Operator::kIn},
                                                 {"not", Operator::kNotIn}})) {
    if (operation == Operator::kNotIn) expect("in");
    operators.push_back(*operation);
    operands.push_back(sum());
  }
  if (operators.empty()) return std::move(operands.front());
  Expression result = node(Kind::kComparison, std::move(operands));
  result.operators = std::move(operators);
  return result;
}

Expression ExpressionParser::arithmetic(Rule operand, std::initializer_list<Spelling> spellings) {
  Expression result = (this->*operand)();
  while (const auto operation = accept_operator(spellings)) {
    result = node_of(Kind::kArithmetic, std::move(result), (this->*operand)());
    result.operators = {*operation};
  }
  return result;
}

Expression ExpressionParser::sum() {
  return arithmetic(&ExpressionParser::concatenation, {{"+", Operator::kAdd}, {"-", Operator::kSubtract}});
}

Expression ExpressionParser::concatenation() {
  std::vector<Expression> parts;
  parts.push_back(product());
  while (accept("~")) parts.push_back(product());
  if (parts.size() == 1) return std::move(parts.front());
  return node(Kind::kConcatenate, std::move(parts));
}

Expression ExpressionParser::product() {
  return arithmetic(
      &ExpressionParser::power,
      {{"*", Operator::kMultiply}, {"/", Operator::kDivide}, {"//", Operator::kFloorDivide}, {"%", Operator::kModulo}});
}

Expression ExpressionParser::power() { return arithmetic(&ExpressionParser::filtered, {{"**", Operator::kPower}}); }

Expression ExpressionParser::filtered() {
  const Nested nested(*this);
  Expression result = signed_operand();
  while (true) {
    if (accept("|")) {
      result = filter(std::move(result));
    } else if (accept("is")) {
      result = test(std::move(result));
    } else if (at("(")) {
      result = call(Kind::kCall, std::move(result));
    } else {
      return result;
    }
  }
}

Expression ExpressionParser::signed_operand() {
  if (!at("-") && !at("+")) return postfix(primary());
  const Nested nested(*this);
  const bool negative = next().text == "-";
  Expression negated = node_of(Kind::kNegate, signed_operand());
  if (negative) return negated;
  return node_of(Kind::kNegate, std::move(negated));
}

Expression ExpressionParser::postfix(Expression owner) {
  while (true) {
    if (at("(")) {
      owner = call(Kind::kCall, std::move(owner));
    } else if (accept("[")) {
      owner = subscript(std::move(owner));
    } else if (!accept(".")) {
      return owner;
    } else if (peek().kind == Token::Kind::kInteger) {
      owner = node_of(Kind::kItem, std::move(owner), number());
    } else {
      owner = node_of(Kind::kAttribute, std::move(owner));
      owner.name = expect_name();
    }
  }
}

Expression ExpressionParser::subscript(Expression owner) {
  const auto bound = [&] { return at(":") || at("]") ? constant(Value(None{})) : expression(); };
  Expression start = bound();
  if (accept("]")) return node_of(Kind::kItem, std::move(owner), std::move(start));
  if (!accept(":")) fail_expecting("']'");
  Expression stop = bound();
  Expression step = accept(":") ? bound() : constant(Value(None{}));
  expect("]");
  return node_of(Kind::kSlice, std::move(owner), std::move(start), std::move(stop), std::move(step));
}

Expression ExpressionParser::number() {
  const Token& token = next();
  return constant(token.kind == Token::Kind::kInteger ? number_of<int64_t>(token) : number_of<double>(token));
}

Expression ExpressionParser::primary() {
  if (accept("true") || accept("True")) return constant(Value(true));
  if (accept("false") || accept("False")) return constant(Value(false));
  if (accept("none") || accept("None")) return constant(Value(None{}));
  if (peek().kind == Token::Kind::kName) return variable();
  if (peek().kind == Token::Kind::kString) return constant(Value::view(next().text));
  if (peek().kind == Token::Kind::kInteger || peek().kind == Token::Kind::kFloat) return number();
  std::vector<Expression> items;
  if (accept("[")) {
    list_until("]", [&] { items.push_back(expression()); });
    return node(Kind::kList, std::move(items));
  }
  if (accept("{")) {
    list_until("}", [&] {
      items.push_back(expression());
      expect(":");
      items.push_back(expression());
    });
    return node(Kind::kMapping, std::move(items));
  }
  if (!accept("(")) fail_expecting("a value");
  Expression inner = at(")") ? node(Kind::kTuple, {}) : expressions();
  expect(")");
  return inner;
}

/// Reads the arguments in parentheses, if there are any.
Expression ExpressionParser::call(Kind kind, Expression subject) {
  const int line = peek().line;
  std::vector<Expression> operands;
  std::vector<std::string_view> labels;
  operands.push_back(std::move(subject));
  if (accept("(")) {
    list_until(")", [&] {
      const bool named = peek().kind == Token::Kind::kName && at("=", 1);
      labels.push_back(named || at("*") || at("**") ? std::string_view(next().text) : "");
      if (named) next();
      operands.push_back(expression());
    });
  }
  Expression result = node(kind, std::move(operands));
  result.line = line;
  result.labels = std::move(labels);
  return result;
}

void ExpressionParser::resolve(Expression& use, const Token& name, Function function) {
  use.name = name.text;
  use.line = name.line;
  use.function = function;
  if (function == nullptr) unsupported_.push_back({.kind = use.kind, .line = use.line, .name = use.name});
}

Expression ExpressionParser::filter(Expression subject) {
  const Token& name = peek();
  const Function function = find_filter(expect_name());
  Expression result = call(Kind::kFilter, std::move(subject));
  resolve(result, name, function);
  return result;
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = accept("not");
  const Token& name = peek();
  const Function function = find_test(expect_name());
  // One argument needs no parentheses: `x is divisibleby 3`.
  const bool bare = peek().kind == Token::Kind::kSymbol ? at("[") || at("{") : !at("else") && !at("or") && !at("and");
  Expression result =
      bare ? node_of(Kind::kTest, std::move(subject), postfix(primary())) : call(Kind::kTest, std::move(subject));
  if (bare) result.labels = {""};
  resolve(result, name, function);
  if (negated) return node_of(Kind::kNot, std::move(result));
  return result;
}

}  // namespace dpo::jinja
