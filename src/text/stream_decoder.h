#pragma once

#include <cstdint>
#include <string>

#include "text/tokenizer.h"

namespace basalt {

// Turns a reply's tokens into text as they come. Every result is valid UTF-8, and the results joined do not depend on
// where the tokens cut the text. Control tokens give no text.
class StreamDecoder {
 public:
  // The tokenizer must outlive the decoder.
  explicit StreamDecoder(const Tokenizer& tokenizer) : tokenizer_(&tokenizer) {}

  // The characters that this token completes, perhaps none. Bytes that can never form a character become U+FFFD.
  [[nodiscard]] std::string push(int32_t token);
  // Ends the reply: U+FFFD if it stops inside a character, else nothing. The decoder is then as new.
  [[nodiscard]] std::string finish();

 private:
  const Tokenizer* tokenizer_;
  std::string pending_;  // The start of a character.
};

}  // namespace basalt
