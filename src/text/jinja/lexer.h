#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace basalt::jinja {

struct Token {
  enum class Type : uint8_t {
    kText,  // Outside the tags.
    kName,
    kLiteral,
    kSymbol,  // An operator, a bracket, or one of {{ }} {% %}.
    kEnd,
  };

  Type type;
  int line;
  std::string spelling;  // Of a name or a symbol.
  Value value;           // Of text or a literal.
};

// Drops comments, and the white space that `-`, trim_blocks and lstrip_blocks remove. The last token is kEnd.
std::vector<Token> tokenize(std::string_view source);

// Throws Error with one line: the line of the template, then the message.
[[noreturn]] void fail_at(int line, std::string_view message);

}  // namespace basalt::jinja
