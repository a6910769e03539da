#pragma once

#include <cstdint>
#include <vector>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace basalt::jinja {

// The comments list each form's children. Sequences of operators and filters are flat, so that a tree is only as deep
// as its brackets and blocks.
enum class Form : uint8_t {
  // Expressions. As a statement, an expression prints its value.
  kLiteral,
  kName,
  kList,         // Items.
  kTuple,        // Items.
  kDict,         // Key, value, key, value...
  kNot,          // Operand.
  kNegate,       // Operand.
  kAnd,          // Operands.
  kOr,           // Operands.
  kConditional,  // Value if true, condition, value if false.
  kComparison,   // Operand, then kOperator links, each compared with the operand before it.
  kChain,        // Operand, then links, each applied to the result so far.
  kCapture,      // Block, whose output is the value.

  // Links.
  kOperator,     // Right operand.
  kAttribute,    // None; as the target of kSet, the namespace.
  kItem,         // Key.
  kSlice,        // Start, stop, step.
  kCall,         // Arguments.
  kFilter,       // Arguments.
  kTest,         // Arguments.
  kNegatedTest,  // Arguments.
  kKeyword,      // The value of a named argument, or the default of a parameter.

  // Statements.
  kBlock,  // Statements.
  kIf,     // Condition, block, condition, block...
  kFor,    // Target, sequence, condition, block, block for no items.
  kSet,    // Target, value.
  kMacro,  // kKeyword parameters, then the block.
  kBreak,
  kContinue,
};

struct Node {
  Form form;
  int line;
  Value value = {};  // A literal; or the name of a variable, attribute, filter, test, keyword or macro.
  Operator op = Operator::kAdd;
  std::vector<Node> children = {};
};

}  // namespace basalt::jinja
