#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "basalt/engine.h"
#include "text/stream_decoder.h"

namespace basalt {

// Collects a reply's tokens and text, and says where it ends. The caller's callback runs only in `flush` and `finish`,
// so that it can wait until the device has work.
class ReplyWriter {
 public:
  // The tokenizer may be null. Throws for stop strings that cannot be used.
  ReplyWriter(const Tokenizer* tokenizer, const GenerateOptions& options, Reply& reply);

  // Returns the reason if the reply ends with this token.
  std::optional<FinishReason> push(int32_t token);

  void flush();
  void finish();

 private:
  // A head may have more rows than the tokenizer has tokens.
  bool is_spelled(int32_t token) const { return tokenizer_ != nullptr && token < tokenizer_->size(); }
  // Returns whether the text reaches a stop string.
  bool add_text(int32_t token, const std::string& text);
  size_t undecided_size() const;
  void release(int32_t token, size_t size);

  const Tokenizer* tokenizer_;
  const GenerateOptions& options_;
  Reply& reply_;
  std::optional<StreamDecoder> decoder_;
  std::string held_;  // It may be the start of a stop string.
  std::vector<std::pair<int32_t, std::string>> unsent_;
};

}  // namespace basalt
