#include "text/jinja/parser.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "text/jinja/expression_parser.h"

namespace basalt::jinja {
namespace {

// The grammar of statements. Each rule starts after its keyword and stops before its last `%}`.
class Parser : ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  Node run() {
    try {
      return statements({});
    } catch (const Error& error) {
      fail_at(peek().line, error.what());
    }
  }

 private:
  using Keywords = std::initializer_list<std::string_view>;

  // Stops before the first of these keywords, or with none at the end of the template.
  Node statements(Keywords enders) {
    const Nesting nesting = nest();
    Node block = node(Form::kBlock);
    while (peek().type != Token::Type::kEnd) {
      if (peek().type == Token::Type::kText) {
        block.children.push_back(node(Form::kLiteral, take().value));
      } else if (accept("{{")) {
        block.children.push_back(tuple_of(&Parser::expression));
        expect("}}");
      } else {
        expect("{%");
        if (std::ranges::find(enders, peek().spelling) != enders.end()) return block;
        block.children.push_back(statement());
        expect("%}");
      }
    }
    if (enders.size() > 0) fail_expecting(str("'{}'", *enders.begin()));
    return block;
  }

  Node body(Keywords enders) {
    accept(":");
    expect("%}");
    return statements(enders);
  }

  // A body with its own output, which `break` and `continue` cannot leave.
  Node captured_body(std::string_view ender) {
    const bool was_in_loop = std::exchange(is_in_loop_, false);
    Node capture = node(Form::kCapture);
    capture.children.push_back(body({ender}));
    expect(ender);
    is_in_loop_ = was_in_loop;
    return capture;
  }

  Node statement() {
    if (accept("if")) return if_statement();
    if (accept("for")) return for_statement();
    if (accept("set")) return set_statement();
    if (accept("macro")) return macro_statement();
    if (accept("filter")) return filtered_body(true, "endfilter");
    // transformers uses this tag to find the assistant's text for training.
    if (accept("generation")) return captured_body("endgeneration");
    if (is_in_loop_ && accept("break")) return node(Form::kBreak);
    if (is_in_loop_ && accept("continue")) return node(Form::kContinue);
    fail("unknown or misplaced tag '{}'", expect_name().as_view());
  }

  Node always() { return node(Form::kLiteral, Value::boolean(true)); }

  Node if_statement() {
    Node result = node(Form::kIf);
    do {
      result.children.push_back(tuple_of(&Parser::expression));
      result.children.push_back(body({"endif", "elif", "else"}));
    } while (accept("elif"));
    if (accept("else")) {
      result.children.push_back(always());
      result.children.push_back(body({"endif"}));
    }
    expect("endif");
    return result;
  }

  Node for_statement() {
    Node result = node(Form::kFor);
    result.children.push_back(target());
    expect("in");
    result.children.push_back(tuple_of(&Parser::disjunction));
    result.children.push_back(accept("if") ? expression() : always());
    const bool was_in_loop = std::exchange(is_in_loop_, true);
    result.children.push_back(body({"endfor", "else"}));
    is_in_loop_ = was_in_loop;
    result.children.push_back(accept("else") ? body({"endfor"}) : node(Form::kBlock));
    expect("endfor");
    return result;
  }

  Node set_statement() {
    Node result = node(Form::kSet);
    result.children.push_back(peek(1).spelling == "." ? attribute_target() : target());
    result.children.push_back(accept("=") ? tuple_of(&Parser::expression) : filtered_body(accept("|"), "endset"));
    return result;
  }

  Node filtered_body(bool has_filter, std::string_view ender) {
    Node chain = node(Form::kChain);
    chain.children.push_back(node(Form::kCapture));
    for (; has_filter; has_filter = accept("|")) chain.children.push_back(filter());
    chain.children[0] = captured_body(ender);
    return chain;
  }

  Node macro_statement() {
    Node result = node(Form::kMacro, expect_name());
    expect("(");
    while (has_element(result, ")")) {
      Node parameter = node(Form::kKeyword, expect_name());
      parameter.children.push_back(accept("=") ? expression()
                                               : node(Form::kLiteral, Value::undefined(parameter.value)));
      result.children.push_back(std::move(parameter));
    }
    result.children.push_back(captured_body("endmacro"));
    return result;
  }

  // A name, or a tuple of targets.
  Node target() {
    const Nesting nesting = nest();
    Node tuple = node(Form::kTuple);
    do {
      const bool is_bracketed = accept("(");
      tuple.children.push_back(is_bracketed ? target() : node(Form::kName, expect_name()));
      if (is_bracketed) expect(")");
    } while (accept(","));
    return simplified(std::move(tuple));
  }

  Node attribute_target() {
    Node object = node(Form::kName, expect_name());
    expect(".");
    return with_child(node(Form::kAttribute, expect_name()), std::move(object));
  }

  bool is_in_loop_ = false;
};

}  // namespace

Node parse(std::string_view source) { return Parser(tokenize(source)).run(); }

}  // namespace basalt::jinja
