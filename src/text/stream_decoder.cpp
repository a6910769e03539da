#include "text/stream_decoder.h"

#include <string_view>
#include <utility>

#include "text/utf8.h"

namespace basalt {

std::string StreamDecoder::push(int32_t token) {
  if (tokenizer_->is_control(token)) return {};
  pending_ += tokenizer_->piece(token);
  std::string text;
  size_t offset = 0;
  while (offset < pending_.size()) {
    const Character character = read_character(pending_, offset);
    if (character.code == Character::kCutShort) break;
    text += character.is_valid() ? std::string_view(pending_).substr(offset, character.size) : kReplacementCharacter;
    offset += character.size;
  }
  pending_.erase(0, offset);
  return text;
}

std::string StreamDecoder::finish() {
  return std::string(std::exchange(pending_, {}).empty() ? "" : kReplacementCharacter);
}

}  // namespace basalt
