#include "io/chat/evaluator.hpp"

#include <algorithm>

#include "io/chat/access.hpp"
#include "io/chat/loop.hpp"
#include "io/chat/printing.hpp"
#include "io/chat/template_error.hpp"

namespace dpo::jinja {
namespace {

/// The variables of the template, of a loop's turn or of a macro's call. An `if` has none of its own.
class Scope {
 public:
  Scope(Workspace& space, const Scope* outer) : outer_(outer), bindings_(&space) {}

  const Value* find(Workspace& space, Slot slot) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->outer_) {
      space.spend(scope->bindings_.size() / kBindingsInStep);
      for (const Binding& binding : scope->bindings_) {
        if (binding.slot == slot) return &binding.value;
      }
    }
    return nullptr;
  }

  void set(Workspace& space, Slot slot, const Value& value) {
    space.spend(bindings_.size() / kBindingsInStep);
    for (Binding& binding : bindings_) {
      if (binding.slot != slot) continue;
      binding.value = value;
      return;
    }
    bindings_.push_back({slot, value});
  }

  void clear() { bindings_.clear(); }

 private:
  static constexpr size_t kBindingsInStep = 16;
  struct Binding {
    Slot slot;
    Value value;
  };

  const Scope* outer_;
  std::pmr::vector<Binding> bindings_;
};

enum class Flow : uint8_t { kOn, kBreak, kContinue };

class Evaluator {
 public:
  Evaluator(Workspace& space, Values globals) : space_(space), globals_(globals) {}

  std::string run(const Program& program) {
    try {
      execute(program.body, inside(nullptr));
    } catch (TemplateError& error) {
      error.line = line_;
      throw;
    }
    return std::move(output_);
  }

 private:
  class Macro final : public Object {
   public:
    Macro(Evaluator& evaluator, const Statement& definition, const Scope& home)
        : evaluator_(evaluator), definition_(definition), home_(home) {}

    [[nodiscard]] std::string_view description() const override { return "a macro"; }
    [[nodiscard]] bool is_callable() const override { return true; }
    Value call(const Call& call) override {
      Scope& scope = evaluator_.inside(&home_);
      evaluator_.bind_parameters(definition_, call, scope);
      return evaluator_.capture(definition_.body, scope).text;
    }

   private:
    Evaluator& evaluator_;
    const Statement& definition_;
    const Scope& home_;
  };

  class ForLoop final : public Loop {
   public:
    ForLoop(Evaluator& evaluator, const Statement& statement, const Scope& outer, Values candidates)
        : Loop(evaluator.space_, candidates, statement.condition.has_value()),
          evaluator_(evaluator),
          statement_(statement),
          scope_(evaluator.space_, &outer) {}

   private:
    bool accepts(const Value& candidate) override {
      evaluator_.assign(statement_.target, candidate, scope_);
      return evaluator_.evaluate(statement_.condition.value(), scope_).truthy();
    }

    Evaluator& evaluator_;
    const Statement& statement_;
    Scope scope_;
  };

  struct Captured {
    Value text;
    Flow flow;
  };

  /// Scopes live in the workspace, because a macro may outlive the one that it was defined in.
  Scope& inside(const Scope* outer) { return *space_.make<Scope>(space_, outer); }

  void print(const Value& value) { space_.append(output_, to_text(space_, value)); }

  Flow execute(const std::vector<Statement>& statements, Scope& scope) {
    const Workspace::Level level(space_);
    for (const Statement& statement : statements) {
      if (const Flow flow = execute(statement, scope); flow != Flow::kOn) return flow;
    }
    return Flow::kOn;
  }

  Flow execute(const Statement& statement, Scope& scope) {
    using Kind = Statement::Kind;
    line_ = statement.line;
    switch (statement.kind) {
      case Kind::kIf: return execute_if(statement, scope);
      case Kind::kBranch: return execute(statement.body, scope);
      case Kind::kFor: return execute_for(statement, scope);
      case Kind::kBreak: return Flow::kBreak;
      case Kind::kContinue: return Flow::kContinue;
      case Kind::kSetBlock:
      case Kind::kFilter: return execute_filtered(statement, scope);
      case Kind::kWith: return execute_with(statement, scope);
      case Kind::kPrint: print(evaluate(statement.value, scope)); break;
      case Kind::kSet: assign(statement.target, evaluate(statement.value, scope), scope); break;
      case Kind::kMacro: assign(statement.target, make_object<Macro>(space_, *this, statement, scope), scope); break;
      case Kind::kCallBlock:
        print(evaluate_call(statement.value, scope, make_object<Macro>(space_, *this, statement, scope)));
        break;
    }
    return Flow::kOn;
  }

  Flow execute_if(const Statement& statement, Scope& scope) {
    for (const Statement& branch : statement.body) {
      if (evaluate(branch.value, scope).truthy()) return execute(branch, scope);
    }
    return execute(statement.otherwise, scope);
  }

  Flow execute_for(const Statement& statement, Scope& outer) {
    Loop* loop = space_.make<ForLoop>(*this, statement, outer, iterate(space_, evaluate(statement.value, outer)));
    Scope& scope = inside(&outer);
    bool finished_a_turn = false;  // Jinja runs `else` unless a turn reaches the end of the body
    for (Flow flow = Flow::kOn; flow != Flow::kBreak && loop->advance();) {
      line_ = statement.line;
      scope.clear();
      scope.set(space_, kLoopSlot, Value(static_cast<Object*>(loop)));
      assign(statement.target, loop->item(), scope);
      flow = execute(statement.body, scope);
      finished_a_turn = finished_a_turn || flow == Flow::kOn;
    }
    scope.clear();
    return finished_a_turn ? Flow::kOn : execute(statement.otherwise, scope);
  }

  Flow execute_with(const Statement& statement, Scope& outer) {
    Scope& scope = inside(&outer);
    for (const Parameter& parameter : statement.parameters) {
      assign(parameter.variable, evaluate(parameter.value.value(), outer), scope);
    }
    return execute(statement.body, scope);
  }

  Flow execute_filtered(const Statement& statement, Scope& scope) {
    const Captured block = capture(statement.body, inside(&scope));
    if (block.flow != Flow::kOn) return block.flow;
    captured_ = block.text;
    const Value result = evaluate(statement.value, scope);
    if (statement.kind == Statement::Kind::kSetBlock) {
      assign(statement.target, result, scope);
    } else {
      print(result);
    }
    return Flow::kOn;
  }

  Captured capture(const std::vector<Statement>& body, Scope& scope) {
    const size_t start = output_.size();
    const Flow flow = execute(body, scope);
    const Value text = make_text(space_, std::string_view(output_).substr(start));
    output_.resize(start);
    return {text, flow};
  }

  void assign(const Expression& target, const Value& value, Scope& scope) {
    if (target.kind == Expression::Kind::kVariable) return scope.set(space_, target.slot, value);
    if (target.kind == Expression::Kind::kAttribute) {
      const Value owner = evaluate(target.operands[0], scope);
      if (!owner.is<Object*>()) owner.fail_as("a namespace");
      return owner.get<Object*>()->assign(target.name, value);
    }
    const Values items = iterate(space_, value);
    if (items.size() != target.operands.size()) {
      fail("{} values are unpacked into {} names", items.size(), target.operands.size());
    }
    for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i], scope);
  }

  void bind_parameters(const Statement& macro, const Call& call, Scope& scope) {
    const std::vector<Parameter>& parameters = macro.parameters;
    const size_t placed = std::min(call.positional.size(), parameters.size());
    if (call.positional.size() > placed && !macro.takes_varargs) {
      fail("the macro '{}' takes {} arguments and is given {}", macro.target.name, placed, call.positional.size());
    }
    space_.spend(parameters.size() * call.keywords.size());
    std::vector<Keyword> unplaced(call.keywords.begin(), call.keywords.end());
    const auto take = [&](std::string_view name) -> Argument {
      const auto found =
          std::find_if(unplaced.begin(), unplaced.end(), [&](const Keyword& k) { return k.name == name; });
      if (found == unplaced.end()) return std::nullopt;
      const Value value = found->value;
      unplaced.erase(found);
      return value;
    };
    if (const Argument caller = take(kImplicitNames[kCallerSlot])) scope.set(space_, kCallerSlot, *caller);

    std::vector<const Parameter*> defaulted;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Expression& variable = parameters[i].variable;
      const Argument argument = i < placed ? call.positional[i] : take(variable.name);
      scope.set(space_, variable.slot, argument.value_or(Value(Undefined{variable.name})));
      if (!argument && parameters[i].value) defaulted.push_back(&parameters[i]);
    }
    for (const Parameter* parameter : defaulted) {
      assign(parameter->variable, evaluate(parameter->value.value(), scope), scope);
    }
    bind_extras(macro, call.positional.subspan(placed), unplaced, scope);
  }

  void bind_extras(const Statement& macro, Values positional, std::span<const Keyword> keywords, Scope& scope) {
    if (macro.takes_varargs) scope.set(space_, kVarargsSlot, make_sequence(space_, Sequence::Kind::kTuple, positional));
    if (macro.takes_kwargs) {
      scope.set(space_, kKwargsSlot, make_mapping(space_, keywords));
    } else if (!keywords.empty()) {
      fail("the macro '{}' has no parameter '{}' left to fill", macro.target.name, keywords.front().name);
    }
  }

  Value evaluate(const Expression& expression, Scope& scope) {
    using Kind = Expression::Kind;
    const Workspace::Level level(space_);
    const auto operand = [&](size_t index) { return evaluate(expression.operands[index], scope); };
    switch (expression.kind) {
      case Kind::kConstant: return expression.constant;
      case Kind::kCaptured: return captured_;
      case Kind::kVariable: {
        const Value* local = scope.find(space_, expression.slot);
        return local != nullptr ? *local : globals_[expression.slot];
      }
      case Kind::kNot: return Value(!operand(0).truthy());
      case Kind::kAnd:
      case Kind::kOr: {
        const Value left = operand(0);
        return left.truthy() == (expression.kind == Kind::kOr) ? left : operand(1);
      }
      case Kind::kConditional: return operand(operand(0).truthy() ? 1 : 2);
      case Kind::kComparison: return evaluate_comparison(expression, scope);
      case Kind::kConcatenate: return evaluate_concatenation(expression, scope);
      case Kind::kList:
      case Kind::kTuple:
      case Kind::kMapping: return evaluate_collection(expression, scope);
      case Kind::kCall: return evaluate_call(expression, scope, std::nullopt);
      case Kind::kFilter:
      case Kind::kTest: return evaluate_builtin(expression, scope);
      default: return evaluate_operation(expression, scope);
    }
  }

  /// The operations that need all of their few operands.
  Value evaluate_operation(const Expression& expression, Scope& scope) {
    using Kind = Expression::Kind;
    std::array<Value, 4> values;
    for (size_t i = 0; i < expression.operands.size(); ++i) values.at(i) = evaluate(expression.operands[i], scope);
    line_ = expression.line;
    switch (expression.kind) {
      case Kind::kAttribute: return get_attribute(space_, values[0], expression.name);
      case Kind::kItem: return get_item(space_, values[0], values[1]);
      case Kind::kSlice: return get_slice(space_, values[0], values[1], values[2], values[3]);
      case Kind::kNegate: return negate(space_, values[0]);
      default: return compute(space_, expression.operators[0], values[0], values[1]);
    }
  }

  Value evaluate_comparison(const Expression& expression, Scope& scope) {
    Value left = evaluate(expression.operands[0], scope);
    for (size_t i = 0; i < expression.operators.size(); ++i) {
      const Value right = evaluate(expression.operands[i + 1], scope);
      line_ = expression.line;
      if (!compare(space_, expression.operators[i], left, right)) return Value(false);
      left = right;
    }
    return Value(true);
  }

  Value evaluate_concatenation(const Expression& expression, Scope& scope) {
    std::string_view text;
    for (const Expression& part : expression.operands) {
      const std::string_view more = to_text(space_, evaluate(part, scope));
      text = text.empty() ? more : space_.join(text, more);
    }
    return Value(text);
  }

  Value evaluate_collection(const Expression& expression, Scope& scope) {
    const std::span<Value> items = space_.make_array<Value>(expression.operands.size());
    for (size_t i = 0; i < items.size(); ++i) items[i] = evaluate(expression.operands[i], scope);
    if (expression.kind == Expression::Kind::kList) return Value(space_.make<Sequence>(Sequence::Kind::kList, items));
    if (expression.kind == Expression::Kind::kTuple) return Value(space_.make<Sequence>(Sequence::Kind::kTuple, items));
    std::vector<Entry> entries;
    for (size_t i = 0; i < items.size(); i += 2) entries.push_back({items[i], items[i + 1]});
    return make_mapping(space_, entries);
  }

  struct Arguments {
    std::pmr::vector<Value> positional;
    std::pmr::vector<Keyword> keywords;
  };

  Arguments evaluate_arguments(const Expression& expression, Scope& scope) {
    Arguments arguments{std::pmr::vector<Value>(&space_), std::pmr::vector<Keyword>(&space_)};
    for (size_t i = 0; i < expression.labels.size(); ++i) {
      const std::string_view label = expression.labels[i];
      const Value value = evaluate(expression.operands[i + 1], scope);
      if (label.empty()) {
        arguments.positional.push_back(value);
      } else if (label == "*") {
        for (const Value& item : iterate(space_, value)) arguments.positional.push_back(item);
      } else if (label == "**") {
        for (const Entry& entry : value.as_mapping().entries) {
          arguments.keywords.push_back({entry.key.as_text(), entry.value});
        }
      } else {
        arguments.keywords.push_back({label, value});
      }
    }
    line_ = expression.line;
    return arguments;
  }

  Value evaluate_builtin(const Expression& expression, Scope& scope) {
    const Value subject = evaluate(expression.operands[0], scope);
    const Arguments arguments = evaluate_arguments(expression, scope);
    if (expression.function == nullptr) {
      fail("the {} '{}' is not supported", expression.kind == Expression::Kind::kTest ? "test" : "filter",
           expression.name);
    }
    return expression.function({space_, subject, arguments.positional, arguments.keywords});
  }

  Value evaluate_call(const Expression& expression, Scope& scope, const Argument& caller) {
    const Value callee = evaluate_callee(expression.operands[0], scope);
    Arguments arguments = evaluate_arguments(expression, scope);
    if (caller) arguments.keywords.push_back({kImplicitNames[kCallerSlot], *caller});
    if (!callee.is<Object*>()) callee.fail_as("a function");
    const Value result = callee.get<Object*>()->call({space_, {}, arguments.positional, arguments.keywords});
    line_ = expression.line;
    return result;
  }

  Value evaluate_callee(const Expression& callee, Scope& scope) {
    const bool is_method = callee.kind == Expression::Kind::kAttribute;
    const Value first = evaluate(is_method ? callee.operands[0] : callee, scope);
    line_ = callee.line;
    const Value function = is_method ? get_attribute(space_, first, callee.name) : first;
    if (!function.is<Undefined>()) return function;
    if (is_method) fail("the method '{}' is not supported on {}", callee.name, first.description());
    fail("the function '{}' is not supported or not defined", function.get<Undefined>().name);
  }

  Workspace& space_;
  Values globals_;
  std::string output_;
  Value captured_;
  int line_ = 1;
};

}  // namespace

std::string render(const Program& program, Workspace& space, Values globals) {
  return Evaluator(space, globals).run(program);
}

}  // namespace dpo::jinja
