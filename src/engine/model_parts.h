#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "basalt/engine.h"
#include "model/checkpoint.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace basalt {

// A value that is made when a thread first asks for it. If making it throws Error, the reason is kept instead.
template <class T>
class Lazy {
 public:
  template <class... Args>
  const T* find(const Args&... args) const {
    std::call_once(once_, [&] {
      try {
        value_.emplace(args...);
      } catch (const Error& error) {
        reason_ = error.what();
      }
    });
    return value_ ? &*value_ : nullptr;
  }

  template <class... Args>
  const T& get(const Args&... args) const {
    const T* value = find(args...);
    if (value == nullptr) throw Error(reason_);
    return *value;
  }

 private:
  mutable std::once_flag once_;
  mutable std::optional<T> value_;
  mutable std::string reason_;
};

struct Model::Parts {
  explicit Parts(gguf::Model file);

  const gguf::Metadata& metadata() const { return checkpoint.file().metadata(); }

  model::Checkpoint checkpoint;
  ModelInfo info;
  std::string draft_refusal;  // Why a side file that was found beside the model is not used.
  // Logits need neither of these, so a model with a tokenizer or template that cannot be used still opens.
  Lazy<Tokenizer> tokenizer;
  Lazy<ChatTemplate> chat_template;
};

}  // namespace basalt
