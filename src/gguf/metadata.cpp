#include "gguf/metadata.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/fail.h"
#include "gguf/layout.h"

namespace basalt::gguf {
namespace {

using enum ValueType;

template <class T>
T load(const Value& value, size_t index) {
  T number;
  std::memcpy(&number, value.bytes.data() + index * sizeof number, sizeof number);
  return number;
}

bool is_real(ValueType type) { return type == kF32 || type == kF64; }
bool is_integer(ValueType type) { return value_bytes(type) != 0 && !is_real(type); }

int64_t integer_at(const Value& value, size_t index) {
  switch (value.type) {
    case kI8:
      return load<int8_t>(value, index);
    case kU16:
      return load<uint16_t>(value, index);
    case kI16:
      return load<int16_t>(value, index);
    case kU32:
      return load<uint32_t>(value, index);
    case kI32:
      return load<int32_t>(value, index);
    case kU64:
    case kI64:
      return load<int64_t>(value, index);
    default:
      return load<uint8_t>(value, index);
  }
}

// Takes one string off the front of an encoded list.
std::string_view take_string(std::string_view& encoded) {
  uint64_t length = 0;
  std::memcpy(&length, encoded.data(), sizeof length);
  const std::string_view text = encoded.substr(sizeof length, length);
  encoded.remove_prefix(sizeof length + text.size());
  return text;
}

std::string number_text(const Value& value, size_t index) {
  if (value.type == kF32) return str("{}", load<float>(value, index));
  if (value.type == kF64) return str("{}", load<double>(value, index));
  if (value.type == kU64) return str("{}", load<uint64_t>(value, index));
  if (value.type == kBool) return integer_at(value, index) != 0 ? "true" : "false";
  return str("{}", integer_at(value, index));
}

[[noreturn]] void fail_kind(std::string_view key, const Value& value, std::string_view wanted) {
  fail("the model's key {} should be {}, but is {}", key, wanted, value.summary());
}

}  // namespace

size_t value_bytes(ValueType type) {
  static constexpr std::array<uint8_t, 13> kBytes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
  return kBytes[static_cast<size_t>(type)];
}

std::string quote(std::string_view text) {
  constexpr size_t kShownBytes = 80;
  size_t shown = std::min(text.size(), kShownBytes);
  while (shown > 0 && shown < text.size() && (text[shown] & 0xC0) == 0x80) --shown;  // Keeps characters whole.
  std::string line = "\"";
  for (const char letter : text.substr(0, shown)) {
    const auto code = static_cast<unsigned char>(letter);
    if (letter == '\n') {
      line += "\\n";
    } else if (code < 0x20 || code == 0x7F) {
      line += str("\\x{:02x}", code);
    } else {
      line += letter;
    }
  }
  return line + (shown < text.size() ? "\"..." : "\"");
}

std::string Value::summary() const {
  constexpr uint64_t kShownElements = 4;
  std::string_view encoded = bytes;
  std::string line;
  for (size_t i = 0; i < std::min(count, kShownElements); ++i) {
    if (i > 0) line += ", ";
    line += type == kString ? quote(take_string(encoded)) : number_text(*this, i);
  }
  if (!is_array) return line;
  return count > kShownElements ? str("[{}, ...] ({} values)", line, count) : str("[{}]", line);
}

const Value& Metadata::at(std::string_view key) const {
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) fail("the model lacks the key {}", key);
  return entry->second;
}

int64_t Metadata::integer(std::string_view key) const {
  const Value& value = at(key);
  if (value.is_array || !is_integer(value.type)) fail_kind(key, value, "an integer");
  const int64_t number = integer_at(value, 0);
  if (value.type == kU64 && number < 0) fail_kind(key, value, "below 2^63");
  return number;
}

double Metadata::real(std::string_view key) const {
  const Value& value = at(key);
  if (value.is_array || value.type == kString) fail_kind(key, value, "a number");
  if (!is_real(value.type)) return static_cast<double>(integer(key));
  return value.type == kF32 ? load<float>(value, 0) : load<double>(value, 0);
}

std::string_view Metadata::string(std::string_view key) const {
  const Value& value = at(key);
  if (value.is_array || value.type != kString) fail_kind(key, value, "a string");
  std::string_view encoded = value.bytes;
  return take_string(encoded);
}

std::vector<int64_t> Metadata::integers(std::string_view key) const {
  const Value& value = at(key);
  if (!is_integer(value.type)) fail_kind(key, value, "a list of integers");
  std::vector<int64_t> numbers(value.count);
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = integer_at(value, i);
  return numbers;
}

std::vector<std::string_view> Metadata::strings(std::string_view key) const {
  const Value& value = at(key);
  if (value.type != kString) fail_kind(key, value, "a list of strings");
  std::vector<std::string_view> texts(value.count);
  std::string_view encoded = value.bytes;
  for (std::string_view& text : texts) text = take_string(encoded);
  return texts;
}

void Metadata::set(std::string_view key, std::string_view text) {
  Value value{kString, false, 1, {}};
  append_string(value.bytes, text);
  set(key, std::move(value));
}

void Metadata::set(std::string_view key, std::span<const std::string> texts) {
  Value value{kString, true, texts.size(), {}};
  for (const std::string& text : texts) append_string(value.bytes, text);
  set(key, std::move(value));
}

void Metadata::set(std::string_view key, Value value) { entries_.insert_or_assign(std::string(key), std::move(value)); }

void Metadata::erase(std::string_view key) { entries_.erase(std::string(key)); }

}  // namespace basalt::gguf
