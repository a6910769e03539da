#include "text/tokenizer.h"

#include <algorithm>
#include <bit>
#include <forward_list>

#include "base/fail.h"
#include "gguf/metadata.h"
#include "text/marked_text.h"
#include "text/merges.h"
#include "text/pre_tokenizer.h"
#include "text/utf8.h"
#include "text/vocabulary.h"

namespace basalt {
namespace {

// Positions inside a word are 32-bit, and NFC can triple a text.
constexpr size_t kMaxTextBytes = size_t{512} << 20;
constexpr size_t kMaxCachedWords = size_t{1} << 16;

const TokenizerFamily& read_family(const gguf::Metadata& metadata) {
  const std::string_view model = metadata.string("tokenizer.ggml.model");
  if (model != "gpt2") {
    fail("unsupported tokenizer '{}'{}: only byte-level BPE ('gpt2') is supported", model,
         model == "llama" ? " (SentencePiece)" : "");
  }
  return tokenizer_family(metadata.string("tokenizer.ggml.pre"));
}

std::optional<int32_t> read_token(const gguf::Metadata& metadata, std::string_view key, const Vocabulary& vocabulary) {
  if (!metadata.contains(key)) return std::nullopt;
  const int64_t token = metadata.integer(key);
  if (token < 0 || token >= vocabulary.size()) {
    fail("{} is {}, but the vocabulary has {} tokens", key, token, vocabulary.size());
  }
  return static_cast<int32_t>(token);
}

std::vector<int32_t> read_stop_tokens(const gguf::Metadata& metadata, const Vocabulary& vocabulary) {
  std::vector<int32_t> stops;
  for (const char* key :
       {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"}) {
    if (const auto token = read_token(metadata, key, vocabulary)) stops.push_back(*token);
  }
  // Models stop on several tokens, and most files name only one.
  for (const char* spelling : {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"}) {
    if (const int32_t token = vocabulary.find_added(spelling); token != kNoToken) stops.push_back(token);
  }
  return stops;
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(const gguf::Metadata& metadata)
      : family(read_family(metadata)),
        pre_tokenizer(family),
        vocabulary(metadata),
        merges(metadata, vocabulary),
        bos(read_token(metadata, "tokenizer.ggml.bos_token_id", vocabulary)),
        eos(read_token(metadata, "tokenizer.ggml.eos_token_id", vocabulary)),
        stops(read_stop_tokens(metadata, vocabulary)),
        adds_bos(metadata.flag("tokenizer.ggml.add_bos_token", family.adds_bos)) {
    if (adds_bos && !bos) fail("the tokenizer adds a BOS token, but tokenizer.ggml.bos_token_id is missing");
  }

  void check(int32_t token) const {
    if (token < 0 || token >= vocabulary.size()) {
      fail("token {} is outside the vocabulary of {} tokens", token, vocabulary.size());
    }
  }

  TokenizerFamily family;
  PreTokenizer pre_tokenizer;
  Vocabulary vocabulary;
  Merges merges;
  std::optional<int32_t> bos;
  std::optional<int32_t> eos;
  std::vector<int32_t> stops;
  bool adds_bos;
};

// The state of one call of encode.
class Tokenizer::Encoder {
 public:
  Encoder(const Parts& parts, std::string_view text)
      : parts_(&parts), text_(text), scanner_(parts.pre_tokenizer), merger_(parts.merges) {
    if (text.size() > kMaxTextBytes) fail("cannot tokenize {} bytes at once: the limit is 512 MiB", text.size());
    cache_.resize(std::min(std::bit_ceil(text.size() / 4), kMaxCachedWords));
  }

  // `is_special(begin, end)` says whether those bytes of the text may spell a special token.
  template <class Predicate>
  std::vector<int32_t> encode(Predicate is_special) && {
    const Vocabulary& vocabulary = parts_->vocabulary;
    size_t done = 0;
    for (size_t offset = 0; offset < text_.size(); ++offset) {
      if (!vocabulary.starts_added_token(text_[offset])) continue;
      const int32_t token = vocabulary.longest_added_prefix(text_.substr(offset));
      if (token == kNoToken) continue;
      const size_t end = offset + vocabulary.piece(token).size();
      if (vocabulary.kind(token) != TokenKind::kWord && !is_special(offset, end)) continue;
      add_bytes(text_.substr(done, offset - done));
      tokens_.push_back(token);
      done = end;
      offset = end - 1;
    }
    add_bytes(text_.substr(done));
    return std::move(tokens_);
  }

 private:
  // A word met earlier in this text, and where its tokens lie in the output.
  struct CachedWord {
    std::string_view word;
    uint32_t first = 0;
    uint32_t count = 0;
  };

  void add_bytes(std::string_view bytes) {
    while (!bytes.empty()) {
      const size_t valid_size = valid_prefix_size(bytes);
      if (valid_size > 0) {
        add_characters(bytes.substr(0, valid_size));
      } else {
        add_word(parts_->merges.has_byte(bytes.front()) ? bytes.substr(0, 1) : kReplacementCharacter);
      }
      bytes.remove_prefix(std::max<size_t>(valid_size, 1));
    }
  }

  void add_characters(std::string_view text) {
    if (parts_->family.normalizes) {
      if (std::string nfc = to_nfc(text); nfc != text) text = normalized_.emplace_front(std::move(nfc));
    }
    while (!text.empty()) {
      const std::string_view word = scanner_.first_word(text);
      add_word(word);
      text.remove_prefix(word.size());
    }
  }

  void add_word(std::string_view word) {
    CachedWord& cached = cache_[std::hash<std::string_view>{}(word) & (cache_.size() - 1)];
    if (cached.word == word) {
      for (uint32_t i = 0; i < cached.count; ++i) tokens_.push_back(tokens_[cached.first + i]);
      return;
    }
    const size_t first = tokens_.size();
    const int32_t whole = parts_->family.keeps_whole_words ? parts_->vocabulary.find_ordinary(word) : kNoToken;
    if (whole != kNoToken) {
      tokens_.push_back(whole);
    } else {
      merger_.encode(word, tokens_);
    }
    cached = {word, static_cast<uint32_t>(first), static_cast<uint32_t>(tokens_.size() - first)};
  }

  const Parts* parts_;
  std::string_view text_;
  PreTokenizer::Scanner scanner_;
  Merges::Merger merger_;
  std::vector<CachedWord> cache_;
  std::forward_list<std::string> normalized_;  // Cached words point into these.
  std::vector<int32_t> tokens_;
};

Tokenizer::Tokenizer(const gguf::Metadata& metadata) : parts_(std::make_unique<Parts>(metadata)) {}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<int32_t> Tokenizer::encode(std::string_view text, EncodeOptions options) const {
  std::vector<int32_t> tokens = Encoder(*parts_, text).encode([&](size_t, size_t) { return options.parse_special; });
  if (const auto first = bos(); first && options.add_bos && adds_bos() && (tokens.empty() || tokens.front() != first)) {
    tokens.insert(tokens.begin(), *first);
  }
  return tokens;
}

std::vector<int32_t> Tokenizer::encode(const MarkedText& text) const {
  return Encoder(*parts_, text.view()).encode([&](size_t begin, size_t end) { return text.is_markup(begin, end); });
}

std::string_view Tokenizer::piece(int32_t token) const {
  parts_->check(token);
  return parts_->vocabulary.piece(token);
}

std::string Tokenizer::decode(std::span<const int32_t> tokens) const {
  std::string text;
  for (const int32_t token : tokens) text += piece(token);
  return text;
}

int32_t Tokenizer::size() const { return parts_->vocabulary.size(); }
std::optional<int32_t> Tokenizer::bos() const { return parts_->bos; }
std::optional<int32_t> Tokenizer::eos() const { return parts_->eos; }
bool Tokenizer::adds_bos() const { return parts_->adds_bos; }

bool Tokenizer::is_stop(int32_t token) const { return std::ranges::find(parts_->stops, token) != parts_->stops.end(); }

bool Tokenizer::is_control(int32_t token) const {
  parts_->check(token);
  const TokenKind kind = parts_->vocabulary.kind(token);
  return kind == TokenKind::kControl || kind == TokenKind::kUnused;
}

}  // namespace basalt
