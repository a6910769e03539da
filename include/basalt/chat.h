#pragma once

#include <string>

namespace basalt {

struct ChatMessage {
  std::string role;  // "system", "user", "assistant" or "tool".
  std::string content;
  std::string reasoning = {};  // The template's `reasoning_content`, left undefined when empty.
};

struct ChatOptions {
  bool add_generation_prompt = true;  // End with the opening of the assistant's turn.
  std::string tools_json = {};        // A JSON array of tool declarations, or empty.
  std::string variables_json = {};    // A JSON object such as {"enable_thinking": false}, or empty.
};

}  // namespace basalt
