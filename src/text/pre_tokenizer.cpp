#include "text/pre_tokenizer.h"

#include <pcre2.h>

#include <array>
#include <new>
#include <string>

#include "base/fail.h"

namespace basalt {
namespace {

// The models' own expressions, but with \p{WSpace} for \s, which in PCRE2 also matches U+180E. Every repeat is of a
// single character, so matching needs no stack, and no run is scanned more than a few times.
constexpr auto kFamilies = std::to_array<TokenizerFamily>({
    {.name = "qwen35",
     .expression = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
                   R"(| ?[^\p{WSpace}\p{L}\p{M}\p{N}]+[\r\n]*)"
                   R"(|\p{WSpace}*[\r\n]+|\p{WSpace}+(?!\P{WSpace})|\p{WSpace}+)",
     .normalizes = true},
    {.name = "qwen2",
     .expression = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\p{WSpace}\p{L}\p{N}]+[\r\n]*)"
                   R"(|\p{WSpace}*[\r\n]+|\p{WSpace}+(?!\P{WSpace})|\p{WSpace}+)",
     .normalizes = true},
    {.name = "llama-bpe",
     .expression = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
                   R"(| ?[^\p{WSpace}\p{L}\p{N}]+[\r\n]*)"
                   R"(|\p{WSpace}*[\r\n]+|\p{WSpace}+(?!\P{WSpace})|\p{WSpace}+)",
     .keeps_whole_words = true,
     .adds_bos = true},
    // SmolLM cuts out each digit, then applies GPT-2's expression. In one pass, a digit counts as the end of the text.
    // The two ranges are the digits of Unicode 17, which only the first pass knows.
    {.name = "smollm",
     .expression = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|[\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])"
                   R"(| ?[^\p{WSpace}\p{L}\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}]+)"
                   R"(|\p{WSpace}+(?![^\p{WSpace}\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])|\p{WSpace}+)"},
    {.name = "gpt-2",
     .expression = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\p{WSpace}\p{L}\p{N}]+)"
                   R"(|\p{WSpace}+(?!\P{WSpace})|\p{WSpace}+)"},
});

PCRE2_SPTR code_units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

}  // namespace

const TokenizerFamily& tokenizer_family(std::string_view name) {
  std::string known;
  for (const TokenizerFamily& family : kFamilies) {
    if (family.name == name) return family;
    known += known.empty() ? "" : ", ";
    known += family.name;
  }
  fail("unsupported pre-tokenizer '{}' in tokenizer.ggml.pre (supported: {})", name, known);
}

PreTokenizer::PreTokenizer(const TokenizerFamily& family)
    : limits_(pcre2_match_context_create(nullptr), pcre2_match_context_free) {
  if (!limits_) throw std::bad_alloc();
  pcre2_set_match_limit(limits_.get(), UINT32_MAX);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(code_units(family.expression), family.expression.size(), PCRE2_UTF | PCRE2_ANCHORED, &error,
                            &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail("PCRE2 cannot compile the {} pre-tokenizer (error {})", family.name, error);
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

PreTokenizer::Scanner::Scanner(const PreTokenizer& pre_tokenizer)
    : pre_tokenizer_(&pre_tokenizer), match_(pcre2_match_data_create(1, nullptr), pcre2_match_data_free) {
  if (!match_) throw std::bad_alloc();
}

std::string_view PreTokenizer::Scanner::first_word(std::string_view text) {
  const int result = pcre2_match(pre_tokenizer_->code_.get(), code_units(text), text.size(), 0, PCRE2_NO_UTF_CHECK,
                                 match_.get(), pre_tokenizer_->limits_.get());
  if (result < 0) fail("PCRE2 cannot split the text into words (error {})", result);
  return text.substr(0, pcre2_get_ovector_pointer(match_.get())[1]);
}

}  // namespace basalt
