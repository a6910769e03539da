#pragma once

#include <cstddef>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/limits.h"
#include "text/jinja/syntax.h"

namespace basalt::jinja {

Node with_child(Node parent, Node child);
// The node, or its child if it has just one: most rules meet no operator.
Node simplified(Node sequence);

// A position in a template's tokens, and the grammar of expressions. Errors are thrown without their line.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  [[nodiscard]] const Token& peek(size_t ahead = 0) const;
  const Token& take();
  // Takes the next token if it is this name or symbol.
  bool accept(std::string_view spelling);
  void expect(std::string_view spelling);
  Value expect_name();
  [[noreturn]] void fail_expecting(std::string_view what) const;

  // A node at the current line.
  [[nodiscard]] Node node(Form form, Value value = {}) const { return {form, peek().line, std::move(value)}; }
  [[nodiscard]] Nesting nest() { return {depth_, kMaxSyntaxDepth, "brackets and blocks"}; }

  Node expression();
  // Stops at `if`, as the head of a loop must.
  Node disjunction();
  // One element, or a tuple if there are commas.
  Node tuple_of(Node (ExpressionParser::*element)());
  // The link after a `|`.
  Node filter();
  // Steps through a list with commas: says whether an element comes next, and otherwise takes the closing bracket.
  bool has_element(const Node& list, std::string_view closing);

 private:
  using Rule = Node (ExpressionParser::*)();
  using Operators = std::initializer_list<std::pair<std::string_view, Operator>>;

  Node logical(Form form, std::string_view word, Rule operand);
  Node operations(Form form, Operators operators, Rule operand);
  Node conjunction();
  Node negation();
  Node comparison();
  Node sum();
  Node concatenation();
  Node product();
  Node power();
  Node filtered();
  Node signed_operand();
  Node postfixed();
  Node primary();
  Node bracketed();
  Node subscript();
  Node test();
  Node with_arguments(Node link);

  std::vector<Token> tokens_;
  size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace basalt::jinja
