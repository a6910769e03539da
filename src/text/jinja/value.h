#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "text/marked_text.h"

namespace basalt::jinja {

class Dict;
class Value;
struct Node;

using List = std::vector<Value>;

enum class Kind : uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInteger,
  kReal,
  kString,
  kList,
  kTuple,
  kIterator,  // What `select` or `map` gives: a list that is true even when empty.
  kDict,
  kNamespace,
  kLoop,
  kMacro,
  kFunction,  // A global function, or a method with its object.
};

// A Python value, cheap to copy. Only a namespace can change, and the evaluator owns those, so there are no cycles.
class Value {
 public:
  Value();  // Undefined.
  Value(const Value&);
  Value(Value&&) noexcept;
  Value& operator=(const Value&);
  Value& operator=(Value&&) noexcept;
  ~Value();

  // If `name` is a string, errors quote it.
  static Value undefined(const Value& name);
  static Value none();
  static Value boolean(bool flag);
  static Value integer(int64_t number);
  static Value real(double number);
  static Value string(MarkedText text);
  static Value string(std::string_view text, Origin origin = Origin::kMarkup);
  static Value list(List items, Kind kind = Kind::kList);
  static Value tuple(const Value& first, const Value& second);
  static Value dict(Dict entries);
  // `loop` at one position of a list: as_list() and position() give them back.
  static Value loop(const Value& items, size_t position);
  // as_list() gives back the name and the object, which is undefined for a global function.
  static Value function(const Value& name, const Value& object);
  // These two do not own what they refer to.
  static Value name_space(Dict& entries);
  static Value macro(const Node& definition, int64_t scope_id);

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is(Kind kind) const { return kind_ == kind; }
  [[nodiscard]] bool is_integral() const { return is(Kind::kBool) || is(Kind::kInteger); }
  [[nodiscard]] bool is_number() const { return is_integral() || is(Kind::kReal); }
  [[nodiscard]] bool is_list_or_tuple() const { return is(Kind::kList) || is(Kind::kTuple); }
  [[nodiscard]] bool has_items() const { return is_list_or_tuple() || is(Kind::kIterator); }
  [[nodiscard]] bool is_true() const;
  [[nodiscard]] bool is_same_object(const Value& other) const;

  // Each throws Error for a value of another kind.
  [[nodiscard]] int64_t as_integer() const;
  [[nodiscard]] double as_real() const;
  [[nodiscard]] const MarkedText& as_text() const;
  [[nodiscard]] std::string_view as_view() const { return as_text().view(); }
  [[nodiscard]] const List& as_list() const;
  [[nodiscard]] const Dict& as_dict() const;
  [[nodiscard]] Dict& as_namespace() const;
  [[nodiscard]] const Node& as_macro() const;
  [[nodiscard]] int64_t position() const { return number_; }
  [[nodiscard]] int64_t scope_id() const { return number_; }
  // A string's text, moved out if no other value shares it.
  [[nodiscard]] MarkedText take_text() &&;

  [[nodiscard]] std::string_view kind_name() const;
  // Throws Error: "expected EXPECTED, not KIND", or that the value is undefined.
  [[noreturn]] void reject(std::string_view expected) const;

 private:
  Value(Kind kind, int64_t number, std::shared_ptr<void> object = nullptr);
  void enclose(const Value& item);

  Kind kind_ = Kind::kUndefined;
  int depth_ = 0;
  int64_t number_ = 0;  // For a real, its bits.
  std::shared_ptr<void> object_;
};

// Python's ==.
bool equal(const Value& a, const Value& b);

// A mapping that keeps the order of insertion.
class Dict {
 public:
  struct Entry {
    Value key;
    Value value;
  };

  // From key, value, key, value...
  static Dict from_alternating(const List& parts);

  // Null if absent.
  [[nodiscard]] const Value* find(const Value& key) const;
  void set(const Value& key, Value value);
  void set(std::string_view key, Value value) { set(Value::string(key), std::move(value)); }
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

 private:
  // The number of entries, if absent.
  [[nodiscard]] size_t position_of(const Value& key) const;

  std::vector<Entry> entries_;
  std::map<std::string_view, size_t> index_;  // Of the string keys past the first few, which are searched in order.
};

}  // namespace basalt::jinja
