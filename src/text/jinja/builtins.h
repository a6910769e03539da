#pragma once

// What a template can name: filters, tests, methods and global functions.

#include <cstddef>
#include <string_view>

#include "text/jinja/value.h"

namespace basalt::jinja {

struct Arguments {
  List positional;
  Dict named;

  // Throws Error if there are too few.
  [[nodiscard]] const Value& required(size_t index) const;
  // The argument at that position, else the one with that name, else the fallback.
  [[nodiscard]] Value optional(size_t index, std::string_view name, Value fallback = Value::none()) const;
  // Without the first `count` positional arguments.
  [[nodiscard]] Arguments after(size_t count) const;
};

// A filter, test or method receives its subject apart from its arguments.
using Builtin = Value (*)(const Value& subject, const Arguments& arguments);

// Both throw Error for an unknown name.
Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

// Null if values of that kind have no such method. The global functions are the methods of Kind::kUndefined.
Builtin find_method(Kind kind, std::string_view name);

// object.name looks for a method first, and object[key] for an item.
Value get_attribute(const Value& object, const Value& name);
Value get_item(const Value& object, const Value& key);

}  // namespace basalt::jinja
