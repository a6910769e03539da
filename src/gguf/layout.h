#pragma once

// What the reader and the writer agree on. A file is a header (magic, version, counts, metadata, tensor list), padding,
// and the tensors' data, each at a multiple of the alignment. All numbers are little-endian.

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace basalt::gguf {

static_assert(std::endian::native == std::endian::little);

inline constexpr std::string_view kMagic = "GGUF";
inline constexpr uint32_t kVersion = 3;
inline constexpr size_t kDefaultAlignment = 32;
inline constexpr size_t kMaxDimensions = 4;

inline constexpr std::string_view kAlignmentKey = "general.alignment";
inline constexpr std::string_view kShardIndexKey = "split.no";
inline constexpr std::string_view kShardCountKey = "split.count";
inline constexpr std::string_view kTensorCountKey = "split.tensors.count";

template <class T>
void append_number(std::string& encoded, T number) {
  encoded.append(reinterpret_cast<const char*>(&number), sizeof number);
}

inline void append_string(std::string& encoded, std::string_view text) {
  append_number<uint64_t>(encoded, text.size());
  encoded += text;
}

// "STEM-00002-of-00003.gguf" has index 1 and count 3.
struct ShardName {
  std::string stem;
  int index = 0;
  int count = 1;

  static std::optional<ShardName> parse(std::string_view path);
  std::string path() const;
};

}  // namespace basalt::gguf
