#include "text/jinja/json.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "base/fail.h"
#include "text/jinja/limits.h"

namespace basalt::jinja {
namespace {

// Receives nlohmann's parsing events. Its ordered_json would do, but takes quadratic time over an object's keys.
class ValueBuilder {
 public:
  explicit ValueBuilder(std::string_view what) : what_(what) {}

  [[nodiscard]] const Value& result() const { return open_.front().front(); }

  bool null() { return add(Value::none()); }
  bool boolean(bool flag) { return add(Value::boolean(flag)); }
  bool number_integer(int64_t number) { return add(Value::integer(number)); }
  bool number_unsigned(uint64_t number) {
    return std::in_range<int64_t>(number) ? number_integer(static_cast<int64_t>(number))
                                          : add(Value::real(static_cast<double>(number)));
  }
  bool number_float(double number, const std::string& /*spelling*/) { return add(Value::real(number)); }
  bool string(const std::string& text) { return add(Value::string(text, Origin::kMessage)); }
  bool key(const std::string& text) { return string(text); }
  static bool binary(const nlohmann::json::binary_t& /*bytes*/) { return false; }  // JSON text has none.

  bool start_array(size_t /*size*/) {
    if (open_.size() > kMaxValueDepth) fail("{} nest more than {} deep", what_, kMaxValueDepth);
    open_.emplace_back();
    return true;
  }
  bool start_object(size_t size) { return start_array(size); }
  bool end_array() { return add(Value::list(close())); }
  bool end_object() { return add(Value::dict(Dict::from_alternating(close()))); }

  bool parse_error(size_t offset, const std::string& /*token*/, const std::exception& /*error*/) {
    fail("{} are not valid JSON: the first fault is at byte {}", what_, offset);
  }

 private:
  bool add(Value value) {
    open_.back().push_back(std::move(value));
    return true;
  }

  List close() {
    List items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  std::string_view what_;
  std::vector<List> open_{1};  // The document, then the items so far of each open array or object.
};

}  // namespace

Value parse_json(std::string_view json, std::string_view what) {
  ValueBuilder builder(what);
  nlohmann::json::sax_parse(json, &builder);
  return builder.result();
}

}  // namespace basalt::jinja
