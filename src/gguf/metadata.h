#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace basalt::gguf {

// Numbered as in the file.
enum class ValueType : uint8_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };

// The size of one number or flag; 0 for a string or an array.
size_t value_bytes(ValueType type);

// Text from a file, made fit for a one-line message: in quotes, shortened if long, with control characters escaped.
std::string quote(std::string_view text);

// A scalar or an array, kept in the file's encoding, so that a vocabulary is one allocation.
struct Value {
  ValueType type = ValueType::kU8;  // Of the elements.
  bool is_array = false;
  uint64_t count = 1;
  std::string bytes;  // The elements in order. Each string follows its 64-bit length.

  // For people: a scalar on one line, shortened if long, or an array's first elements and its length.
  std::string summary() const;
};

// The keys and values of a model. A getter throws an error that names the key if the value is of another kind, or if
// the key is missing and there is no fallback. Views stay valid until the key is set again or the metadata is gone.
class Metadata {
 public:
  using Entries = std::map<std::string, Value, std::less<>>;

  bool contains(std::string_view key) const { return entries_.contains(key); }
  const Entries& entries() const { return entries_; }

  // Integers and flags may be stored in any integer type, and reals in any numeric type.
  int64_t integer(std::string_view key) const;
  double real(std::string_view key) const;
  std::string_view string(std::string_view key) const;
  int64_t integer(std::string_view key, int64_t fallback) const { return contains(key) ? integer(key) : fallback; }
  double real(std::string_view key, double fallback) const { return contains(key) ? real(key) : fallback; }
  bool flag(std::string_view key, bool fallback) const { return contains(key) ? integer(key) != 0 : fallback; }
  std::string_view string(std::string_view key, std::string_view fallback) const {
    return contains(key) ? string(key) : fallback;
  }

  // A scalar reads as an array of one. Unsigned 64-bit elements keep their bits.
  std::vector<int64_t> integers(std::string_view key) const;
  std::vector<std::string_view> strings(std::string_view key) const;

  // The C++ type is the stored type. llama.cpp wants uint32_t counts, float reals and int32_t arrays.
  template <class T>
    requires std::is_arithmetic_v<T>
  void set(std::string_view key, T number) {
    set(key, Value{type_of<T>(), false, 1, {reinterpret_cast<const char*>(&number), sizeof number}});
  }
  template <class T>
    requires std::is_arithmetic_v<T>
  void set(std::string_view key, const std::vector<T>& numbers) {
    Value value{type_of<T>(), true, numbers.size(), {}};
    for (const T number : numbers) value.bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
    set(key, std::move(value));
  }
  void set(std::string_view key, std::string_view text);
  void set(std::string_view key, std::span<const std::string> texts);
  void set(std::string_view key, Value value);
  void erase(std::string_view key);

 private:
  template <class T>
  static constexpr ValueType type_of() {
    using enum ValueType;
    if (std::is_same_v<T, bool>) return kBool;
    if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? kF32 : kF64;
    if (std::is_signed_v<T>) return sizeof(T) == 1 ? kI8 : sizeof(T) == 2 ? kI16 : sizeof(T) == 4 ? kI32 : kI64;
    return sizeof(T) == 1 ? kU8 : sizeof(T) == 2 ? kU16 : sizeof(T) == 4 ? kU32 : kU64;
  }

  const Value& at(std::string_view key) const;

  Entries entries_;
};

}  // namespace basalt::gguf
