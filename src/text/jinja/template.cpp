// The evaluator: walks a template's syntax tree.

#include "text/jinja/template.h"

#include <deque>

#include "base/fail.h"
#include "text/jinja/builtins.h"
#include "text/jinja/lexer.h"
#include "text/jinja/limits.h"
#include "text/jinja/parser.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace basalt::jinja {
namespace {

constexpr size_t kNamespaceSteps = 20;  // They live until the end of the render.

// How a statement ended.
enum class Flow : uint8_t { kNormal, kBreak, kContinue };

// The variables of the template, of one call of a macro, or of one turn of a loop.
struct Scope {
  Dict variables;
  const Scope* parent;  // Where names are looked up next.
  const Scope* caller;  // The scope that was running before. It differs from `parent` in a macro.
  int64_t id;
};

class Evaluator {
 public:
  [[nodiscard]] int line() const { return line_; }

  Value render(const Node& root, const Dict& variables) {
    const Budget budget;
    Scope globals{variables, nullptr, nullptr, 0};
    Writer out;
    execute(root, globals, out);
    return std::move(out).finish();
  }

 private:
  Scope inner_scope(const Scope& outer) { return {{}, &outer, &outer, ++last_scope_id_}; }

  Nesting enter(const Node& node) {
    line_ = node.line;
    spend(1);
    return {depth_, kMaxEvaluationDepth, "macro calls and blocks"};
  }

  Flow execute(const Node& node, Scope& scope, Writer& out) {
    const Nesting nesting = enter(node);
    const std::vector<Node>& children = node.children;
    switch (node.form) {
      case Form::kBlock:
        for (const Node& child : children) {
          if (const Flow flow = execute(child, scope, out); flow != Flow::kNormal) return flow;
        }
        break;
      case Form::kIf:
        for (size_t i = 0; i < children.size(); i += 2) {
          if (evaluate(children[i], scope).is_true()) return execute(children[i + 1], scope, out);
        }
        break;
      case Form::kFor:
        return execute_loop(node, scope, out);
      case Form::kSet:
        assign(children[0], evaluate(children[1], scope), scope);
        break;
      case Form::kMacro:
        scope.variables.set(node.value, Value::macro(node, scope.id));
        break;
      case Form::kBreak:
        return Flow::kBreak;
      case Form::kContinue:
        return Flow::kContinue;
      default:
        print(out, evaluate(node, scope));
    }
    return Flow::kNormal;
  }

  Flow execute_loop(const Node& node, const Scope& scope, Writer& out) {
    const Node& target = node.children[0];
    const Value items = passing_items(target, items_of(evaluate(node.children[1], scope)), node.children[2], scope);
    for (size_t i = 0; i < items.as_list().size(); ++i) {
      Scope turn = inner_scope(scope);
      assign(target, items.as_list()[i], turn);
      turn.variables.set(loop_name_, Value::loop(items, i));
      if (execute(node.children[3], turn, out) == Flow::kBreak) break;
    }
    Scope otherwise = inner_scope(scope);
    return items.as_list().empty() ? execute(node.children[4], otherwise, out) : Flow::kNormal;
  }

  Value passing_items(const Node& target, const Value& items, const Node& condition, const Scope& scope) {
    if (condition.form == Form::kLiteral && condition.value.is_true()) return items;
    List passing;
    Scope trial = inner_scope(scope);
    for (const Value& item : items.as_list()) {
      assign(target, item, trial);
      if (evaluate(condition, trial).is_true()) passing.push_back(item);
    }
    return Value::list(std::move(passing));
  }

  void assign(const Node& target, const Value& value, Scope& scope) {
    spend(1);
    if (target.form == Form::kName) return scope.variables.set(target.value, value);
    if (target.form == Form::kAttribute)
      return evaluate(target.children[0], scope).as_namespace().set(target.value, value);
    const Value items = items_of(value);
    if (items.as_list().size() != target.children.size()) {
      fail("cannot unpack {} values into {} names", items.as_list().size(), target.children.size());
    }
    for (size_t i = 0; i < target.children.size(); ++i) assign(target.children[i], items.as_list()[i], scope);
  }

  Value evaluate(const Node& node, const Scope& scope) {
    const Nesting nesting = enter(node);
    const std::vector<Node>& children = node.children;
    switch (node.form) {
      case Form::kName:
        return look_up(node.value, scope);
      case Form::kList:
      case Form::kTuple:
        return Value::list(evaluate_all(node, scope).positional, node.form == Form::kList ? Kind::kList : Kind::kTuple);
      case Form::kDict:
        return Value::dict(Dict::from_alternating(evaluate_all(node, scope).positional));
      case Form::kNot:
        return Value::boolean(!evaluate(children[0], scope).is_true());
      case Form::kNegate:
        return negate(evaluate(children[0], scope));
      case Form::kAnd:
      case Form::kOr:
        return evaluate_logical(node, scope);
      case Form::kConditional:
        return evaluate(children[evaluate(children[1], scope).is_true() ? 0 : 2], scope);
      case Form::kComparison:
        return Value::boolean(evaluate_comparison(node, scope));
      case Form::kChain:
        return evaluate_chain(node, scope);
      case Form::kCapture:
        return capture(children[0], scope);
      default:
        return node.value;
    }
  }

  static Value look_up(const Value& name, const Scope& innermost) {
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->parent) {
      if (const Value* value = scope->variables.find(name)) return *value;
      spend(1);
    }
    return find_method(Kind::kUndefined, name.as_view()) != nullptr ? Value::function(name, {})
                                                                    : Value::undefined(name);
  }

  Arguments evaluate_all(const Node& parent, const Scope& scope) {
    Arguments values;
    for (const Node& child : parent.children) {
      if (child.form == Form::kKeyword) {
        values.named.set(child.value, evaluate(child.children[0], scope));
      } else {
        values.positional.push_back(evaluate(child, scope));
      }
    }
    return values;
  }

  Value evaluate_logical(const Node& node, const Scope& scope) {
    Value result;
    for (const Node& operand : node.children) {
      result = evaluate(operand, scope);
      if (result.is_true() == (node.form == Form::kOr)) break;
    }
    return result;
  }

  bool evaluate_comparison(const Node& node, const Scope& scope) {
    Value left = evaluate(node.children[0], scope);
    for (size_t i = 1; i < node.children.size(); ++i) {
      Value right = evaluate(node.children[i].children[0], scope);
      if (!apply(node.children[i].op, left, right).is_true()) return false;
      left = std::move(right);
    }
    return true;
  }

  Value evaluate_chain(const Node& node, const Scope& scope) {
    Value result = evaluate(node.children[0], scope);
    for (size_t i = 1; i < node.children.size(); ++i) result = follow(node.children[i], std::move(result), scope);
    return result;
  }

  Value follow(const Node& link, Value subject, const Scope& scope) {
    const Nesting nesting = enter(link);
    const Arguments arguments = evaluate_all(link, scope);
    const List& operands = arguments.positional;
    line_ = link.line;
    switch (link.form) {
      case Form::kOperator:
        return apply(link.op, std::move(subject), operands[0]);
      case Form::kAttribute:
        return get_attribute(subject, link.value);
      case Form::kItem:
        return get_item(subject, operands[0]);
      case Form::kSlice:
        return slice(subject, operands[0], operands[1], operands[2]);
      case Form::kFilter:
        return apply_filter(link.value.as_view(), subject, arguments);
      case Form::kCall:
        return subject.is(Kind::kFunction) ? call_function(subject, arguments) : call_macro(subject, arguments, scope);
      default:
        return Value::boolean(apply_test(link.value.as_view(), subject, arguments) == (link.form == Form::kTest));
    }
  }

  Value capture(const Node& block, const Scope& scope) {
    Scope inner = inner_scope(scope);
    Writer out;
    execute(block, inner, out);
    return std::move(out).finish();
  }

  Value call_function(const Value& function, const Arguments& arguments) {
    const std::string_view name = function.as_list()[0].as_view();
    const Value& object = function.as_list()[1];
    Value result = find_method(object.kind(), name)(object, arguments);
    if (name != "namespace") return result;
    spend(kNamespaceSteps);
    return Value::name_space(namespaces_.emplace_back(result.as_dict()));
  }

  Value call_macro(const Value& macro, const Arguments& arguments, const Scope& scope) {
    const Node& definition = macro.as_macro();
    const std::string_view name = definition.value.as_view();
    Scope call = inner_scope(scope);
    while (call.parent != nullptr && call.parent->id != macro.scope_id()) call.parent = call.parent->caller;
    if (call.parent == nullptr) fail("macro '{}' is called outside the block that defines it", name);

    const size_t num_parameters = definition.children.size() - 1;
    size_t num_used = 0;
    for (size_t i = 0; i < num_parameters; ++i) {
      const Node& parameter = definition.children[i];
      const Value* given =
          i < arguments.positional.size() ? &arguments.positional[i] : arguments.named.find(parameter.value);
      call.variables.set(parameter.value, given != nullptr ? *given : evaluate(parameter.children[0], call));
      if (given != nullptr) ++num_used;
    }
    if (num_used != arguments.positional.size() + arguments.named.entries().size()) {
      fail("macro '{}' is given an argument that it does not take", name);
    }
    return evaluate(definition.children.back(), call);
  }

  Value loop_name_ = Value::string("loop");
  std::deque<Dict> namespaces_;
  int64_t last_scope_id_ = 0;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

Template::Template(std::string_view source) : root_(std::make_shared<Node>(parse(source))) {}

MarkedText Template::render(const Dict& variables) const {
  Evaluator evaluator;
  try {
    return evaluator.render(*root_, variables).take_text();
  } catch (const Error& error) {
    fail_at(evaluator.line(), error.what());
  }
}

}  // namespace basalt::jinja
