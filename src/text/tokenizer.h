#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace basalt {

namespace gguf {
class Metadata;
}
class MarkedText;

struct EncodeOptions {
  // Start with the BOS token, if the model asks for one and the text does not already begin with it.
  bool add_bos = false;
  // Turn spellings such as <|im_end|> and </think> into their tokens. Otherwise they are ordinary characters.
  bool parse_special = false;
};

// Byte-level BPE, as the `tokenizers` library computes it. Immutable, so threads may share one.
class Tokenizer {
 public:
  // Copies what it needs from the tokenizer.ggml.* keys. Throws Error for SentencePiece, an unknown pre-tokenizer or
  // an inconsistent vocabulary.
  explicit Tokenizer(const gguf::Metadata& metadata);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  // Takes any bytes, in near-linear time. Those that are not UTF-8 are encoded as they are.
  [[nodiscard]] std::vector<int32_t> encode(std::string_view text, EncodeOptions options = {}) const;
  // Parses a special token only where all of its spelling is markup. Adds no BOS.
  [[nodiscard]] std::vector<int32_t> encode(const MarkedText& text) const;

  // The bytes of a token, which may be part of a character; for a special token, its spelling. Throws Error for an id
  // outside the vocabulary. To show text, use StreamDecoder.
  [[nodiscard]] std::string_view piece(int32_t token) const;
  // The pieces joined, control tokens included.
  [[nodiscard]] std::string decode(std::span<const int32_t> tokens) const;

  [[nodiscard]] int32_t size() const;
  [[nodiscard]] std::optional<int32_t> bos() const;
  [[nodiscard]] std::optional<int32_t> eos() const;
  // Whether a prompt starts with bos().
  [[nodiscard]] bool adds_bos() const;
  // Whether the token ends a reply: the file's EOS and end-of-turn tokens, and those of its model family.
  [[nodiscard]] bool is_stop(int32_t token) const;
  // Whether the token is left out of text for people: true of <|im_end|> and padding, false of <think>.
  [[nodiscard]] bool is_control(int32_t token) const;

 private:
  struct Parts;
  class Encoder;

  std::unique_ptr<const Parts> parts_;
};

}  // namespace basalt
