#pragma once

// Drives the real `basalt` program, offline and with a model cache of its own.

#include <sys/types.h>

#include <string>
#include <vector>

#include "gguf/scratch.h"

namespace basalt {

inline const std::string kGolden = "tests/data/golden/";
inline const std::string kChatModel = kGolden + "qwen3.gguf";

using Words = std::vector<std::string>;

Words operator+(Words first, const Words& second);

struct Outcome {
  int status = 0;  // 128 + N for signal N.
  std::string out;
  std::string err;
};

class CommandTest : public testing::Test {
 protected:
  Outcome basalt(const Words& arguments, const std::string& input = "") const;
  // The standard output of a command that must succeed.
  std::string output_of(const Words& arguments, const std::string& input = "") const;
  // Expects a failure with no output and one line that holds `cause`.
  void expect_refusal(const Words& arguments, const std::string& cause, const std::string& input = "") const;
  // Returns the path.
  std::string save(const std::string& name, const std::string& contents) const;

  ScratchFolder folder;
};

// The program on a pseudo-terminal.
class Terminal {
 public:
  Terminal(const Words& arguments, const ScratchFolder& folder);
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal();

  void type(std::string_view keys) const;
  // Returns what is shown up to and including `text`, with LF for CRLF. Throws if the program ends or stalls first.
  std::string read_until(std::string_view text);
  // Returns when the line editor has the terminal.
  void await_prompt();
  int wait();

 private:
  int master_ = -1;
  pid_t pid_ = 0;
  std::string unread_;
};

}  // namespace basalt
