#pragma once

// Python's string operations. Positions count characters, and every byte of a result keeps its origin.

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>

#include "text/jinja/value.h"

namespace basalt::jinja {

// Builds a string within the limits on size and work.
class Writer {
 public:
  explicit Writer(MarkedText start = {}) : text_(std::move(start)) {}

  void add(std::string_view text, Origin origin = Origin::kMarkup);
  void add(const MarkedText& text) { add_part(text, text.view()); }
  // `part` is a view into `text`.
  void add_part(const MarkedText& text, std::string_view part);
  // Adds `replacement` with the origin of `part`, a view into `text`.
  void add_in_place_of(const MarkedText& text, std::string_view part, std::string_view replacement);

  [[nodiscard]] Value finish() && { return Value::string(std::move(text_)); }

 private:
  void make_room(size_t bytes) const;

  MarkedText text_;
};

// `part` is a view into `text`.
Value substring(const Value& text, std::string_view part);

// The offset in bytes of `needle` at or after `from`, or npos, in linear time.
size_t search(std::string_view text, std::string_view needle, size_t from = 0);

size_t count_characters(std::string_view text);
// What follows the first `count` characters.
std::string_view skip_characters(std::string_view text, size_t count);
List characters(const Value& text);

enum class Sides : uint8_t { kLeft, kRight, kBoth };
std::string_view strip_spaces(std::string_view text, Sides sides);
// Strips any of `set`, or white space if that is none.
Value strip(const Value& text, const Value& set, Sides sides);

// Splits at `separator`, or at runs of white space if that is none. A negative limit is no limit.
List split(const Value& text, const Value& separator, int64_t max_splits);
List split_from_right(const Value& text, const Value& separator, int64_t max_splits);
List split_lines(const Value& text);
Value join(const List& items, const Value& separator);
Value replace(const Value& text, const Value& old_text, const Value& new_text, int64_t max_count);

enum class Case : uint8_t {
  kLower,
  kUpper,
  kCapitalized,
  kTitle,       // str.title: a word starts after anything but a letter.
  kJinjaTitle,  // The filter: a word starts after a space, a hyphen or an opening bracket.
};
Value change_case(const Value& text, Case style);

}  // namespace basalt::jinja
