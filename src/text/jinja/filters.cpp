// Jinja's filters: the NAME in `value | NAME`.

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "base/fail.h"
#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace basalt::jinja {
namespace {

// The number that a whole string spells, if it does.
template <class Number>
std::optional<Number> parse_number(const Value& text) {
  std::string_view digits = strip_spaces(text.as_view(), Sides::kBoth);
  spend_on_scan(digits.size());
  if (digits.starts_with('+')) digits.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || end != digits.data() + digits.size()) return std::nullopt;
  return number;
}

std::optional<double> to_real(const Value& value) {
  if (value.is_number() || value.is(Kind::kUndefined)) return value.as_real();
  return value.is(Kind::kString) ? parse_number<double>(value) : std::nullopt;
}

Value float_filter(const Value& value, const Arguments& arguments) {
  const std::optional<double> real = to_real(value);
  return real ? Value::real(*real) : arguments.optional(0, "default", Value::real(0));
}

Value int_filter(const Value& value, const Arguments& arguments) {
  if (value.is_integral()) return Value::integer(value.as_integer());
  if (const auto exact = value.is(Kind::kString) ? parse_number<int64_t>(value) : std::nullopt) {
    return Value::integer(*exact);
  }
  const std::optional<double> real = to_real(value);
  if (!real || !std::isfinite(*real)) return arguments.optional(0, "default", Value::integer(0));
  if (std::abs(*real) >= 0x1p63) fail("an integer does not fit 64 bits");
  return Value::integer(static_cast<int64_t>(*real));
}

Value default_filter(const Value& value, const Arguments& arguments) {
  const bool is_missing = arguments.optional(1, "boolean").is_true() ? !value.is_true() : value.is(Kind::kUndefined);
  return is_missing ? arguments.optional(0, "default_value", Value::string("")) : value;
}

template <Case kStyle>
Value case_filter(const Value& value, const Arguments& /*arguments*/) {
  return change_case(to_string(value), kStyle);
}

Value replace_filter(const Value& value, const Arguments& arguments) {
  const Value count = arguments.optional(2, "count");
  return replace(to_string(value), to_string(arguments.required(0)), to_string(arguments.required(1)),
                 count.is(Kind::kNone) ? -1 : count.as_integer());
}

// An indentation is given as a string or as a number of spaces.
Value indentation(const Value& width) {
  return width.is(Kind::kString) ? width : apply(Operator::kMultiply, Value::string(" "), width);
}

Value indent(const Value& text, const Arguments& arguments) {
  const Value prefix = indentation(arguments.optional(0, "width", Value::integer(4)));
  const bool indents_first = arguments.optional(1, "first").is_true();
  const bool indents_blank = arguments.optional(2, "blank").is_true();
  const Value newline = Value::string("\n");
  List lines = split_lines(apply(Operator::kAdd, text, newline));
  for (Value& line : lines) {
    if (&line == lines.data() ? indents_first : indents_blank || line.is_true())
      line = apply(Operator::kAdd, prefix, line);
  }
  return join(lines, newline);
}

// transformers' own filter, which passes its options to json.dumps.
Value tojson(const Value& value, const Arguments& arguments) {
  JsonStyle style;
  style.ensure_ascii = arguments.optional(0, "ensure_ascii").is_true();
  if (const Value width = arguments.optional(1, "indent"); !width.is(Kind::kNone)) {
    style.indent = indentation(width);
    style.item_separator = Value::string(",");
  }
  if (const Value separators = arguments.optional(2, "separators"); !separators.is(Kind::kNone)) {
    style.item_separator = find_item(separators, Value::integer(0));
    style.key_separator = find_item(separators, Value::integer(1));
  }
  style.sort_keys = arguments.optional(3, "sort_keys").is_true();
  return to_json(value, style);
}

// Each item's attribute at a path such as "function.name" or "0". With a path of none, the items themselves.
List attributes(const Value& sequence, const Value& path) {
  List items = items_of(sequence).as_list();
  spend(items.size());
  if (path.is(Kind::kNone)) return items;
  for (const Value& name : split(to_string(path), Value::string("."), -1)) {
    const std::optional<int64_t> index = parse_number<int64_t>(name);
    spend(items.size());
    for (Value& item : items) item = get_item(item, index ? Value::integer(*index) : name);
  }
  return items;
}

// What the filters that order items compare: they ignore case unless told otherwise.
List comparison_keys(const Value& sequence, const Value& path, const Value& case_sensitive) {
  List keys = attributes(sequence, path);
  for (Value& key : keys) {
    if (key.is(Kind::kString) && !case_sensitive.is_true()) key = change_case(key, Case::kLower);
  }
  return keys;
}

Value sort(const Value& sequence, const Arguments& arguments) {
  const List keys =
      comparison_keys(sequence, arguments.optional(2, "attribute"), arguments.optional(1, "case_sensitive"));
  return Value::list(sorted(items_of(sequence).as_list(), keys, arguments.optional(0, "reverse").is_true()));
}

Value dictsort(const Value& dict, const Arguments& arguments) {
  const Value pairs = Value::list(entries_as_pairs(dict.as_dict()));
  const bool by_value = equal(arguments.optional(1, "by"), Value::string("value"));
  const List keys = comparison_keys(pairs, Value::integer(by_value ? 1 : 0), arguments.optional(0, "case_sensitive"));
  return Value::list(sorted(pairs.as_list(), keys, arguments.optional(2, "reverse").is_true()));
}

template <bool kIsMax>
Value extreme(const Value& sequence, const Arguments& arguments) {
  const List keys =
      comparison_keys(sequence, arguments.optional(1, "attribute"), arguments.optional(0, "case_sensitive"));
  const auto best = kIsMax ? std::ranges::max_element(keys, less) : std::ranges::min_element(keys, less);
  return keys.empty() ? Value() : items_of(sequence).as_list()[best - keys.begin()];
}

Value unique(const Value& sequence, const Arguments& arguments) {
  const Value all = items_of(sequence);
  const List keys = comparison_keys(all, arguments.optional(1, "attribute"), arguments.optional(0, "case_sensitive"));
  Dict seen;
  List items;
  for (size_t i = 0; i < keys.size(); ++i) {
    seen.set(keys[i], Value::none());
    if (seen.entries().size() > items.size()) items.push_back(all.as_list()[i]);
  }
  return Value::list(std::move(items), Kind::kIterator);
}

template <bool kIsFirst>
Value end_item(const Value& sequence, const Arguments& /*arguments*/) {
  const Value items = items_of(sequence);
  if (items.as_list().empty()) return {};
  return kIsFirst ? items.as_list().front() : items.as_list().back();
}

Value reverse(const Value& sequence, const Arguments& /*arguments*/) {
  if (sequence.is(Kind::kString)) return slice(sequence, Value::none(), Value::none(), Value::integer(-1));
  const Value items = items_of(sequence);
  return Value::list(List(items.as_list().rbegin(), items.as_list().rend()), Kind::kIterator);
}

Value join_filter(const Value& sequence, const Arguments& arguments) {
  List items = attributes(sequence, arguments.optional(1, "attribute"));
  for (Value& item : items) item = to_string(item);
  return join(items, to_string(arguments.optional(0, "d", Value::string(""))));
}

Value sum(const Value& sequence, const Arguments& arguments) {
  Value total = arguments.optional(1, "start", Value::integer(0));
  for (const Value& item : attributes(sequence, arguments.optional(0, "attribute"))) {
    total = apply(Operator::kAdd, std::move(total), item);
  }
  return total;
}

Value items_filter(const Value& dict, const Arguments& /*arguments*/) {
  return Value::list(dict.is(Kind::kUndefined) ? List() : entries_as_pairs(dict.as_dict()), Kind::kIterator);
}

// Jinja's map and select take none, like any false value, as empty.
Value items_or_empty(const Value& sequence) { return items_of(sequence.is_true() ? sequence : Value()); }

Value map(const Value& sequence, const Arguments& arguments) {
  const bool applies_filter = !arguments.positional.empty();
  List items =
      attributes(items_or_empty(sequence), applies_filter ? Value::none() : arguments.optional(0, "attribute"));
  const Arguments rest = arguments.after(1);
  const Value fallback = arguments.optional(0, "default");
  for (Value& item : items) {
    if (applies_filter) {
      item = apply_filter(arguments.required(0).as_view(), item, rest);
    } else if (item.is(Kind::kUndefined) && !fallback.is(Kind::kNone)) {
      item = fallback;
    }
  }
  return Value::list(std::move(items), Kind::kIterator);
}

// select, reject, selectattr and rejectattr.
template <bool kKeeps, bool kByAttribute>
Value select(const Value& sequence, const Arguments& arguments) {
  const Value all = items_or_empty(sequence);
  const List subjects = attributes(all, kByAttribute ? arguments.required(0) : Value::none());
  const size_t test_index = kByAttribute ? 1 : 0;
  const Arguments rest = arguments.after(test_index + 1);
  List items;
  for (size_t i = 0; i < subjects.size(); ++i) {
    const bool passes = test_index < arguments.positional.size()
                            ? apply_test(arguments.required(test_index).as_view(), subjects[i], rest)
                            : subjects[i].is_true();
    if (passes == kKeeps) items.push_back(all.as_list()[i]);
  }
  return Value::list(std::move(items), Kind::kIterator);
}

Value length_filter(const Value& value, const Arguments& /*arguments*/) {
  return Value::integer(static_cast<int64_t>(length(value)));
}

Value string_filter(const Value& value, const Arguments& /*arguments*/) { return to_string(value); }
Value escape_filter(const Value& value, const Arguments& /*arguments*/) { return escape_html(to_string(value)); }

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  static const std::map<std::string_view, Builtin> kFilters = {
      {"abs", [](const Value& number, const Arguments&) { return number.as_real() < 0 ? negate(number) : number; }},
      {"capitalize", case_filter<Case::kCapitalized>},
      {"count", length_filter},
      {"d", default_filter},
      {"default", default_filter},
      {"dictsort", dictsort},
      {"e", escape_filter},
      {"escape", escape_filter},
      {"first", end_item<true>},
      {"float", float_filter},
      {"format", [](const Value& value, const Arguments& a) { return format_percent(to_string(value), a.positional); }},
      {"indent", indent},
      {"int", int_filter},
      {"items", items_filter},
      {"join", join_filter},
      {"last", end_item<false>},
      {"length", length_filter},
      {"list", [](const Value& value, const Arguments&) { return Value::list(items_of(value).as_list()); }},
      {"lower", case_filter<Case::kLower>},
      {"map", map},
      {"max", extreme<true>},
      {"min", extreme<false>},
      {"reject", select<false, false>},
      {"rejectattr", select<false, true>},
      {"replace", replace_filter},
      {"reverse", reverse},
      {"safe", string_filter},
      {"select", select<true, false>},
      {"selectattr", select<true, true>},
      {"sort", sort},
      {"string", string_filter},
      {"sum", sum},
      {"title", case_filter<Case::kJinjaTitle>},
      {"tojson", tojson},
      {"trim", [](const Value& value,
                  const Arguments& a) { return strip(to_string(value), a.optional(0, "chars"), Sides::kBoth); }},
      {"unique", unique},
      {"upper", case_filter<Case::kUpper>},
  };
  const auto found = kFilters.find(name);
  if (found == kFilters.end()) fail("unknown filter '{}'", name);
  // `map` can apply itself, once for each of its arguments.
  thread_local int depth = 0;
  const Nesting nesting(depth, kMaxSyntaxDepth, "filters");
  return found->second(subject, arguments);
}

}  // namespace basalt::jinja
