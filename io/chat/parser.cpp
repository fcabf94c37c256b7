#include "io/chat/parser.hpp"

#include <algorithm>

#include "io/chat/expression_parser.hpp"
#include "io/chat/template_error.hpp"

namespace dpo::jinja {
namespace {

using Kind = Statement::Kind;

class Parser : ExpressionParser {
 public:
  explicit Parser(Program& program) : ExpressionParser(program) {}

  std::vector<Statement> whole_template() {
    std::vector<Statement> statements;
    while (peek().kind != Token::Kind::kEnd) statements.push_back(statement());
    refuse_unsupported();
    return statements;
  }

 private:
  /// Closes the current tag and reads up to the name of one of `endings`, of which the last ends `owner`.
  std::vector<Statement> body_of(const Statement& owner, std::initializer_list<std::string_view> endings) {
    const Nested nested(*this);
    accept(":");
    expect("%}");
    std::vector<Statement> statements;
    while (!at("{%") ||
           std::none_of(endings.begin(), endings.end(), [&](std::string_view end) { return at(end, 1); })) {
      if (peek().kind == Token::Kind::kEnd) fail_at(owner.line, "the tag has no '{}'", *std::rbegin(endings));
      statements.push_back(statement());
    }
    next();
    return statements;
  }

  std::vector<Statement> closed_body(const Statement& owner, std::string_view ending) {
    std::vector<Statement> statements = body_of(owner, {ending});
    next();
    return statements;
  }

  /// A body that Jinja runs as a function, so that it cannot leave a loop around it.
  void function_body(Statement& owner, std::string_view ending) {
    const int outer_loops = std::exchange(open_loops_, 0);
    const Token* first = &peek();
    owner.body = closed_body(owner, ending);
    open_loops_ = outer_loops;
    const auto names = [&](Slot slot) {
      return std::any_of(first, &peek(), [&](const Token& token) {
        return token.kind == Token::Kind::kName && token.text == kImplicitNames.at(slot);
      });
    };
    owner.takes_varargs = names(kVarargsSlot);
    owner.takes_kwargs = names(kKwargsSlot);
  }

  Statement statement() {
    Statement result{.line = peek().line};
    if (peek().kind == Token::Kind::kText) {
      result.value = constant(Value::view(next().text));
    } else if (accept("{{")) {
      result.value = expressions();
      expect("}}");
    } else {
      expect("{%");
      read_tag(expect_name(), result);
      expect("%}");
    }
    return result;
  }

  void read_tag(std::string_view name, Statement& result) {
    if (name == "if") return read_if(result);
    if (name == "for") return read_for(result);
    if (name == "set") return read_set(result);
    if (name == "macro") return read_macro(result);
    if (name == "call") return read_call(result);
    if (name == "filter") return read_filter(result);
    if (name == "with") return read_with(result);
    if (name == "generation") {  // marks the assistant's text, and changes nothing in it
      result.kind = Kind::kWith;
      return function_body(result, "endgeneration");
    }
    if (name == "break" || name == "continue") {
      if (open_loops_ == 0) fail_at(result.line, "'{}' is outside a loop", name);
      result.kind = name == "break" ? Kind::kBreak : Kind::kContinue;
      return;
    }
    if (name.starts_with("end") || name == "else" || name == "elif") {
      fail_at(result.line, "'{}' does not belong to the tag that is open", name);
    }
    fail_at(result.line, "the tag '{}' is not supported", name);
  }

  void read_if(Statement& result) {
    result.kind = Kind::kIf;
    const size_t unsupported_before = count_unsupported();
    do {
      Statement& branch = result.body.emplace_back(Statement{.kind = Kind::kBranch, .line = peek().line});
      branch.value = expressions();
      branch.body = body_of(result, {"elif", "else", "endif"});
    } while (accept("elif"));
    if (accept("else")) result.otherwise = body_of(result, {"endif"});
    expect("endif");
    excuse_unsupported_since(unsupported_before);
  }

  void read_for(Statement& result) {
    result.kind = Kind::kFor;
    result.target = targets();
    expect("in");
    result.value = expressions(false);
    if (accept("if")) result.condition = expression();
    if (at("recursive")) fail_at(result.line, "a 'recursive' loop is not supported");
    ++open_loops_;
    result.body = body_of(result, {"else", "endfor"});
    --open_loops_;
    if (accept("else")) result.otherwise = body_of(result, {"endfor"});
    expect("endfor");
  }

  void read_set(Statement& result) {
    result.target = targets();
    if (accept("=")) {
      result.kind = Kind::kSet;
      result.value = expressions();
      return;
    }
    result.kind = Kind::kSetBlock;
    result.value = more_filters(node(Expression::Kind::kCaptured, {}));
    result.body = closed_body(result, "endset");
  }

  void read_filter(Statement& result) {
    result.kind = Kind::kFilter;
    result.value = more_filters(filter(node(Expression::Kind::kCaptured, {})));
    result.body = closed_body(result, "endfilter");
  }

  void read_with(Statement& result) {
    result.kind = Kind::kWith;
    while (!at("%}")) {
      if (!result.parameters.empty()) expect(",");
      Expression target = targets();
      expect("=");
      result.parameters.push_back({std::move(target), expression()});
    }
    result.body = closed_body(result, "endwith");
  }

  void read_macro(Statement& result) {
    result.kind = Kind::kMacro;
    result.target = variable();
    result.parameters = signature();
    function_body(result, "endmacro");
  }

  void read_call(Statement& result) {
    result.kind = Kind::kCallBlock;
    if (at("(")) result.parameters = signature();
    result.value = expression();
    if (result.value.kind != Expression::Kind::kCall) fail_at(result.line, "the tag 'call' needs a call of a macro");
    function_body(result, "endcall");
  }

  std::vector<Parameter> signature() {
    std::vector<Parameter> parameters;
    expect("(");
    list_until(")", [&] {
      parameters.push_back({variable(), std::nullopt});
      if (accept("=")) parameters.back().value = expression();
    });
    return parameters;
  }

  Expression more_filters(Expression subject) {
    while (accept("|")) subject = filter(std::move(subject));
    return subject;
  }

  /// What is assigned to: a variable, a namespace's attribute, or a tuple of those.
  Expression targets() {
    std::vector<Expression> items;
    items.push_back(target());
    if (!at(",")) return std::move(items.front());
    while (accept(",") && !at(")")) items.push_back(target());
    return node(Expression::Kind::kTuple, std::move(items));
  }

  Expression target() {
    if (accept("(")) {
      const Nested nested(*this);
      Expression inner = targets();
      expect(")");
      return inner;
    }
    Expression result = variable();
    if (!accept(".")) return result;
    Expression attribute = node_of(Expression::Kind::kAttribute, std::move(result));
    attribute.name = expect_name();
    return attribute;
  }

  int open_loops_ = 0;
};

}  // namespace

Program parse(std::string_view source) {
  Program program{.tokens = tokenize(source)};
  program.body = Parser(program).whole_template();
  return program;
}

}  // namespace dpo::jinja
