#pragma once

#include <initializer_list>
#include <map>
#include <string_view>
#include <vector>

#include "io/chat/syntax.hpp"

namespace dpo::jinja {

/// Jinja's expression grammar, and the position in the tokens that the statement parser shares.
class ExpressionParser {
 protected:
  /// Counts one level of nesting for as long as it lives.
  class Nested {
   public:
    explicit Nested(ExpressionParser& parser);
    ~Nested() { --parser_.nesting_; }
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;

   private:
    ExpressionParser& parser_;
  };

  /// Reads `program.tokens` and fills `program.names`.
  explicit ExpressionParser(Program& program);

  [[nodiscard]] const Token& peek(size_t ahead = 0) const;
  const Token& next();
  /// These three match a name or a symbol.
  [[nodiscard]] bool at(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  std::string_view expect_name();
  [[noreturn]] void fail_expecting(std::string_view wanted) const;

  /// Calls `item` for each item of a list with commas, and passes its closing bracket.
  template <class ReadItem>
  void list_until(std::string_view closing, ReadItem item) {
    while (!accept(closing)) {
      item();
      if (!at(closing)) expect(",");
    }
  }

  Expression expression();
  /// Expressions with commas between them make a tuple. The subject of a `for` leaves an `if` to the loop.
  Expression expressions(bool with_conditional = true);
  Expression variable();
  Expression filter(Expression subject);
  [[nodiscard]] Expression constant(Value value) const;
  [[nodiscard]] Expression node(Expression::Kind kind, std::vector<Expression> operands) const;
  template <class... Operands>
  [[nodiscard]] Expression node_of(Expression::Kind kind, Operands... operands) const {
    std::vector<Expression> all;
    (all.push_back(std::move(operands)), ...);
    return node(kind, std::move(all));
  }

  /// Jinja lets a branch name a filter or test that it lacks, so long as the branch does not run.
  [[nodiscard]] size_t count_unsupported() const { return unsupported_.size(); }
  void excuse_unsupported_since(size_t count) { unsupported_.resize(count); }
  void refuse_unsupported() const;

 private:
  struct Spelling {
    std::string_view symbol;
    Operator operation;
  };
  using Rule = Expression (ExpressionParser::*)();

  std::optional<Operator> accept_operator(std::initializer_list<Spelling> spellings);
  Expression arithmetic(Rule operand, std::initializer_list<Spelling> spellings);
  Expression logical(Rule operand, std::string_view word, Expression::Kind kind);

  // From the loosest binding to the tightest.
  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression sum();
  Expression concatenation();
  Expression product();
  Expression power();
  Expression filtered();
  Expression signed_operand();
  Expression postfix(Expression owner);
  Expression primary();

  Expression number();
  Expression subscript(Expression owner);
  Expression test(Expression subject);
  Expression call(Expression::Kind kind, Expression subject);
  void resolve(Expression& use, const Token& name, Function function);

  Program& program_;
  std::map<std::string_view, Slot> slots_;
  std::vector<Expression> unsupported_;
  size_t position_ = 0;
  int nesting_ = 0;
};

}  // namespace dpo::jinja
