#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "gguf/metadata.h"
#include "text/jinja/value.h"
#include "text/tokenizer.h"

namespace basalt {

using Tokens = std::vector<int32_t>;

// A file of tests/data/text.
std::string read_text_fixture(const std::string& name);
jinja::Value read_json_fixture(const std::string& name);

// Undefined if absent.
jinja::Value field(const jinja::Value& object, std::string_view name);
Tokens to_tokens(const jinja::Value& list);

// The small vocabulary that scripts/make_tokenizer_cases.py trains, under the given pre-tokenizer.
gguf::Metadata small_vocabulary(std::string_view family = "qwen35");
// The token with exactly these bytes.
int32_t token_of(const Tokenizer& tokenizer, std::string_view piece);

std::string repeated(std::string_view text, size_t times);

// Fails the test unless the action throws an Error of one line that holds `part`.
void expect_refusal(std::string_view part, const std::function<void()>& action);

}  // namespace basalt
