#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "base/fail.h"
#include "text/jinja/limits.h"
#include "text/utf8.h"

namespace basalt::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

// Python's str.isspace.
bool is_space(std::string_view character) {
  const int32_t code = read_character(character, 0).code;
  if (code < 0x80) return (code >= 0x09 && code <= 0x0D) || (code >= 0x1C && code <= 0x20);
  const utf8proc_category_t category = utf8proc_category(code);
  return code == 0x85 || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

std::string_view first_character(std::string_view text) { return text.substr(0, read_character(text, 0).size); }

std::string_view last_character(std::string_view text) {
  for (size_t size = std::min<size_t>(text.size(), 4); size > 1; --size) {
    if (read_character(text, text.size() - size).size == size) return text.substr(text.size() - size);
  }
  return text.substr(text.size() - 1);
}

template <class Predicate>
std::string_view strip_while(std::string_view text, Sides sides, Predicate strips) {
  const size_t size = text.size();
  while (sides != Sides::kRight && !text.empty() && strips(first_character(text))) {
    text.remove_prefix(first_character(text).size());
  }
  while (sides != Sides::kLeft && !text.empty() && strips(last_character(text))) {
    text.remove_suffix(last_character(text).size());
  }
  spend_on_scan(size - text.size());
  return text;
}

// Splits at white space, working inwards from one side.
List split_words(const Value& text, Sides side, int64_t max_splits) {
  List words;
  std::string_view rest = strip_spaces(text.as_view(), side);
  while (!rest.empty()) {
    const std::string_view others = strip_while(rest, side, [&](std::string_view character) {
      return std::ssize(words) == max_splits || !is_space(character);
    });
    words.push_back(substring(
        text, side == Sides::kLeft ? rest.substr(0, rest.size() - others.size()) : rest.substr(others.size())));
    rest = strip_spaces(others, side);
  }
  return words;
}

// Calls `visit(offset, size)` for each stretch between separators.
template <class Visitor>
void for_each_field(std::string_view text, std::string_view separator, int64_t max_splits, Visitor visit) {
  if (separator.empty()) fail("cannot split at an empty separator");
  size_t begin = 0;
  for (int64_t splits = 0; splits != max_splits; ++splits) {
    const size_t end = search(text, separator, begin);
    if (end == kNotFound) break;
    visit(begin, end - begin);
    begin = end + separator.size();
  }
  visit(begin, text.size() - begin);
}

bool is_line_break(int32_t code) {
  return (code >= 0x0A && code <= 0x0D) || (code >= 0x1C && code <= 0x1E) || code == 0x85 || code == 0x2028 ||
         code == 0x2029;
}

bool starts_word_after(std::string_view character, Case style) {
  if (style == Case::kJinjaTitle) return is_space(character) || character.find_first_of("-({[<") == 0;
  const int32_t code = read_character(character, 0).code;
  return style == Case::kTitle && utf8proc_islower(code) == 0 && utf8proc_isupper(code) == 0;
}

}  // namespace

void Writer::make_room(size_t bytes) const {
  if (text_.size() + bytes > kMaxTextBytes) fail("the text grows past {} MiB", kMaxTextBytes >> 20);
  spend_on_copy(bytes);
}

void Writer::add(std::string_view text, Origin origin) {
  make_room(text.size());
  text_.append(text, origin);
}

void Writer::add_part(const MarkedText& text, std::string_view part) {
  make_room(part.size());
  const size_t begin = part.data() - text.view().data();
  const size_t changes = text_.num_origin_changes();
  text_.append(text, begin, begin + part.size());
  spend(text_.num_origin_changes() - changes);
}

void Writer::add_in_place_of(const MarkedText& text, std::string_view part, std::string_view replacement) {
  add(replacement, text.origin(part.data() - text.view().data()));
}

Value substring(const Value& text, std::string_view part) {
  if (part.size() == text.as_view().size()) return text;
  Writer out;
  out.add_part(text.as_text(), part);
  return std::move(out).finish();
}

size_t search(std::string_view text, std::string_view needle, size_t from) {
  // Unlike string_view::find, memmem is linear on repetitive text.
  const auto* found =
      static_cast<const char*>(memmem(text.data() + from, text.size() - from, needle.data(), needle.size()));
  const size_t offset = found != nullptr ? found - text.data() : kNotFound;
  spend_on_copy(std::min(offset, text.size()) - from + needle.size());
  return offset;
}

size_t count_characters(std::string_view text) {
  spend_on_scan(text.size());
  size_t count = 0;
  for (size_t offset = 0; offset < text.size(); offset += read_character(text, offset).size) ++count;
  return count;
}

std::string_view skip_characters(std::string_view text, size_t count) {
  return strip_while(text, Sides::kLeft, [&](std::string_view) { return count-- > 0; });
}

List characters(const Value& text) {
  List items;
  for (std::string_view rest = text.as_view(); !rest.empty(); rest.remove_prefix(items.back().as_view().size())) {
    items.push_back(substring(text, first_character(rest)));
  }
  return items;
}

std::string_view strip_spaces(std::string_view text, Sides sides) { return strip_while(text, sides, is_space); }

Value strip(const Value& text, const Value& set, Sides sides) {
  return substring(text, strip_while(text.as_view(), sides, [&](std::string_view character) {
                     return set.is(Kind::kNone) ? is_space(character) : search(set.as_view(), character) != kNotFound;
                   }));
}

List split(const Value& text, const Value& separator, int64_t max_splits) {
  if (separator.is(Kind::kNone)) return split_words(text, Sides::kLeft, max_splits);
  List fields;
  for_each_field(text.as_view(), separator.as_view(), max_splits, [&](size_t offset, size_t size) {
    fields.push_back(substring(text, text.as_view().substr(offset, size)));
  });
  return fields;
}

List split_from_right(const Value& text, const Value& separator, int64_t max_splits) {
  List fields;
  if (separator.is(Kind::kNone)) {
    fields = split_words(text, Sides::kRight, max_splits);
  } else {
    const auto reversed = [](std::string_view bytes) {
      spend_on_copy(bytes.size());
      return std::string(bytes.rbegin(), bytes.rend());
    };
    const std::string_view view = text.as_view();
    for_each_field(reversed(view), reversed(separator.as_view()), max_splits, [&](size_t offset, size_t size) {
      fields.push_back(substring(text, view.substr(view.size() - offset - size, size)));
    });
  }
  std::ranges::reverse(fields);
  return fields;
}

List split_lines(const Value& text) {
  List lines;
  for (std::string_view rest = text.as_view(); !rest.empty();) {
    const std::string_view next = strip_while(rest, Sides::kLeft, [](std::string_view character) {
      return !is_line_break(read_character(character, 0).code);
    });
    lines.push_back(substring(text, rest.substr(0, rest.size() - next.size())));
    rest = skip_characters(next, next.starts_with("\r\n") ? 2 : 1);
  }
  return lines;
}

Value join(const List& items, const Value& separator) {
  Writer out;
  for (const Value& item : items) {
    if (&item != items.data()) out.add(separator.as_text());
    out.add(item.as_text());
  }
  return std::move(out).finish();
}

Value replace(const Value& text, const Value& old_text, const Value& new_text, int64_t max_count) {
  if (!old_text.as_view().empty()) return join(split(text, old_text, max_count), new_text);
  // The empty string occurs around every character.
  Writer out;
  std::string_view rest = text.as_view();
  for (int64_t count = 0; count != max_count; ++count) {
    out.add(new_text.as_text());
    if (rest.empty()) break;
    out.add_part(text.as_text(), first_character(rest));
    rest = skip_characters(rest, 1);
  }
  out.add_part(text.as_text(), rest);
  return std::move(out).finish();
}

Value change_case(const Value& text, Case style) {
  Writer out;
  bool is_upper = style != Case::kLower;
  for (std::string_view rest = text.as_view(); !rest.empty();) {
    const auto [code, size] = read_character(rest, 0);
    const std::string_view character = rest.substr(0, size);
    if (code < 0) {
      out.add_part(text.as_text(), character);
    } else {
      out.add_in_place_of(text.as_text(), character,
                          to_utf8(is_upper ? utf8proc_toupper(code) : utf8proc_tolower(code)));
    }
    is_upper = style == Case::kUpper || starts_word_after(character, style);
    rest.remove_prefix(size);
  }
  return std::move(out).finish();
}

}  // namespace basalt::jinja
