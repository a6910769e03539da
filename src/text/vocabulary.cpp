#include "text/vocabulary.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/fail.h"
#include "gguf/metadata.h"
#include "text/utf8.h"

namespace basalt {
namespace {

constexpr size_t kMaxVocabularyBytes = size_t{1} << 30;
constexpr size_t kMaxAddedTokenBytes = 256;  // Bounds the work at each position of a text.

// The values of tokenizer.ggml.token_type that are not ordinary tokens.
constexpr int64_t kUnknownType = 2;
constexpr int64_t kControlType = 3;
constexpr int64_t kUserDefinedType = 4;
constexpr int64_t kUnusedType = 5;

// Printable Latin-1 characters stand for themselves, and the 68 other bytes, in order, take the codes from U+0100.
constexpr auto kByteOfCode = [] {
  std::array<int16_t, 256 + 68> table{};
  table.fill(-1);
  size_t next_spare = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    table[printable ? static_cast<size_t>(byte) : next_spare++] = byte;
  }
  return table;
}();

TokenKind classify(int64_t type, std::string_view spelling) {
  if (type == kUnusedType || spelling.empty()) return TokenKind::kUnused;
  if (type == kControlType || type == kUnknownType) return TokenKind::kControl;
  if (type != kUserDefinedType) return TokenKind::kOrdinary;
  return spelling.front() == '<' || spelling.front() == '[' ? TokenKind::kMarker : TokenKind::kWord;
}

uint64_t hash_bytes(std::string_view bytes) { return std::hash<std::string_view>{}(bytes); }

}  // namespace

void append_spelled_bytes(std::string& bytes, std::string_view spelling) {
  size_t end = bytes.size();
  bytes.resize(end + spelling.size());
  char* out = bytes.data();
  for (size_t offset = 0; offset < spelling.size();) {
    const auto [code, size] = read_character(spelling, offset);
    if (code >= 0 && code < std::ssize(kByteOfCode) && kByteOfCode[code] >= 0) {
      out[end++] = static_cast<char>(kByteOfCode[code]);
    } else {
      end += spelling.copy(out + end, size, offset);
    }
    offset += size;
  }
  bytes.resize(end);
}

Vocabulary::Vocabulary(const gguf::Metadata& metadata) {
  const std::vector<std::string_view> spellings = metadata.strings("tokenizer.ggml.tokens");
  const std::vector<int64_t> types = metadata.integers("tokenizer.ggml.token_type");
  if (types.size() != spellings.size()) {
    fail("the vocabulary has {} tokens but {} token types", spellings.size(), types.size());
  }
  offsets_.reserve(spellings.size() + 1);
  offsets_.push_back(0);
  kinds_.reserve(spellings.size());
  for (size_t token = 0; token < spellings.size(); ++token) {
    kinds_.push_back(classify(types[token], spellings[token]));
    if (kinds_.back() == TokenKind::kOrdinary) {
      append_spelled_bytes(bytes_, spellings[token]);
    } else {
      bytes_ += spellings[token];
    }
    if (bytes_.size() + token > kMaxVocabularyBytes) fail("the vocabulary is larger than 1 GiB");
    offsets_.push_back(static_cast<uint32_t>(bytes_.size()));
  }
  index_ordinary_tokens();
  index_added_tokens();
}

void Vocabulary::index_ordinary_tokens() {
  slots_.resize(std::bit_ceil(2 * kinds_.size() + 1));
  for (int32_t token = 0; token < size(); ++token) {
    if (kind(token) != TokenKind::kOrdinary) continue;
    const uint64_t hash = hash_bytes(piece(token));
    Slot& slot = slots_[find_slot(piece(token), hash)];
    if (slot.token == kNoToken) slot = {static_cast<uint32_t>(hash >> 32), token};
  }
}

void Vocabulary::index_added_tokens() {
  for (int32_t token = 0; token < size(); ++token) {
    if (kind(token) == TokenKind::kOrdinary || kind(token) == TokenKind::kUnused) continue;
    if (piece(token).size() > kMaxAddedTokenBytes) {
      fail("special token {} is {} bytes long, and the limit is {}", token, piece(token).size(), kMaxAddedTokenBytes);
    }
    added_.push_back(token);
    added_first_bytes_.set(static_cast<uint8_t>(piece(token).front()));
  }
  std::ranges::stable_sort(added_, [&](int32_t a, int32_t b) { return piece(a) < piece(b); });
}

size_t Vocabulary::find_slot(std::string_view bytes, uint64_t hash) const {
  const size_t mask = slots_.size() - 1;
  for (size_t index = hash & mask;; index = (index + 1) & mask) {
    const Slot& slot = slots_[index];
    if (slot.token == kNoToken || (slot.tag == hash >> 32 && piece(slot.token) == bytes)) return index;
  }
}

int32_t Vocabulary::find_ordinary(std::string_view bytes) const {
  return slots_[find_slot(bytes, hash_bytes(bytes))].token;
}

int32_t Vocabulary::longest_added_prefix(std::string_view text) const {
  text = text.substr(0, kMaxAddedTokenBytes);
  // Take the last spelling that sorts no later than the text. Either it is a prefix, and then the longest, or every
  // prefix lies within the bytes that the two share.
  for (;;) {
    const auto after = std::ranges::partition_point(added_, [&](int32_t t) { return piece(t) <= text; });
    if (after == added_.begin()) return kNoToken;
    const std::string_view spelling = piece(after[-1]);
    if (text.starts_with(spelling)) return after[-1];
    text = {text.begin(), std::ranges::mismatch(text, spelling).in1};
  }
}

int32_t Vocabulary::find_added(std::string_view spelling) const {
  const int32_t token = longest_added_prefix(spelling);
  return token != kNoToken && piece(token) == spelling ? token : kNoToken;
}

}  // namespace basalt
