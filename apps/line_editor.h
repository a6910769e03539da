#pragma once

#include <optional>
#include <string>

struct editline;
struct history;

namespace basalt::app {

// Reads messages from the terminal, with Emacs keys and a history.
class LineEditor {
 public:
  LineEditor();
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;
  ~LineEditor();

  // One line, or several if they are pasted or end with a backslash. Empty after Ctrl-C, and nothing after Ctrl-D.
  std::optional<std::string> read();

 private:
  editline* editor_;
  struct history* history_;
  std::string prompt_;
};

}  // namespace basalt::app
