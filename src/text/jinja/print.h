#pragma once

// Values as text. Punctuation and numbers come out as markup; the characters of strings keep their origins.

#include <optional>

#include "text/jinja/strings.h"
#include "text/jinja/value.h"

namespace basalt::jinja {

// Python's str().
void print(Writer& out, const Value& value);
Value to_string(const Value& value);

// The options of Python's json.dumps.
struct JsonStyle {
  std::optional<Value> indent;
  Value item_separator = Value::string(", ");
  Value key_separator = Value::string(": ");
  bool sort_keys = false;
  bool ensure_ascii = false;
};
Value to_json(const Value& value, const JsonStyle& style);

// Replaces the five characters that HTML reserves.
Value escape_html(const Value& text);

// str.format, for the fields {}, {0} and {name}.
Value format_fields(const Value& pattern, const List& positional, const Dict& named);
// The % operator, for %s, %d and %%.
Value format_percent(const Value& pattern, const List& arguments);

}  // namespace basalt::jinja
