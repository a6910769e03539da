#include "hub/strings.h"

#include <algorithm>

#include "base/fail.h"
#include "gguf/files.h"

namespace basalt::hub {

std::string lower_case(std::string_view text) {
  std::string lowered(text);
  for (char& letter : lowered) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lowered;
}

bool is_word(std::string_view text, std::string_view others) {
  const std::string allowed = str("abcdefghijklmnopqrstuvwxyz0123456789{}", others);
  return !text.empty() && lower_case(text).find_first_not_of(allowed) == std::string::npos;
}

std::string read_text_file(const std::string& path) {
  constexpr size_t kMaxMiB = 128;
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const gguf::MappedFile file(path);
  std::string_view rest = file.text();
  if (rest.size() > kMaxMiB << 20) fail("{} is larger than the limit of {} MiB", path, kMaxMiB);
  if (rest.starts_with(kByteOrderMark)) rest.remove_prefix(kByteOrderMark.size());
  std::string text;
  while (!rest.empty()) {
    const size_t end = std::min(rest.find("\r\n"), rest.size());
    text += rest.substr(0, end);
    rest.remove_prefix(std::min(end + 1, rest.size()));
  }
  return text;
}

}  // namespace basalt::hub
