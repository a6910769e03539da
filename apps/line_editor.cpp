#include "line_editor.h"

#include <histedit.h>
#include <poll.h>
#include <unistd.h>

#include <clocale>
#include <cstdio>
#include <cstring>

#include "console.h"

namespace basalt::app {
namespace {

constexpr int kHistorySize = 1000;
constexpr int kPasteMilliseconds = 20;  // Input that follows a line this closely was not typed.

EditLine* make_editor() {
  std::setlocale(LC_CTYPE, "C.UTF-8");  // In any other encoding libedit would drop or garble what the model reads.
  return el_init("basalt", stdin, stderr, stderr);
}

char* prompt_of(EditLine* editor) {
  void* prompt = nullptr;
  el_get(editor, EL_CLIENTDATA, &prompt);
  return static_cast<std::string*>(prompt)->data();
}

unsigned char abandon_line(EditLine* editor, int /*key*/) {
  el_insertstr(editor, "\x03");
  return CC_NEWLINE;
}

bool input_is_waiting() {
  pollfd input = {STDIN_FILENO, POLLIN, 0};
  return poll(&input, 1, kPasteMilliseconds) > 0 && input.revents == POLLIN;
}

}  // namespace

LineEditor::LineEditor() : editor_(make_editor()), history_(history_init()) {
  HistEvent event;
  ::history(history_, &event, H_SETSIZE, kHistorySize);
  el_set(editor_, EL_HIST, ::history, history_);
  el_set(editor_, EL_EDITOR, "emacs");
  el_set(editor_, EL_SIGNAL, 1);
  el_set(editor_, EL_SAFEREAD, 1);
  el_set(editor_, EL_CLIENTDATA, &prompt_);
  el_set(editor_, EL_PROMPT, prompt_of);
  el_set(editor_, EL_BIND, "^I", "ed-insert", nullptr);
  el_set(editor_, EL_BIND, "^W", "ed-delete-prev-word", nullptr);
  // While editing, Ctrl-C is a key and not a signal.
  el_set(editor_, EL_SETTY, "-d", "-intr", nullptr);
  el_set(editor_, EL_ADDFN, "abandon-line", "Discard the message", abandon_line);
  el_set(editor_, EL_BIND, "^C", "abandon-line", nullptr);
}

LineEditor::~LineEditor() {
  el_end(editor_);
  history_end(history_);
}

std::optional<std::string> LineEditor::read() {
  std::string message;
  for (prompt_ = "> ";; prompt_ = ". ") {
    int size = 0;
    const char* line = el_gets(editor_, &size);
    if (line == nullptr || std::strchr(line, '\x03') != nullptr) {
      note("");
      return line == nullptr ? std::nullopt : std::optional("");
    }
    message += line;
    if (input_is_waiting()) continue;
    if (!message.ends_with("\\\n")) break;
    message.erase(message.size() - 2, 1);
  }
  message.erase(message.find_last_not_of(" \t\n") + 1);
  HistEvent event;
  if (!message.empty()) ::history(history_, &event, H_ENTER, message.c_str());
  return message;
}

}  // namespace basalt::app
