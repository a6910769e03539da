// Jinja's tests: the NAME in `value is NAME`.

#include "base/fail.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

namespace basalt::jinja {
namespace {

template <Kind... kKinds>
bool is_one_of(const Value& value, const Arguments& /*arguments*/) {
  return (value.is(kKinds) || ...);
}

template <bool kFlag>
bool is_flag(const Value& value, const Arguments& /*arguments*/) {
  return value.is_same_object(Value::boolean(kFlag));
}

template <Operator kOperator>
bool compares(const Value& value, const Arguments& arguments) {
  return apply(kOperator, value, arguments.required(0)).is_true();
}

bool leaves_remainder(const Value& number, const Value& divisor, int64_t remainder) {
  return equal(apply(Operator::kModulo, number, divisor), Value::integer(remainder));
}

}  // namespace

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  using enum Kind;
  using enum Operator;
  static const std::map<std::string_view, bool (*)(const Value&, const Arguments&)> kTests = {
      {"defined", [](const Value& value, const Arguments&) { return !value.is(kUndefined); }},
      {"undefined", is_one_of<kUndefined>},
      {"none", is_one_of<kNone>},
      {"boolean", is_one_of<kBool>},
      {"true", is_flag<true>},
      {"false", is_flag<false>},
      {"integer", is_one_of<kInteger>},
      {"float", is_one_of<kReal>},
      {"number", is_one_of<kBool, kInteger, kReal>},
      {"string", is_one_of<kString>},
      {"mapping", is_one_of<kDict>},
      // Jinja's undefined value has the protocols of an empty container and of a function.
      {"sequence", is_one_of<kUndefined, kString, kList, kTuple, kDict>},
      {"iterable", is_one_of<kUndefined, kString, kList, kTuple, kDict, kIterator, kLoop>},
      {"callable", is_one_of<kUndefined, kMacro, kFunction, kLoop>},
      {"even", [](const Value& value, const Arguments&) { return leaves_remainder(value, Value::integer(2), 0); }},
      {"odd", [](const Value& value, const Arguments&) { return leaves_remainder(value, Value::integer(2), 1); }},
      {"divisibleby", [](const Value& value, const Arguments& a) { return leaves_remainder(value, a.required(0), 0); }},
      {"sameas", [](const Value& value, const Arguments& a) { return value.is_same_object(a.required(0)); }},
      {"in", compares<kIn>},
      {"==", compares<kEqual>},
      {"eq", compares<kEqual>},
      {"equalto", compares<kEqual>},
      {"!=", compares<kNotEqual>},
      {"ne", compares<kNotEqual>},
      {"<", compares<kLess>},
      {"lt", compares<kLess>},
      {"lessthan", compares<kLess>},
      {"<=", compares<kLessOrEqual>},
      {"le", compares<kLessOrEqual>},
      {">", compares<kGreater>},
      {"gt", compares<kGreater>},
      {"greaterthan", compares<kGreater>},
      {">=", compares<kGreaterOrEqual>},
      {"ge", compares<kGreaterOrEqual>},
  };
  const auto found = kTests.find(name);
  if (found == kTests.end()) fail("unknown test '{}'", name);
  return found->second(subject, arguments);
}

}  // namespace basalt::jinja
