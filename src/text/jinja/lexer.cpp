#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/fail.h"
#include "text/jinja/limits.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace basalt::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;
constexpr size_t kMaxMessageCharacters = 500;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_name_character(char c) { return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

// As Jinja does, reads every line ending as \n and drops the last one. Also drops a byte order mark.
std::string normalize_source(std::string_view source) {
  if (source.starts_with("\uFEFF")) source.remove_prefix(3);
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() && {
    while (read_text()) {
      const char opening = rest_[1];
      const size_t tag_size = size_of_opening(rest_);
      if (const size_t size = size_of_word_tag(rest_, "raw"); size > 0) {
        advance(size);
        read_raw();
      } else if (opening == '#') {
        advance(tag_size);
        skip_comment();
      } else {
        add(Token::Type::kSymbol, rest_.substr(0, 2));
        advance(tag_size);
        read_tag(opening == '%' ? "%}" : "}}");
      }
    }
    add(Token::Type::kEnd, "");
    return std::move(tokens_);
  }

 private:
  static size_t size_of_modifier(std::string_view text) {
    return text.starts_with('-') || text.starts_with('+') ? 1 : 0;
  }
  static size_t size_of_opening(std::string_view tag) { return 2 + size_of_modifier(tag.substr(2)); }

  // If the text starts with a block tag that holds only `word`, the offset of that tag's closing. Otherwise 0.
  static size_t size_of_word_tag(std::string_view text, std::string_view word) {
    if (!text.starts_with("{%")) return 0;
    std::string_view rest = strip_spaces(text.substr(size_of_opening(text)), Sides::kLeft);
    if (!rest.starts_with(word)) return 0;
    rest = strip_spaces(rest.substr(word.size()), Sides::kLeft);
    return rest.substr(size_of_modifier(rest)).starts_with("%}") ? text.size() - rest.size() : 0;
  }

  void add(Token::Type type, std::string_view spelling, Value value = {}) {
    tokens_.push_back({type, line_, std::string(spelling), std::move(value)});
  }

  std::string_view advance(size_t size) {
    const std::string_view passed = rest_.substr(0, size);
    line_ += static_cast<int>(std::ranges::count(passed, '\n'));
    rest_.remove_prefix(passed.size());
    return passed;
  }

  void skip_spaces() { advance(rest_.size() - strip_spaces(rest_, Sides::kLeft).size()); }

  // Reads up to the next tag, and says whether there is one.
  bool read_text() {
    size_t size = rest_.find('{');
    while (size != kNotFound && rest_.substr(size + 1, 1).find_first_of("{%#") != 0) size = rest_.find('{', size + 1);
    add_text(size);
    return !rest_.empty();
  }

  void add_text(size_t size) {
    const bool starts_line = rest_.size() == source_.size() || source_[source_.size() - rest_.size() - 1] == '\n';
    std::string_view text = advance(size);
    const std::string_view modifier = rest_.empty() ? "+" : rest_.substr(2, 1);
    if (modifier == "-") {
      text = strip_spaces(text, Sides::kRight);
    } else if (modifier != "+" && rest_[1] != '{') {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && strip_spaces(text.substr(last_line), Sides::kLeft).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) add(Token::Type::kText, "", Value::string(text));
  }

  // Passes the closing of a tag, and the white space that it removes, if that comes next.
  bool skip_closing(std::string_view closing, bool trims_newline) {
    const size_t modifier_size = size_of_modifier(rest_);
    if (!rest_.substr(modifier_size).starts_with(closing)) return false;
    if (advance(modifier_size + closing.size()).starts_with('-')) {
      skip_spaces();
    } else if (trims_newline && modifier_size == 0 && rest_.starts_with('\n')) {
      advance(1);
    }
    return true;
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == kNotFound) fail_at(line_, "the comment is never closed");
    advance(end > 0 ? end - size_of_modifier(rest_.substr(end - 1)) : 0);
    skip_closing("#}", true);
  }

  void read_raw() {
    skip_closing("%}", false);
    size_t end = rest_.find("{%");
    while (end != kNotFound && size_of_word_tag(rest_.substr(end), "endraw") == 0) end = rest_.find("{%", end + 1);
    if (end == kNotFound) fail_at(line_, "expected 'endraw'");
    add_text(end);
    advance(size_of_word_tag(rest_, "endraw"));
    skip_closing("%}", true);
  }

  void read_tag(std::string_view closing) {
    open_braces_ = 0;
    for (skip_spaces(); open_braces_ > 0 || !skip_closing(closing, closing == "%}"); skip_spaces()) {
      if (rest_.empty()) fail_at(line_, str("expected '{}'", closing));
      if (rest_.front() == '"' || rest_.front() == '\'') {
        read_string();
      } else if (is_digit(rest_.front())) {
        read_number();
      } else if (is_name_character(rest_.front())) {
        add(Token::Type::kName, advance(std::ranges::find_if_not(rest_, is_name_character) - rest_.begin()));
      } else {
        read_symbol();
      }
    }
    add(Token::Type::kSymbol, closing);
  }

  void read_symbol() {
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (rest_.starts_with(pair)) return add(Token::Type::kSymbol, advance(2));
    }
    if (std::string_view("+-*/%~|<>=.,:()[]{}").find(rest_.front()) == kNotFound) {
      fail_at(line_, str("unexpected character '{}'", rest_.substr(0, read_character(rest_, 0).size)));
    }
    if (rest_.front() == '{') ++open_braces_;
    if (rest_.front() == '}') --open_braces_;
    add(Token::Type::kSymbol, advance(1));
  }

  // Appends `prefix` and the digits after it, if both come next.
  bool read_digits(std::string_view prefix, std::string& number) {
    const auto digit_follows = [&](std::string_view text) {
      return rest_.starts_with(text) && rest_.size() > text.size() && is_digit(rest_[text.size()]);
    };
    if (!digit_follows(prefix)) return false;
    number += advance(prefix.size());
    while (digit_follows("") || digit_follows("_")) number += advance(digit_follows("") ? 1 : 2).back();
    return true;
  }

  void read_number() {
    std::string number;
    read_digits("", number);
    const size_t whole_size = number.size();
    if (tokens_.back().spelling != ".") {  // In `rows.0.1`, both are indices.
      read_digits(".", number);
      for (const std::string_view exponent : {"e", "e+", "e-", "E", "E+", "E-"}) {
        if (read_digits(exponent, number)) break;
      }
    }
    const auto parse = [&](auto result) {
      if (std::from_chars(number.data(), number.data() + number.size(), result).ec != std::errc()) {
        fail_at(line_, "the number is out of range");
      }
      return result;
    };
    add(Token::Type::kLiteral, "",
        number.size() == whole_size ? Value::integer(parse(int64_t{})) : Value::real(parse(0.0)));
  }

  void read_string() {
    const int first_line = line_;
    const std::string_view quote = advance(1);
    std::string text;
    while (!rest_.starts_with(quote)) {
      if (rest_.empty()) fail_at(first_line, "the string is never closed");
      const char c = advance(1).front();
      if (c == '\\' && !rest_.empty()) {
        text += read_escape();
      } else {
        text += c;
      }
    }
    advance(1);
    tokens_.push_back({Token::Type::kLiteral, first_line, "", Value::string(text)});
  }

  // What follows a backslash, by Python's rules.
  std::string read_escape() {
    if (const size_t index = std::string_view("ntrabfv\\'\"\n").find(rest_.front()); index != kNotFound) {
      advance(1);
      return std::string(std::string_view("\n\t\r\a\b\f\v\\'\"").substr(index, 1));
    }
    const size_t hex_size = rest_.front() == 'x' ? 2 : rest_.front() == 'u' ? 4 : rest_.front() == 'U' ? 8 : 0;
    const bool is_hex = hex_size > 0;
    if (is_hex) advance(1);
    const std::string_view digits = rest_.substr(0, is_hex ? hex_size : 3);
    uint32_t code = 0;
    const size_t size =
        std::from_chars(digits.data(), digits.data() + digits.size(), code, is_hex ? 16 : 8).ptr - digits.data();
    if (size < hex_size || code > 0x10FFFF) fail_at(line_, "invalid escape in a string");
    advance(size);
    return size == 0 ? "\\" : to_utf8(static_cast<int32_t>(code));
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  int open_braces_ = 0;  // Inside a mapping, }} does not close the tag.
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  if (source.size() > kMaxSourceBytes) fail("the chat template is longer than {} MiB", kMaxSourceBytes >> 20);
  return Lexer(normalize_source(source)).run();
}

void fail_at(int line, std::string_view message) {
  // A template chooses its own messages, so they may be long or hold control characters.
  std::string text(message.substr(0, message.size() - skip_characters(message, kMaxMessageCharacters).size()));
  std::ranges::replace_if(text, [](char c) { return static_cast<uint8_t>(c) < ' '; }, ' ');
  fail("chat template, line {}: {}", line, text);
}

}  // namespace basalt::jinja
