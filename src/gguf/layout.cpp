#include "gguf/layout.h"

#include <charconv>

#include "base/fail.h"

namespace basalt::gguf {

std::optional<ShardName> ShardName::parse(std::string_view path) {
  constexpr std::string_view kExample = "-00001-of-00002.gguf";
  constexpr size_t kDigits = 5;
  if (path.size() < kExample.size()) return std::nullopt;
  ShardName name{std::string(path.substr(0, path.size() - kExample.size()))};
  const char* index = &path[name.stem.size() + kExample.find("00001")];
  const char* count = &path[name.stem.size() + kExample.find("00002")];
  std::from_chars(index, index + kDigits, name.index);
  std::from_chars(count, count + kDigits, name.count);
  --name.index;
  if (name.index < 0 || name.index >= name.count || name.path() != path) return std::nullopt;
  return name;
}

std::string ShardName::path() const { return str("{}-{:05}-of-{:05}.gguf", stem, index + 1, count); }

}  // namespace basalt::gguf
