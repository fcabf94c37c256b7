#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "io/chat/builtins.hpp"
#include "io/chat/lexer.hpp"
#include "io/chat/operators.hpp"
#include "io/chat/value.hpp"

namespace dpo::jinja {

/// A variable's place in Program::names.
using Slot = size_t;

/// The variables that loops and macros define by themselves have the first slots.
constexpr std::array<std::string_view, 4> kImplicitNames = {"loop", "caller", "varargs", "kwargs"};
constexpr Slot kLoopSlot = 0;
constexpr Slot kCallerSlot = 1;
constexpr Slot kVarargsSlot = 2;
constexpr Slot kKwargsSlot = 3;

struct Expression {
  /// Each with its operands.
  enum class Kind : uint8_t {
    kConstant,
    kVariable,
    kCaptured,     // the text of the block that a filter is applied to
    kList,         // items
    kTuple,        // items
    kMapping,      // key, value, key, value, ...
    kAttribute,    // owner
    kItem,         // owner, key
    kSlice,        // owner, start, stop, step
    kCall,         // callee, arguments
    kFilter,       // subject, arguments
    kTest,         // subject, arguments
    kNegate,       // number
    kArithmetic,   // left, right
    kComparison,   // two or more
    kConcatenate,  // two or more
    kNot,          // condition
    kAnd,          // left, right
    kOr,           // left, right
    kConditional,  // condition, then, otherwise
  };

  Kind kind = Kind::kConstant;
  int line = 0;
  int height = 0;
  Value constant;
  /// Of a variable, an attribute, a filter or a test.
  std::string_view name;
  Slot slot = 0;
  /// Null for a filter or test that is not supported, in a branch that may never run.
  Function function = nullptr;
  std::vector<Expression> operands;
  /// One between each two operands.
  std::vector<Operator> operators;
  /// One for each argument: its keyword, "*", "**" or nothing.
  std::vector<std::string_view> labels;
};

struct Parameter {
  Expression variable;
  std::optional<Expression> value;
};

struct Statement {
  /// Each with the fields that it uses.
  enum class Kind : uint8_t {
    kPrint,   // value
    kIf,      // body, which holds a branch for `if` and each `elif`; otherwise
    kBranch,  // value, body
    kFor,     // target, value, condition, body, otherwise
    kBreak,
    kContinue,
    kSet,        // target, value
    kSetBlock,   // target, body, and the filters in value
    kFilter,     // body, and the filters in value
    kWith,       // parameters, body
    kMacro,      // target, parameters, body
    kCallBlock,  // parameters, body, and the call in value
  };

  Kind kind = Kind::kPrint;
  int line = 0;
  Expression target;
  Expression value;
  std::optional<Expression> condition;
  std::vector<Parameter> parameters;
  /// A macro takes extra arguments only if its body names `varargs` or `kwargs`.
  bool takes_varargs = false;
  bool takes_kwargs = false;
  std::vector<Statement> body;
  std::vector<Statement> otherwise;
};

/// Move it, never copy it: its names and constants point into its tokens.
struct Program {
  std::vector<Token> tokens;
  std::vector<std::string_view> names;
  std::vector<Statement> body;
};

}  // namespace dpo::jinja
