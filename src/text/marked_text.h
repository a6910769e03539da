#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace basalt {

// Who wrote a piece of a prompt. Only markup can spell a special token.
enum class Origin : uint8_t { kMarkup, kMessage };

// A string that remembers the origin of each byte.
class MarkedText {
 public:
  MarkedText() = default;
  MarkedText(std::string_view text, Origin origin) { append(text, origin); }

  void append(std::string_view text, Origin origin);
  // Appends bytes [begin, end) of another text.
  void append(const MarkedText& other, size_t begin, size_t end);

  [[nodiscard]] std::string_view view() const { return bytes_; }
  [[nodiscard]] size_t size() const { return bytes_.size(); }
  [[nodiscard]] size_t num_origin_changes() const { return changes_.size(); }
  [[nodiscard]] Origin origin(size_t offset) const;
  // Whether all of bytes [begin, end) are markup.
  [[nodiscard]] bool is_markup(size_t begin, size_t end) const;

 private:
  [[nodiscard]] size_t run_at(size_t offset) const;

  std::string bytes_;
  std::vector<size_t> changes_;  // The offsets at which the origin flips, starting from markup.
};

}  // namespace basalt
