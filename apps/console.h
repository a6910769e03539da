#pragma once

// Results go to standard output; progress, notes and errors to standard error.

#include <atomic>
#include <csignal>
#include <cstdint>
#include <exception>
#include <string>
#include <string_view>

namespace basalt::app {

// Writes to standard output at once. Throws if that fails.
void print(std::string_view text);

// One line on standard error.
void note(std::string_view line);
void report_error(std::string_view message);

// A bar on standard error, if that is a terminal. It goes when it is full, or when anything else is written.
void show_progress(std::string_view activity, uint64_t done, uint64_t total, std::string (*format)(uint64_t));
void hide_progress();

std::string format_bytes(uint64_t count);  // "1.91 GB"
std::string format_count(uint64_t count);  // "248,320"

// While this lives, Ctrl-C sets a flag. A second Ctrl-C ends the process.
class InterruptFlag {
 public:
  InterruptFlag();
  InterruptFlag(const InterruptFlag&) = delete;
  InterruptFlag& operator=(const InterruptFlag&) = delete;
  ~InterruptFlag();

  const std::atomic<bool>& raised() const { return raised_; }

 private:
  static inline std::atomic<InterruptFlag*> current_;

  std::atomic<bool> raised_ = false;
  struct sigaction previous_ = {};
};

// Ends a command quietly, after Ctrl-C.
struct Interrupted : std::exception {
  static constexpr int kExitStatus = 128 + SIGINT;
};

}  // namespace basalt::app
