#include "text/jinja/value.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/fail.h"
#include "text/jinja/limits.h"

namespace basalt::jinja {
namespace {

constexpr size_t kUnindexedEntries = 16;
constexpr size_t kAllocationSteps = 3;

std::shared_ptr<void> unowned(void* object) { return {std::shared_ptr<void>(), object}; }

bool equal_dicts(const Dict& a, const Dict& b) {
  return a.entries().size() == b.entries().size() && std::ranges::all_of(a.entries(), [&](const Dict::Entry& entry) {
           const Value* other = b.find(entry.key);
           return other != nullptr && equal(entry.value, *other);
         });
}

}  // namespace

// Out of line, which keeps the interpreter's code small and quick to compile.
Value::Value() = default;
Value::Value(const Value&) = default;
Value::Value(Value&&) noexcept = default;
Value& Value::operator=(const Value&) = default;
Value& Value::operator=(Value&&) noexcept = default;
Value::~Value() = default;

Value::Value(Kind kind, int64_t number, std::shared_ptr<void> object)
    : kind_(kind), number_(number), object_(std::move(object)) {}

Value Value::undefined(const Value& name) {
  return {Kind::kUndefined, 0, name.is(Kind::kString) ? name.object_ : nullptr};
}
Value Value::none() { return {Kind::kNone, 0}; }
Value Value::boolean(bool flag) { return {Kind::kBool, flag ? 1 : 0}; }
Value Value::integer(int64_t number) { return {Kind::kInteger, number}; }
Value Value::real(double number) { return {Kind::kReal, std::bit_cast<int64_t>(number)}; }
Value Value::string(std::string_view text, Origin origin) { return string(MarkedText(text, origin)); }
Value Value::tuple(const Value& first, const Value& second) { return list({first, second}, Kind::kTuple); }
Value Value::function(const Value& name, const Value& object) { return list({name, object}, Kind::kFunction); }
Value Value::name_space(Dict& entries) { return {Kind::kNamespace, 0, unowned(&entries)}; }

Value Value::string(MarkedText text) {
  spend(kAllocationSteps);
  return {Kind::kString, 0, std::make_shared<MarkedText>(std::move(text))};
}

Value Value::list(List items, Kind kind) {
  spend(kAllocationSteps + items.size());
  Value result(kind, 0);
  for (const Value& item : items) result.enclose(item);
  result.object_ = std::make_shared<List>(std::move(items));
  return result;
}

Value Value::dict(Dict entries) {
  spend(kAllocationSteps + entries.entries().size());
  Value result(Kind::kDict, 0);
  for (const auto& [key, value] : entries.entries()) {
    result.enclose(key);
    result.enclose(value);
  }
  result.object_ = std::make_shared<Dict>(std::move(entries));
  return result;
}

Value Value::loop(const Value& items, size_t position) {
  Value result = items;
  result.kind_ = Kind::kLoop;
  result.number_ = static_cast<int64_t>(position);
  return result;
}

Value Value::macro(const Node& definition, int64_t scope_id) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): as_macro() restores the const.
  return {Kind::kMacro, scope_id, unowned(const_cast<Node*>(&definition))};
}

void Value::enclose(const Value& item) {
  depth_ = std::max(depth_, item.depth_ + 1);
  if (depth_ > kMaxValueDepth) fail("values nest more than {} deep", kMaxValueDepth);
}

bool Value::is_true() const {
  if (is_number()) return as_real() != 0;
  if (is(Kind::kString)) return !as_view().empty();
  if (is_list_or_tuple()) return !as_list().empty();
  if (is(Kind::kDict)) return !as_dict().entries().empty();
  return !is(Kind::kUndefined) && !is(Kind::kNone);
}

bool Value::is_same_object(const Value& other) const {
  return kind_ == other.kind_ && number_ == other.number_ && object_ == other.object_;
}

int64_t Value::as_integer() const {
  if (!is_integral()) reject("an integer");
  return number_;
}

double Value::as_real() const {
  if (!is_number()) reject("a number");
  return is(Kind::kReal) ? std::bit_cast<double>(number_) : static_cast<double>(number_);
}

const MarkedText& Value::as_text() const {
  if (!is(Kind::kString)) reject("a string");
  return *static_cast<const MarkedText*>(object_.get());
}

const List& Value::as_list() const {
  if (!has_items() && !is(Kind::kLoop) && !is(Kind::kFunction)) reject("a list");
  return *static_cast<const List*>(object_.get());
}

const Dict& Value::as_dict() const {
  if (!is(Kind::kDict)) reject("a mapping");
  return *static_cast<const Dict*>(object_.get());
}

Dict& Value::as_namespace() const {
  if (!is(Kind::kNamespace)) reject("a namespace");
  return *static_cast<Dict*>(object_.get());
}

const Node& Value::as_macro() const {
  if (!is(Kind::kMacro)) reject("a macro or function");
  return *static_cast<const Node*>(object_.get());
}

MarkedText Value::take_text() && {
  const MarkedText& text = as_text();
  if (object_.use_count() == 1) return std::move(*static_cast<MarkedText*>(object_.get()));
  spend_on_copy(text.size() + sizeof(size_t) * text.num_origin_changes());
  return text;
}

std::string_view Value::kind_name() const {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"an undefined value", "none", "a boolean", "an integer", "a float", "a string", "a list", "a tuple",
       "an iterator", "a mapping", "a namespace", "a loop", "a macro", "a function"});
  return kNames[static_cast<size_t>(kind_)];
}

void Value::reject(std::string_view expected) const {
  if (is(Kind::kUndefined) && object_) fail("'{}' is undefined", static_cast<const MarkedText*>(object_.get())->view());
  fail("expected {}, not {}", expected, kind_name());
}

bool equal(const Value& a, const Value& b) {
  spend(1);
  if (a.is_integral() && b.is_integral()) return a.as_integer() == b.as_integer();
  if (a.is_number() && b.is_number()) return a.as_real() == b.as_real();
  if (a.kind() != b.kind()) return false;
  if (a.is(Kind::kUndefined) || a.is_same_object(b)) return true;
  if (a.is(Kind::kString)) {
    spend(std::min(a.as_view().size(), b.as_view().size()) / 256);
    return a.as_view() == b.as_view();
  }
  if (a.is_list_or_tuple()) {
    return std::equal(a.as_list().begin(), a.as_list().end(), b.as_list().begin(), b.as_list().end(), equal);
  }
  return a.is(Kind::kDict) && equal_dicts(a.as_dict(), b.as_dict());
}

Dict Dict::from_alternating(const List& parts) {
  Dict dict;
  for (size_t i = 0; i < parts.size(); i += 2) dict.set(parts[i], parts[i + 1]);
  return dict;
}

const Value* Dict::find(const Value& key) const {
  const size_t position = position_of(key);
  return position < entries_.size() ? &entries_[position].value : nullptr;
}

void Dict::set(const Value& key, Value value) {
  const size_t position = position_of(key);
  if (position < entries_.size()) {
    entries_[position].value = std::move(value);
    return;
  }
  spend(1);
  entries_.push_back({key, std::move(value)});
  if (position >= kUnindexedEntries && key.is(Kind::kString)) index_.emplace(key.as_view(), position);
}

size_t Dict::position_of(const Value& key) const {
  if (!key.is(Kind::kString)) {
    const auto matches = [&](const Entry& entry) { return equal(entry.key, key); };
    return std::ranges::find_if(entries_, matches) - entries_.begin();
  }
  const std::string_view name = key.as_view();
  spend(name.size() / 32);
  for (size_t i = 0; i < std::min(entries_.size(), kUnindexedEntries); ++i) {
    if (entries_[i].key.is(Kind::kString) && entries_[i].key.as_view() == name) return i;
  }
  const auto found = index_.find(name);
  return found == index_.end() ? entries_.size() : found->second;
}

}  // namespace basalt::jinja
