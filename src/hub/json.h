#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace basalt::hub {

// A place in an untrusted JSON document, which it keeps alive. A missing member reads as null. The getters throw
// errors that name the document and the key.
class Json {
 public:
  static Json parse(std::string_view text, const std::string& origin);
  static Json read(const std::string& path);
  static Json read_if_present(const std::string& path);  // Null without the file.

  Json operator[](std::string_view key) const;
  std::vector<Json> children() const;  // The elements of an array or the members of an object; none for null.
  std::string_view key() const { return key_; }

  explicit operator bool() const;  // Not null.
  bool is_string() const;
  bool is_list() const;
  Json otherwise(const Json& fallback) const { return *this ? *this : fallback; }

  int64_t natural() const;  // An integer that is not negative.
  double real() const;
  std::string_view string() const;
  bool flag(bool fallback) const;
  double real(double fallback) const { return *this ? real() : fallback; }
  std::string_view string(std::string_view fallback) const { return *this ? string() : fallback; }

  // Throws "ORIGIN: KEY is VALUE, but EXPECTATION".
  [[noreturn]] void reject(std::string_view expectation) const;

 private:
  struct Document;

  Json(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string key)
      : document_(std::move(document)), value_(value), key_(std::move(key)) {}

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_;
  std::string key_;  // An element has its array's.
};

}  // namespace basalt::hub
