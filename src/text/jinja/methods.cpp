// The methods of strings, mappings and loops, and the global functions.

#include <algorithm>
#include <array>
#include <ctime>
#include <string>

#include "base/fail.h"
#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace basalt::jinja {
namespace {

template <Sides kSides>
Value strip_method(const Value& text, const Arguments& arguments) {
  return strip(text, arguments.optional(0, "chars"), kSides);
}

template <Case kStyle>
Value case_method(const Value& text, const Arguments& /*arguments*/) {
  return change_case(text, kStyle);
}

template <auto kSplit>
Value split_method(const Value& text, const Arguments& arguments) {
  const int64_t max_splits = arguments.optional(1, "maxsplit", Value::integer(-1)).as_integer();
  return Value::list(kSplit(text, arguments.optional(0, "sep"), max_splits));
}

// The part of the text that the optional start and end of a search leave.
Value searched_part(const Value& text, const Arguments& arguments) {
  if (arguments.positional.size() < 2) return text;
  return slice(text, arguments.required(1), arguments.optional(2, "end"), Value::none());
}

template <Sides kSide>
Value has_affix(const Value& whole, const Arguments& arguments) {
  const Value text = searched_part(whole, arguments);
  const Value& wanted = arguments.required(0);
  const List affixes = wanted.is(Kind::kTuple) ? wanted.as_list() : List{wanted};
  spend(affixes.size());
  return Value::boolean(std::ranges::any_of(affixes, [&](const Value& affix) {
    spend_on_copy(affix.as_view().size());
    return kSide == Sides::kLeft ? text.as_view().starts_with(affix.as_view())
                                 : text.as_view().ends_with(affix.as_view());
  }));
}

template <auto kSplit>
Value find_text(const Value& whole, const Arguments& arguments) {
  const List halves = kSplit(searched_part(whole, arguments), arguments.required(0), 1);
  if (halves.size() < 2) return Value::integer(-1);
  const size_t skipped =
      length(slice(whole, Value::none(), arguments.optional(1, "start", Value::integer(0)), Value::none()));
  return Value::integer(static_cast<int64_t>(skipped + length(halves[0])));
}

Value count_text(const Value& text, const Arguments& arguments) {
  return Value::integer(std::ssize(split(searched_part(text, arguments), arguments.required(0), -1)) - 1);
}

Value replace_text(const Value& text, const Arguments& arguments) {
  const int64_t max_count = arguments.optional(2, "count", Value::integer(-1)).as_integer();
  return replace(text, arguments.required(0), arguments.required(1), max_count);
}

Value get_entry(const Value& dict, const Arguments& arguments) {
  const Value* found = dict.as_dict().find(arguments.required(0));
  return found != nullptr ? *found : arguments.optional(1, "default");
}

Value dict_values(const Value& dict, const Arguments& /*arguments*/) {
  List values;
  for (const Dict::Entry& entry : dict.as_dict().entries()) values.push_back(entry.value);
  return Value::list(std::move(values));
}

Value cycle(const Value& loop, const Arguments& arguments) {
  return arguments.required(loop.position() % std::max<size_t>(arguments.positional.size(), 1));
}

Value make_dict(const Value& /*subject*/, const Arguments& arguments) {
  Dict dict = arguments.positional.empty() ? Dict() : arguments.required(0).as_dict();
  for (const auto& [key, value] : arguments.named.entries()) dict.set(key, value);
  return Value::dict(std::move(dict));
}

Value make_range(const Value& /*subject*/, const Arguments& arguments) {
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = arguments.required(has_start ? 1 : 0).as_integer();
  const int64_t step = arguments.optional(2, "step", Value::integer(1)).as_integer();
  if (step == 0) fail("a range's step cannot be zero");
  List numbers;
  for (int64_t next = has_start ? arguments.required(0).as_integer() : 0; step > 0 ? next < stop : next > stop;) {
    if (std::ssize(numbers) == kMaxRangeSize) fail("a range has more than {} items", kMaxRangeSize);
    numbers.push_back(Value::integer(next));
    if (__builtin_add_overflow(next, step, &next)) break;
  }
  return Value::list(std::move(numbers));
}

Value raise_exception(const Value& /*subject*/, const Arguments& arguments) {
  fail("{}", to_string(arguments.required(0)).as_view());
}

Value strftime_now(const Value& /*subject*/, const Arguments& arguments) {
  const Value& format = arguments.required(0);
  std::array<char, 1024> buffer{};
  spend(buffer.size());
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  const std::string pattern(format.as_view().substr(0, buffer.size()));
  const size_t size = std::strftime(buffer.data(), buffer.size(), pattern.c_str(), &local);
  if (size == 0 && !pattern.empty()) fail("the date does not fit {} bytes", buffer.size());
  return Value::string({buffer.data(), size}, Origin::kMessage);
}

}  // namespace

Builtin find_method(Kind kind, std::string_view name) {
  using Table = std::map<std::string_view, Builtin>;
  static const Table kStringMethods = {
      {"capitalize", case_method<Case::kCapitalized>},
      {"count", count_text},
      {"endswith", has_affix<Sides::kRight>},
      {"find", find_text<split>},
      {"format", [](const Value& text, const Arguments& a) { return format_fields(text, a.positional, a.named); }},
      {"join", [](const Value& text, const Arguments& a) { return join(items_of(a.required(0)).as_list(), text); }},
      {"lower", case_method<Case::kLower>},
      {"lstrip", strip_method<Sides::kLeft>},
      {"replace", replace_text},
      {"rfind", find_text<split_from_right>},
      {"rsplit", split_method<split_from_right>},
      {"rstrip", strip_method<Sides::kRight>},
      {"split", split_method<split>},
      {"splitlines", [](const Value& text, const Arguments&) { return Value::list(split_lines(text)); }},
      {"startswith", has_affix<Sides::kLeft>},
      {"strip", strip_method<Sides::kBoth>},
      {"title", case_method<Case::kTitle>},
      {"upper", case_method<Case::kUpper>},
  };
  static const Table kDictMethods = {
      {"get", get_entry},
      {"items", [](const Value& dict, const Arguments&) { return Value::list(entries_as_pairs(dict.as_dict())); }},
      {"keys", [](const Value& dict, const Arguments&) { return items_of(dict); }},
      {"values", dict_values},
  };
  static const Table kFunctions = {
      {"dict", make_dict},
      {"namespace", make_dict},  // The evaluator makes the namespace from the mapping.
      {"raise_exception", raise_exception},
      {"range", make_range},
      {"strftime_now", strftime_now},
  };
  if (kind == Kind::kLoop && name == "cycle") return cycle;
  if (kind != Kind::kString && kind != Kind::kDict && kind != Kind::kUndefined) return nullptr;
  const Table& table = kind == Kind::kString ? kStringMethods : kind == Kind::kDict ? kDictMethods : kFunctions;
  const auto found = table.find(name);
  return found == table.end() ? nullptr : found->second;
}

}  // namespace basalt::jinja
