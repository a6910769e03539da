#include "hub/json.h"

#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "gguf/metadata.h"
#include "hub/strings.h"

namespace basalt::hub {
namespace {

void check_nesting(std::string_view text, const std::string& origin) {
  constexpr int kMaxDepth = 64;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '\\') ++i;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    if (letter == ']' || letter == '}') --depth;
    if ((letter == '[' || letter == '{') && ++depth > kMaxDepth) fail("{} is nested over {} deep", origin, kMaxDepth);
  }
}

}  // namespace

struct Json::Document {
  std::string origin;
  nlohmann::json root;
};

Json Json::parse(std::string_view text, const std::string& origin) {
  check_nesting(text, origin);
  const auto document = std::make_shared<Document>(origin);
  try {
    document->root = nlohmann::json::parse(text);
  } catch (const nlohmann::json::parse_error& error) {
    fail("{} is not valid JSON, at byte {}", origin, error.byte);
  } catch (const nlohmann::json::out_of_range&) {
    fail("{} holds a number that is too large", origin);
  }
  return {document, &document->root, "the document"};
}

Json Json::read(const std::string& path) { return parse(read_text_file(path), path); }

Json Json::read_if_present(const std::string& path) {
  return access(path.c_str(), F_OK) == 0 ? read(path) : parse("null", path);
}

Json Json::operator[](std::string_view key) const {
  static const nlohmann::json kNull;
  const auto member = value_->find(key);
  return {document_, member == value_->end() ? &kNull : &*member, std::string(key)};
}

std::vector<Json> Json::children() const {
  if (*this && !value_->is_structured()) reject("it should be a list or an object");
  std::vector<Json> all;
  all.reserve(value_->size());
  for (auto child = value_->begin(); child != value_->end(); ++child) {
    all.push_back({document_, &*child, value_->is_object() ? child.key() : key_});
  }
  return all;
}

Json::operator bool() const { return !value_->is_null(); }

bool Json::is_string() const { return value_->is_string(); }

bool Json::is_list() const { return value_->is_array(); }

int64_t Json::natural() const {
  if (!value_->is_number_integer() || value_->get<int64_t>() < 0) reject("it should be a whole number");
  return value_->get<int64_t>();
}

double Json::real() const {
  if (!value_->is_number()) reject("it should be a number");
  return value_->get<double>();
}

std::string_view Json::string() const {
  if (!is_string()) reject("it should be a string");
  return value_->get_ref<const std::string&>();
}

bool Json::flag(bool fallback) const {
  if (*this && !value_->is_boolean()) reject("it should be true or false");
  return *this ? value_->get<bool>() : fallback;
}

void Json::reject(std::string_view expectation) const {
  std::string shown = "missing";
  if (is_string()) {
    shown = gguf::quote(value_->get_ref<const std::string&>());
  } else if (*this) {
    shown = value_->is_structured() ? str("an {}", value_->type_name()) : value_->dump();
  }
  fail("{}: {} is {}, but {}", document_->origin, is_word(key_, "_. ") ? key_ : gguf::quote(key_), shown, expectation);
}

}  // namespace basalt::hub
