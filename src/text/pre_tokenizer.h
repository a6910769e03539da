#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

// PCRE2's types, declared here to keep its header and its macros out.
struct pcre2_real_code_8;
struct pcre2_real_match_context_8;
struct pcre2_real_match_data_8;

namespace basalt {

// What the name in tokenizer.ggml.pre stands for. A GGUF file records none of this.
struct TokenizerFamily {
  std::string_view name;
  std::string_view expression;     // Matches a word at every character.
  bool normalizes = false;         // To NFC.
  bool keeps_whole_words = false;  // A word that is a token is not merged from its bytes.
  bool adds_bos = false;           // Unless the file says otherwise.
};

// Throws Error, listing the known names, for any other.
const TokenizerFamily& tokenizer_family(std::string_view name);

// Cuts text into words, the stretches inside which tokens merge.
class PreTokenizer {
 public:
  explicit PreTokenizer(const TokenizerFamily& family);

  // One thread's working memory.
  class Scanner {
   public:
    explicit Scanner(const PreTokenizer& pre_tokenizer);
    // The first word of a text, which must be valid UTF-8 and not empty.
    std::string_view first_word(std::string_view text);

   private:
    const PreTokenizer* pre_tokenizer_;
    std::shared_ptr<pcre2_real_match_data_8> match_;
  };

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
  std::shared_ptr<pcre2_real_match_context_8> limits_;
};

}  // namespace basalt
