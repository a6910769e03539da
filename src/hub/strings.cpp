#include "hub/strings.h"

#include "base/fail.h"
#include "gguf/files.h"
#include "text/utf8.h"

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
  const gguf::MappedFile file(path);
  if (file.text().size() > kMaxMiB << 20) fail("{} is larger than the limit of {} MiB", path, kMaxMiB);
  return to_plain_text(std::string(file.text()));
}

}  // namespace basalt::hub
