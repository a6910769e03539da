#include "text/jinja/builtins.h"

#include "base/fail.h"
#include "text/jinja/operators.h"

namespace basalt::jinja {
namespace {

Value loop_attribute(const Value& loop, const Value& attribute) {
  const std::string_view name = attribute.as_view();
  const List& items = loop.as_list();
  const int64_t before = loop.position();
  const int64_t after = std::ssize(items) - 1 - before;
  if (name == "index0" || name == "index") return Value::integer(name == "index" ? before + 1 : before);
  if (name == "revindex0" || name == "revindex") return Value::integer(name == "revindex" ? after + 1 : after);
  if (name == "first") return Value::boolean(before == 0);
  if (name == "last") return Value::boolean(after == 0);
  if (name == "length") return Value::integer(std::ssize(items));
  if (name == "previtem" && before > 0) return items[before - 1];
  if (name == "nextitem" && after > 0) return items[before + 1];
  return Value::undefined(attribute);
}

}  // namespace

const Value& Arguments::required(size_t index) const {
  if (index >= positional.size()) fail("argument {} is missing", index + 1);
  return positional[index];
}

Value Arguments::optional(size_t index, std::string_view name, Value fallback) const {
  if (index < positional.size()) return positional[index];
  const Value* found = named.entries().empty() ? nullptr : named.find(Value::string(name));
  if (found != nullptr) return *found;
  return fallback;
}

Arguments Arguments::after(size_t count) const {
  return {List(positional.begin() + std::min(std::ssize(positional), static_cast<ptrdiff_t>(count)), positional.end()),
          named};
}

Value get_attribute(const Value& object, const Value& name) {
  if (object.is(Kind::kUndefined)) object.reject("an object");
  if (find_method(object.kind(), name.as_view()) != nullptr) return Value::function(name, object);
  return object.is(Kind::kLoop) ? loop_attribute(object, name) : find_item(object, name);
}

Value get_item(const Value& object, const Value& key) {
  Value item = find_item(object, key);
  if (item.is(Kind::kUndefined) && key.is(Kind::kString)) return get_attribute(object, key);
  return item;
}

}  // namespace basalt::jinja
