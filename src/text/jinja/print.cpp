#include "text/jinja/print.h"

#include <utf8proc.h>

#include <charconv>
#include <cmath>
#include <string>

#include "base/fail.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/utf8.h"

namespace basalt::jinja {
namespace {

// Adds the text, but for the characters to which `escape(code)` gives a replacement.
template <class Escape>
void add_escaped(Writer& out, const MarkedText& text, Escape escape) {
  const std::string_view view = text.view();
  spend_on_scan(view.size());
  size_t copied = 0;
  for (size_t offset = 0; offset < view.size();) {
    const auto [code, size] = read_character(view, offset);
    if (const std::string replacement = code < 0 ? "" : escape(code); !replacement.empty()) {
      out.add_part(text, view.substr(copied, offset - copied));
      out.add_in_place_of(text, view.substr(offset), replacement);
      copied = offset + size;
    }
    offset += size;
  }
  out.add_part(text, view.substr(copied));
}

// The escapes that Python and JSON share.
std::string common_escape(int32_t code, char quote) {
  if (code == quote || code == '\\') return {'\\', static_cast<char>(code)};
  return code == '\n' ? "\\n" : code == '\r' ? "\\r" : code == '\t' ? "\\t" : "";
}

std::string python_escape(int32_t code, char quote) {
  if (std::string escape = common_escape(code, quote); !escape.empty()) return escape;
  const utf8proc_category_t category = utf8proc_category(code);
  if (code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS)) return "";
  return code < 0x100 ? str("\\x{:02x}", code) : code < 0x10000 ? str("\\u{:04x}", code) : str("\\U{:08x}", code);
}

std::string json_escape(int32_t code, bool ensure_ascii) {
  if (std::string escape = common_escape(code, '"'); !escape.empty()) return escape;
  if (code >= ' ' && (code < 0x7F || !ensure_ascii)) return "";
  if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
  if (code < 0x10000) return str("\\u{:04x}", code);
  return str("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
}

// The fewest digits that read back as the same number, laid out as Python does.
std::string real_to_string(double number) {
  const double magnitude = std::abs(number);
  const bool is_plain = magnitude == 0 || (magnitude >= 1e-4 && magnitude < 1e16);
  std::string text(32, '\0');
  const auto style = is_plain ? std::chars_format::fixed : std::chars_format::scientific;
  text.resize(std::to_chars(text.data(), text.data() + text.size(), number, style).ptr - text.data());
  return is_plain && text.find('.') == std::string::npos ? text + ".0" : text;
}

// Python's repr().
void represent(Writer& out, const Value& value) {
  if (value.is(Kind::kUndefined)) return out.add("Undefined");
  if (!value.is(Kind::kString)) return print(out, value);
  const std::string_view view = value.as_view();
  const bool has_only_single = view.find('\'') != std::string_view::npos && view.find('"') == std::string_view::npos;
  const std::string_view quote = has_only_single ? "\"" : "'";
  out.add(quote);
  add_escaped(out, value.as_text(), [&](int32_t code) { return python_escape(code, quote.front()); });
  out.add(quote);
}

void print_sequence(Writer& out, const Value& value) {
  const List& items = value.as_list();
  out.add(value.is(Kind::kTuple) ? "(" : "[");
  for (const Value& item : items) {
    if (&item != items.data()) out.add(", ");
    represent(out, item);
  }
  out.add(!value.is(Kind::kTuple) ? "]" : items.size() == 1 ? ",)" : ")");
}

void print_dict(Writer& out, const Dict& dict) {
  out.add("{");
  for (const Dict::Entry& entry : dict.entries()) {
    if (&entry != dict.entries().data()) out.add(", ");
    represent(out, entry.key);
    out.add(": ");
    represent(out, entry.value);
  }
  out.add("}");
}

class JsonPrinter {
 public:
  explicit JsonPrinter(const JsonStyle& style) : style_(&style) {}

  Value finish(const Value& value) && {
    write(value);
    return std::move(out_).finish();
  }

 private:
  void write(const Value& value) {
    if (value.is(Kind::kNone)) return out_.add("null");
    if (value.is(Kind::kBool)) return out_.add(value.is_true() ? "true" : "false");
    if (value.is_number()) return print(out_, value);
    if (value.is_list_or_tuple()) return write_items(value.as_list(), false);
    if (value.is(Kind::kDict)) {
      List pairs = entries_as_pairs(value.as_dict());
      if (style_->sort_keys) pairs = sorted(pairs, items_of(value).as_list(), false);
      return write_items(pairs, true);
    }
    if (!value.is(Kind::kString)) value.reject("a value that JSON can hold");
    out_.add("\"");
    add_escaped(out_, value.as_text(), [&](int32_t code) { return json_escape(code, style_->ensure_ascii); });
    out_.add("\"");
  }

  void write_items(const List& items, bool are_pairs) {
    out_.add(are_pairs ? "{" : "[");
    ++depth_;
    for (const Value& item : items) {
      if (&item != items.data()) out_.add(style_->item_separator.as_text());
      start_line();
      if (are_pairs) {
        const Value& key = item.as_list()[0];
        write(key.is(Kind::kString) ? key : to_json(key, {}));
        out_.add(style_->key_separator.as_text());
      }
      write(are_pairs ? item.as_list()[1] : item);
    }
    --depth_;
    if (!items.empty()) start_line();
    out_.add(are_pairs ? "}" : "]");
  }

  void start_line() {
    if (!style_->indent) return;
    const MarkedText& indent = style_->indent->as_text();
    out_.add("\n");
    for (int level = 0; level < depth_; ++level) out_.add(indent);
  }

  const JsonStyle* style_;
  Writer out_;
  int depth_ = 0;
};

const Value& argument_at(const List& arguments, size_t index) {
  if (index >= arguments.size()) fail("the format string needs more than {} arguments", arguments.size());
  return arguments[index];
}

// Adds the pattern up to the first of `marks`, and leaves `rest` there. False if the pattern has ended.
bool add_until(Writer& out, const Value& pattern, std::string_view& rest, std::string_view marks) {
  const size_t size = std::min(rest.find_first_of(marks), rest.size());
  spend_on_scan(size);
  out.add_part(pattern.as_text(), rest.substr(0, size));
  rest.remove_prefix(size);
  return !rest.empty();
}

}  // namespace

void print(Writer& out, const Value& value) {
  switch (value.kind()) {
    case Kind::kUndefined:
      return;
    case Kind::kNone:
      return out.add("None");
    case Kind::kBool:
      return out.add(value.is_true() ? "True" : "False");
    case Kind::kInteger:
      return out.add(std::to_string(value.as_integer()));
    case Kind::kReal:
      return out.add(real_to_string(value.as_real()));
    case Kind::kString:
      return out.add(value.as_text());
    case Kind::kList:
    case Kind::kTuple:
      return print_sequence(out, value);
    case Kind::kDict:
      return print_dict(out, value.as_dict());
    default:  // Python would print an address.
      return out.add(str("<{}>", value.kind_name()));
  }
}

Value to_string(const Value& value) {
  if (value.is(Kind::kString)) return value;
  Writer out;
  print(out, value);
  return std::move(out).finish();
}

Value to_json(const Value& value, const JsonStyle& style) { return JsonPrinter(style).finish(value); }

Value escape_html(const Value& text) {
  Writer out;
  add_escaped(out, text.as_text(), [](int32_t code) {
    if (code == '"' || code == '\'') return code == '"' ? "&#34;" : "&#39;";
    return code == '&' ? "&amp;" : code == '<' ? "&lt;" : code == '>' ? "&gt;" : "";
  });
  return std::move(out).finish();
}

Value format_fields(const Value& pattern, const List& positional, const Dict& named) {
  Writer out;
  size_t next = 0;
  for (std::string_view rest = pattern.as_view(); add_until(out, pattern, rest, "{}");) {
    if (rest.starts_with("{{") || rest.starts_with("}}")) {
      out.add_part(pattern.as_text(), rest.substr(0, 1));
      rest.remove_prefix(2);
      continue;
    }
    const size_t close = rest.find('}');
    if (close == 0 || close == std::string_view::npos) fail("unmatched brace in a format string");
    const std::string_view field = rest.substr(1, close - 1);
    size_t index = field.empty() ? next++ : 0;
    if (std::from_chars(field.data(), field.data() + field.size(), index).ptr == field.data() + field.size()) {
      print(out, argument_at(positional, index));
    } else if (const Value* argument = named.find(substring(pattern, field))) {
      print(out, *argument);
    } else {
      fail("unknown or unsupported format field '{}'", field);
    }
    rest.remove_prefix(close + 1);
  }
  return std::move(out).finish();
}

Value format_percent(const Value& pattern, const List& arguments) {
  Writer out;
  size_t next = 0;
  for (std::string_view rest = pattern.as_view(); add_until(out, pattern, rest, "%"); rest.remove_prefix(2)) {
    if (rest.starts_with("%%")) {
      out.add_part(pattern.as_text(), rest.substr(0, 1));
    } else if (rest.starts_with("%s")) {
      print(out, argument_at(arguments, next++));
    } else if (rest.starts_with("%d")) {
      print(out, Value::integer(argument_at(arguments, next++).as_integer()));
    } else {
      fail("unsupported conversion '{}' in a format string", rest.substr(0, 2));
    }
  }
  return std::move(out).finish();
}

}  // namespace basalt::jinja
