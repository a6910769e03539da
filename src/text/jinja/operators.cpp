#include "text/jinja/operators.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/fail.h"
#include "text/jinja/limits.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace basalt::jinja {
namespace {

int64_t integer_arithmetic(Operator op, int64_t a, int64_t b) {
  int64_t result = 0;
  bool overflows = false;
  if (op == Operator::kAdd) {
    overflows = __builtin_add_overflow(a, b, &result);
  } else if (op == Operator::kSubtract) {
    overflows = __builtin_sub_overflow(a, b, &result);
  } else if (op == Operator::kMultiply) {
    overflows = __builtin_mul_overflow(a, b, &result);
  } else if (op == Operator::kPower) {
    result = b % 2 == 1 ? a : 1;
    if (b > 1) {
      const int64_t root = integer_arithmetic(op, a, b / 2);
      overflows = __builtin_mul_overflow(result, integer_arithmetic(Operator::kMultiply, root, root), &result);
    }
  } else if (b == -1) {  // The one division that can overflow.
    overflows = op == Operator::kFloorDivide && __builtin_mul_overflow(a, b, &result);
  } else {
    const int64_t rounds_down = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;
    result = op == Operator::kFloorDivide ? a / b - rounds_down : a % b + rounds_down * b;
  }
  if (overflows) fail("an integer does not fit 64 bits");
  return result;
}

double real_arithmetic(Operator op, double a, double b) {
  if (op == Operator::kAdd) return a + b;
  if (op == Operator::kSubtract) return a - b;
  if (op == Operator::kMultiply) return a * b;
  if (op == Operator::kDivide) return a / b;
  if (op == Operator::kPower) return std::pow(a, b);
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return op == Operator::kModulo ? remainder : std::round((a - remainder) / b);
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  const double a = left.as_real();
  const double b = right.as_real();
  if (b == 0 && (op == Operator::kDivide || op == Operator::kFloorDivide || op == Operator::kModulo)) {
    fail("division by zero");
  }
  if (!left.is_integral() || !right.is_integral() || op == Operator::kDivide || (op == Operator::kPower && b < 0)) {
    return Value::real(real_arithmetic(op, a, b));
  }
  return Value::integer(integer_arithmetic(op, left.as_integer(), right.as_integer()));
}

Value concatenate(Value text, const Value& more) {
  Writer out(std::move(text).take_text());
  out.add(more.as_text());
  return std::move(out).finish();
}

Value add(Value left, const Value& right) {
  if (left.is(Kind::kString)) return concatenate(std::move(left), right);
  if (!left.is_list_or_tuple()) return arithmetic(Operator::kAdd, left, right);
  if (right.kind() != left.kind()) right.reject(left.kind_name());
  List items = left.as_list();
  items.insert(items.end(), right.as_list().begin(), right.as_list().end());
  return Value::list(std::move(items), left.kind());
}

Value repeat(const Value& sequence, int64_t times) {
  spend(std::max<int64_t>(times, 0));
  if (sequence.is(Kind::kString)) {
    Writer out;
    for (int64_t i = 0; i < times; ++i) out.add(sequence.as_text());
    return std::move(out).finish();
  }
  const List& once = sequence.as_list();
  spend(std::max<int64_t>(times, 0) * once.size());
  List items;
  for (int64_t i = 0; i < times; ++i) items.insert(items.end(), once.begin(), once.end());
  return Value::list(std::move(items), sequence.kind());
}

Value multiply(const Value& left, const Value& right) {
  if (left.is(Kind::kString) || left.is_list_or_tuple()) return repeat(left, right.as_integer());
  if (right.is(Kind::kString) || right.is_list_or_tuple()) return repeat(right, left.as_integer());
  return arithmetic(Operator::kMultiply, left, right);
}

bool contains(const Value& container, const Value& item) {
  if (container.is(Kind::kString)) return search(container.as_view(), item.as_view()) != std::string_view::npos;
  if (container.is(Kind::kDict)) return container.as_dict().find(item) != nullptr;
  const Value items = items_of(container);
  return std::ranges::any_of(items.as_list(), [&](const Value& x) { return equal(x, item); });
}

// Python's rule for one bound of a slice.
int64_t slice_bound(const Value& bound, int64_t size, int64_t step, bool is_start) {
  const int64_t lowest = step > 0 ? 0 : -1;
  if (bound.is(Kind::kNone)) return is_start == (step > 0) ? lowest : size + lowest;
  const int64_t index = bound.as_integer();
  return std::clamp(index < 0 ? index + size : index, lowest, size + lowest);
}

Value character_range(const Value& text, int64_t begin, int64_t end) {
  const std::string_view from = skip_characters(text.as_view(), begin);
  return substring(text, from.substr(0, from.size() - skip_characters(from, end - begin).size()));
}

}  // namespace

Value apply(Operator op, Value left, const Value& right) {
  switch (op) {
    case Operator::kAdd:
      return add(std::move(left), right);
    case Operator::kMultiply:
      return multiply(left, right);
    case Operator::kModulo:
      if (left.is(Kind::kString)) return format_percent(left, right.is(Kind::kTuple) ? right.as_list() : List{right});
      return arithmetic(op, left, right);
    case Operator::kConcatenate:
      if (!left.is(Kind::kString)) left = to_string(left);
      return concatenate(std::move(left), to_string(right));
    case Operator::kEqual:
    case Operator::kNotEqual:
      return Value::boolean(equal(left, right) == (op == Operator::kEqual));
    case Operator::kLess:
    case Operator::kLessOrEqual:
      return Value::boolean(less(left, right) || (op == Operator::kLessOrEqual && equal(left, right)));
    case Operator::kGreater:
    case Operator::kGreaterOrEqual:
      return Value::boolean(less(right, left) || (op == Operator::kGreaterOrEqual && equal(left, right)));
    case Operator::kIn:
    case Operator::kNotIn:
      return Value::boolean(contains(right, left) == (op == Operator::kIn));
    default:
      return arithmetic(op, left, right);
  }
}

Value negate(const Value& number) { return arithmetic(Operator::kMultiply, number, Value::integer(-1)); }

bool less(const Value& a, const Value& b) {
  if (a.is_integral() && b.is_integral()) return a.as_integer() < b.as_integer();
  if (a.is(Kind::kString)) {
    spend_on_copy(std::min(a.as_view().size(), b.as_view().size()));
    return a.as_view() < b.as_view();
  }
  if (!a.is_list_or_tuple()) return a.as_real() < b.as_real();
  const List& first = a.as_list();
  const List& second = b.as_list();
  const auto [x, y] = std::ranges::mismatch(first, second, equal);
  return y != second.end() && (x == first.end() || less(*x, *y));
}

size_t length(const Value& value) {
  if (value.is(Kind::kUndefined)) return 0;
  if (value.is(Kind::kString)) return count_characters(value.as_view());
  if (value.is(Kind::kDict)) return value.as_dict().entries().size();
  return value.as_list().size();
}

Value items_of(const Value& value) {
  if (value.has_items()) return value;
  if (value.is(Kind::kString)) return Value::list(characters(value));
  List keys;
  if (value.is(Kind::kDict)) {
    for (const Dict::Entry& entry : value.as_dict().entries()) keys.push_back(entry.key);
  } else if (!value.is(Kind::kUndefined)) {
    value.reject("something to loop over");
  }
  return Value::list(std::move(keys));
}

List entries_as_pairs(const Dict& dict) {
  List pairs;
  for (const auto& [key, value] : dict.entries()) pairs.push_back(Value::tuple(key, value));
  return pairs;
}

List sorted(const List& items, const List& keys, bool descending) {
  spend(items.size() * std::bit_width(items.size()));
  std::vector<size_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t a, size_t b) {
    // Equal keys need no order, so an attribute that every item lacks is no error.
    return !equal(keys[a], keys[b]) && (descending ? less(keys[b], keys[a]) : less(keys[a], keys[b]));
  });
  List result;
  for (const size_t index : order) result.push_back(items[index]);
  return result;
}

Value find_item(const Value& object, const Value& key) {
  if (object.is(Kind::kUndefined)) object.reject("an object");
  if (object.is(Kind::kDict) || object.is(Kind::kNamespace)) {
    const Value* item = (object.is(Kind::kDict) ? object.as_dict() : object.as_namespace()).find(key);
    if (item != nullptr) return *item;
  } else if (key.is_integral() && (object.is_list_or_tuple() || object.is(Kind::kString))) {
    const auto size = static_cast<int64_t>(length(object));
    const int64_t index = key.as_integer() < 0 ? key.as_integer() + size : key.as_integer();
    if (index >= 0 && index < size) {
      return object.is(Kind::kString) ? character_range(object, index, index + 1) : object.as_list()[index];
    }
  }
  return Value::undefined(key);
}

Value slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  const bool is_text = object.is(Kind::kString);
  if (!is_text && !object.is_list_or_tuple()) object.reject("a list or string");
  const auto size = static_cast<int64_t>(length(object));
  const int64_t stride = step.is(Kind::kNone) ? 1 : std::clamp(step.as_integer(), -size - 1, size + 1);
  if (stride == 0) fail("a slice's step cannot be zero");
  const int64_t begin = slice_bound(start, size, stride, true);
  const int64_t end = slice_bound(stop, size, stride, false);
  if (is_text && stride == 1) return character_range(object, begin, std::max(begin, end));
  const Value all = items_of(object);
  List items;
  for (int64_t i = begin; stride > 0 ? i < end : i > end; i += stride) items.push_back(all.as_list()[i]);
  return is_text ? join(items, Value::string("")) : Value::list(std::move(items), object.kind());
}

}  // namespace basalt::jinja
