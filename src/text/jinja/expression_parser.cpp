#include "text/jinja/expression_parser.h"

#include <algorithm>

#include "base/fail.h"

namespace basalt::jinja {
namespace {

bool is_one_of(const Token& token, std::initializer_list<std::string_view> spellings) {
  return std::ranges::find(spellings, token.spelling) != spellings.end();
}

}  // namespace

Node with_child(Node parent, Node child) {
  parent.children.push_back(std::move(child));
  return parent;
}

Node simplified(Node sequence) { return std::move(sequence.children.size() == 1 ? sequence.children[0] : sequence); }

const Token& ExpressionParser::peek(size_t ahead) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }

const Token& ExpressionParser::take() {
  const Token& token = peek();
  ++next_;
  return token;
}

bool ExpressionParser::accept(std::string_view spelling) {
  if (peek().spelling != spelling) return false;
  take();
  return true;
}

void ExpressionParser::expect(std::string_view spelling) {
  if (!accept(spelling)) fail_expecting(str("'{}'", spelling));
}

Value ExpressionParser::expect_name() {
  if (peek().type != Token::Type::kName) fail_expecting("a name");
  return Value::string(take().spelling);
}

void ExpressionParser::fail_expecting(std::string_view what) const {
  if (peek().type == Token::Type::kEnd) fail("expected {} before the end", what);
  if (peek().spelling.empty()) peek().value.reject(what);
  fail("expected {}, not '{}'", what, peek().spelling);
}

Node ExpressionParser::expression() {
  const Nesting nesting = nest();
  Node result = with_child(node(Form::kConditional), disjunction());
  if (accept("if")) {
    result.children.push_back(disjunction());
    result.children.push_back(accept("else") ? expression() : node(Form::kLiteral));
  }
  return simplified(std::move(result));
}

Node ExpressionParser::tuple_of(Rule element) {
  Node first = (this->*element)();
  if (peek().spelling != ",") return first;
  Node tuple = with_child(node(Form::kTuple), std::move(first));
  while (accept(",") && !is_one_of(peek(), {")", "}}", "%}"})) tuple.children.push_back((this->*element)());
  return tuple;
}

Node ExpressionParser::logical(Form form, std::string_view word, Rule operand) {
  Node result = node(form);
  do {
    result.children.push_back((this->*operand)());
  } while (accept(word));
  return simplified(std::move(result));
}

Node ExpressionParser::operations(Form form, Operators operators, Rule operand) {
  Node result = node(form);
  result.children.push_back((this->*operand)());
  for (;;) {
    const auto* found = std::ranges::find_if(operators, [&](const auto& entry) { return accept(entry.first); });
    if (found == operators.end()) return simplified(std::move(result));
    Node link = node(Form::kOperator);
    link.op = found->second;
    if (link.op == Operator::kNotIn) expect("in");
    result.children.push_back(with_child(std::move(link), (this->*operand)()));
  }
}

// The rules, from the loosest binding to the tightest.

Node ExpressionParser::disjunction() { return logical(Form::kOr, "or", &ExpressionParser::conjunction); }
Node ExpressionParser::conjunction() { return logical(Form::kAnd, "and", &ExpressionParser::negation); }

Node ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting = nest();
  return with_child(node(Form::kNot), negation());
}

Node ExpressionParser::comparison() {
  using enum Operator;
  return operations(Form::kComparison,
                    {{"==", kEqual},
                     {"!=", kNotEqual},
                     {"<", kLess},
                     {"<=", kLessOrEqual},
                     {">", kGreater},
                     {">=", kGreaterOrEqual},
                     {"in", kIn},
                     {"not", kNotIn}},
                    &ExpressionParser::sum);
}

Node ExpressionParser::sum() {
  return operations(Form::kChain, {{"+", Operator::kAdd}, {"-", Operator::kSubtract}},
                    &ExpressionParser::concatenation);
}

Node ExpressionParser::concatenation() {
  return operations(Form::kChain, {{"~", Operator::kConcatenate}}, &ExpressionParser::product);
}

Node ExpressionParser::product() {
  using enum Operator;
  return operations(Form::kChain, {{"*", kMultiply}, {"/", kDivide}, {"//", kFloorDivide}, {"%", kModulo}},
                    &ExpressionParser::power);
}

Node ExpressionParser::power() {
  return operations(Form::kChain, {{"**", Operator::kPower}}, &ExpressionParser::filtered);
}

Node ExpressionParser::filtered() {
  Node chain = node(Form::kChain);
  chain.children.push_back(signed_operand());
  while (is_one_of(peek(), {"|", "is"})) chain.children.push_back(take().spelling == "|" ? filter() : test());
  return simplified(std::move(chain));
}

Node ExpressionParser::signed_operand() {
  if (!is_one_of(peek(), {"-", "+"})) return postfixed();
  const Nesting nesting = nest();
  return take().spelling == "+" ? signed_operand() : with_child(node(Form::kNegate), signed_operand());
}

Node ExpressionParser::postfixed() {
  Node chain = node(Form::kChain);
  chain.children.push_back(primary());
  for (;;) {
    if (accept(".")) {
      chain.children.push_back(peek().type == Token::Type::kLiteral ? with_child(node(Form::kItem), primary())
                                                                    : node(Form::kAttribute, expect_name()));
    } else if (accept("[")) {
      chain.children.push_back(subscript());
    } else if (accept("(")) {
      chain.children.push_back(with_arguments(node(Form::kCall)));
    } else {
      return simplified(std::move(chain));
    }
  }
}

Node ExpressionParser::primary() {
  if (peek().type == Token::Type::kLiteral) {
    Value literal = take().value;
    while (literal.is(Kind::kString) && peek().value.is(Kind::kString)) {
      literal = apply(Operator::kAdd, std::move(literal), take().value);
    }
    return node(Form::kLiteral, std::move(literal));
  }
  if (accept("true") || accept("True")) return node(Form::kLiteral, Value::boolean(true));
  if (accept("false") || accept("False")) return node(Form::kLiteral, Value::boolean(false));
  if (accept("none") || accept("None")) return node(Form::kLiteral, Value::none());
  return peek().type == Token::Type::kName ? node(Form::kName, expect_name()) : bracketed();
}

Node ExpressionParser::bracketed() {
  if (accept("(")) {
    Node inner = peek().spelling == ")" ? node(Form::kTuple) : tuple_of(&ExpressionParser::expression);
    expect(")");
    return inner;
  }
  if (accept("[")) {
    Node list = node(Form::kList);
    while (has_element(list, "]")) list.children.push_back(expression());
    return list;
  }
  if (!accept("{")) fail_expecting("an expression");
  Node dict = node(Form::kDict);
  while (has_element(dict, "}")) {
    dict.children.push_back(expression());
    expect(":");
    dict.children.push_back(expression());
  }
  return dict;
}

Node ExpressionParser::subscript() {
  const auto bound = [&] { return is_one_of(peek(), {":", "]"}) ? node(Form::kLiteral, Value::none()) : expression(); };
  Node link = with_child(node(Form::kItem), bound());
  if (peek().spelling == ":") {
    link.form = Form::kSlice;
    while (link.children.size() < 3)
      link.children.push_back(accept(":") ? bound() : node(Form::kLiteral, Value::none()));
  }
  expect("]");
  return link;
}

Node ExpressionParser::filter() {
  Node link = node(Form::kFilter, expect_name());
  if (accept("(")) return with_arguments(std::move(link));
  return link;
}

Node ExpressionParser::test() {
  const Form form = accept("not") ? Form::kNegatedTest : Form::kTest;
  Node link = node(form, expect_name());
  if (accept("(")) return with_arguments(std::move(link));
  // One argument needs no brackets, as in `x is divisibleby 3`.
  const bool is_operand = peek().type != Token::Type::kSymbol || is_one_of(peek(), {"[", "{"});
  if (is_operand && !is_one_of(peek(), {"else", "or", "and"})) link.children.push_back(postfixed());
  return link;
}

Node ExpressionParser::with_arguments(Node link) {
  while (has_element(link, ")")) {
    if (peek(1).spelling == "=") {
      Node keyword = node(Form::kKeyword, expect_name());
      take();
      link.children.push_back(with_child(std::move(keyword), expression()));
    } else {
      link.children.push_back(expression());
    }
  }
  return link;
}

bool ExpressionParser::has_element(const Node& list, std::string_view closing) {
  if (list.children.empty() || accept(",")) return !accept(closing);
  expect(closing);
  return false;
}

}  // namespace basalt::jinja
