#pragma once

// Python's operators and protocols. Each throws Error where Python would raise. Integers have 64 bits.

#include <cstddef>
#include <cstdint>

#include "text/jinja/value.h"

namespace basalt::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

// Takes `left` by value so that a chain of concatenations appends in place.
Value apply(Operator op, Value left, const Value& right);
Value negate(const Value& number);
bool less(const Value& a, const Value& b);

size_t length(const Value& value);
// What a loop visits, as a value for which has_items() holds.
Value items_of(const Value& value);
List entries_as_pairs(const Dict& dict);
// The items in the order of their keys, stably.
List sorted(const List& items, const List& keys, bool descending);

// object[key], without Jinja's fallback to methods. Undefined if there is no such item.
Value find_item(const Value& object, const Value& key);
// Bounds that were left out are none.
Value slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace basalt::jinja
