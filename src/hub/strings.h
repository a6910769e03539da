#pragma once

#include <string>
#include <string_view>

namespace basalt::hub {

std::string lower_case(std::string_view text);  // Of ASCII letters.

// Whether the text is not empty and has only ASCII letters, digits and characters of `others`.
bool is_word(std::string_view text, std::string_view others = {});

// A file of up to 128 MiB, without its byte order mark, and with plain newlines.
std::string read_text_file(const std::string& path);

}  // namespace basalt::hub
