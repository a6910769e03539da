#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "basalt/chat.h"
#include "text/jinja/template.h"
#include "text/marked_text.h"
#include "text/tokenizer.h"

namespace basalt {

// A model's chat template. Text that comes from the caller never becomes a special token; all other text gets the ids
// that transformers' apply_chat_template gives. Immutable, so threads may share one.
class ChatTemplate {
 public:
  // The tokenizer must outlive the template. Both throw Error for a missing template or a syntax error.
  ChatTemplate(const gguf::Metadata& metadata, const Tokenizer& tokenizer);
  ChatTemplate(std::string_view source, const Tokenizer& tokenizer);

  // Whether the file has a template. Base models often have none.
  [[nodiscard]] static bool is_in(const gguf::Metadata& metadata);

  // Both throw Error if the template rejects the conversation or an option is not the JSON described above.
  [[nodiscard]] MarkedText render(std::span<const ChatMessage> messages, const ChatOptions& options = {}) const;
  [[nodiscard]] std::vector<int32_t> encode(std::span<const ChatMessage> messages,
                                            const ChatOptions& options = {}) const;

 private:
  jinja::Template template_;
  const Tokenizer* tokenizer_;
};

}  // namespace basalt
