#include "console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>

#include "base/fail.h"
#include "gguf/files.h"

namespace basalt::app {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kRedrawInterval = std::chrono::milliseconds(100);
constexpr size_t kBarWidth = 20;

struct Bar {
  std::string activity;
  Clock::time_point started;
  Clock::time_point drawn;
  uint64_t done_at_start = 0;
  bool visible = false;
};

Bar bar;

void write_to_stderr(const std::string& text) { std::fputs(text.c_str(), stderr); }

size_t terminal_width() {
  winsize size = {};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

void print(std::string_view text) {
  hide_progress();
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    gguf::fail_on_file("write to", "standard output");
  }
}

void note(std::string_view line) {
  hide_progress();
  write_to_stderr(str("{}\n", line));
}

void report_error(std::string_view message) {
  std::string line = str("basalt: {}", message);
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' '; }, ' ');
  note(line);
}

void show_progress(std::string_view activity, uint64_t done, uint64_t total, std::string (*format)(uint64_t)) {
  static const bool on_terminal = isatty(STDERR_FILENO) != 0;
  if (!on_terminal) return;
  if (done >= total) {
    hide_progress();
    bar = {};
    return;
  }
  const auto now = Clock::now();
  if (activity != bar.activity) bar = {std::string(activity), now, now, done, bar.visible};
  if (now - bar.drawn < kRedrawInterval) return;

  const size_t filled = kBarWidth * done / total;
  std::string figures = str(" [{}{}] {} of {}", std::string(filled, '#'), std::string(kBarWidth - filled, '.'),
                            format(done), format(total));
  if (done > bar.done_at_start) {
    const double seconds = std::chrono::duration<double>(now - bar.started).count();
    const auto left = static_cast<int64_t>(seconds * static_cast<double>(total - done) /
                                           static_cast<double>(done - bar.done_at_start));
    figures += str(", {}:{:02} left", left / 60, left % 60);
  }
  // A line that wraps could not be redrawn.
  const size_t room = terminal_width() - 1;
  const std::string line = str("{}{}", activity.substr(0, room - std::min(room, figures.size())), figures);
  write_to_stderr(str("\r{}\033[K", line.substr(0, room)));
  bar.drawn = now;
  bar.visible = true;
}

void hide_progress() {
  if (bar.visible) write_to_stderr("\r\033[K");
  bar.visible = false;
}

std::string format_bytes(uint64_t count) {
  if (count < 1000) return str("{} B", count);
  constexpr std::array kUnits = {"kB", "MB", "GB", "TB"};
  double value = static_cast<double>(count) / 1000;
  size_t unit = 0;
  for (; value >= 999.5 && unit + 1 < kUnits.size(); ++unit) value /= 1000;
  return str("{:.{}f} {}", value, value < 10 ? 2 : value < 100 ? 1 : 0, kUnits[unit]);
}

std::string format_count(uint64_t count) {
  return count < 1000 ? str("{}", count) : str("{},{:03}", format_count(count / 1000), count % 1000);
}

InterruptFlag::InterruptFlag() {
  current_ = this;
  struct sigaction action = {};
  action.sa_handler = [](int /*signal*/) { current_.load()->raised_ = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  sigaction(SIGINT, &action, &previous_);
}

InterruptFlag::~InterruptFlag() { sigaction(SIGINT, &previous_, nullptr); }

}  // namespace basalt::app
