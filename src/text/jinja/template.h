#pragma once

#include <memory>
#include <string_view>

#include "text/marked_text.h"

namespace basalt::jinja {

class Dict;
struct Node;

// A Jinja template in the dialect that transformers gives to chat templates.
class Template {
 public:
  // Throws Error, with the line, for a syntax error.
  explicit Template(std::string_view source);

  // The template's own text and literals come out as markup; strings in `variables` keep their origins. Throws Error if
  // the template raises an exception, misuses a value or passes a limit.
  [[nodiscard]] MarkedText render(const Dict& variables) const;

 private:
  std::shared_ptr<const Node> root_;
};

}  // namespace basalt::jinja
