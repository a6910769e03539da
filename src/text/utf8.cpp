#include "text/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

namespace basalt {
namespace {

constexpr int32_t kFirstCombiningMark = 0x300;

// `tokenizers` normalizes by Unicode 9, so it leaves later characters alone and moves nothing across them. These ranges
// hold the ones that utf8proc would reorder or compose.
bool is_too_new_to_normalize(int32_t code) {
  static constexpr auto kRanges = std::to_array<std::pair<int32_t, int32_t>>({
      {0x5C8, 0x5C9},     {0x7FD, 0x7FD},     {0x897, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},
      {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x1715, 0x1715},   {0x1ABF, 0x1AFF},
      {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x105C0, 0x105FF}, {0x10D00, 0x10FFF}, {0x11070, 0x11070},
      {0x1133B, 0x1133B}, {0x11380, 0x113FF}, {0x1145E, 0x1145E}, {0x11800, 0x11AFF}, {0x11D00, 0x11FFF},
      {0x16100, 0x1613F}, {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1}, {0x1D127, 0x1D128}, {0x1D250, 0x1D28F},
      {0x1E08F, 0x1E7FF},
  });
  const auto* range = std::ranges::partition_point(kRanges, [&](auto r) { return r.second < code; });
  return range != kRanges.end() && range->first <= code;
}

// Whether NFC keeps this character, and never joins it to, or moves it past, the one before it.
bool is_stable(int32_t code) {
  if (code < kFirstCombiningMark) return true;
  if (code >= 0x1161 && code <= 0x11C2) return false;  // Hangul vowels and finals compose by rule, not by table.
  const utf8proc_property_t* property = utf8proc_get_property(code);
  const bool decomposes = property->decomp_seqindex != UINT16_MAX && property->decomp_type == 0;
  return (property->combining_class == 0 && !property->comb_issecond && !decomposes) || is_too_new_to_normalize(code);
}

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc_NFC would do, but it takes quadratic time to sort a long run of marks.
void append_nfc(std::string& out, std::string_view segment, std::vector<int32_t>& codes) {
  codes.clear();
  for (size_t offset = 0; offset < segment.size();) {
    const Character character = read_character(segment, offset);
    std::array<int32_t, 4> parts{};
    const auto count = utf8proc_decompose_char(character.code, parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    offset += character.size;
  }
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::find_if(run + 1, codes.end(), [](int32_t code) { return combining_class(code) == 0; });
    const auto by_class = [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); };
    if (!std::is_sorted(run, end, by_class)) std::stable_sort(run, end, by_class);
    run = end;
  }
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  for (const int32_t code : codes) out += to_utf8(code);
}

}  // namespace

size_t valid_prefix_size(std::string_view text) {
  size_t size = 0;
  while (size < text.size()) {
    const Character character = read_character(text, size);
    if (!character.is_valid()) break;
    size += character.size;
  }
  return size;
}

std::string to_plain_text(std::string saved) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  size_t size = 0;
  for (size_t i = saved.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0; i < saved.size(); ++i) {
    if (saved[i] != '\r' || saved[i + 1] != '\n') saved[size++] = saved[i];
  }
  saved.resize(size);
  return saved;
}

std::string to_utf8(int32_t code) {
  std::array<uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data())};
}

std::string to_nfc(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  std::vector<int32_t> codes;
  size_t copied = 0;
  size_t last_stable = 0;
  for (size_t offset = 0; offset < text.size();) {
    Character character = read_character(text, offset);
    if (is_stable(character.code)) {
      last_stable = offset;
      offset += character.size;
      continue;
    }
    // Only the unstable characters and their base can change.
    const size_t begin = is_too_new_to_normalize(read_character(text, last_stable).code) ? offset : last_stable;
    do {
      offset += character.size;
    } while (offset < text.size() && !is_stable((character = read_character(text, offset)).code));
    out += text.substr(copied, begin - copied);
    append_nfc(out, text.substr(begin, offset - begin), codes);
    copied = offset;
  }
  out += text.substr(copied);
  return out;
}

}  // namespace basalt
