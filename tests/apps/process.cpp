#include "apps/process.h"

#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <utility>

#include "base/fail.h"

namespace basalt {
namespace {

constexpr int kPatienceMilliseconds = 60000;

// In a forked child. The program lies one folder above the tests, in a build folder and in a pack.
[[noreturn]] void become_basalt(Words arguments, const ScratchFolder& folder) {
  arguments.insert(arguments.begin(), std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../basalt");
  std::vector<char*> pointers;
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  pointers.push_back(nullptr);
  setenv("HF_HOME", (folder / "cache").c_str(), 1);
  unsetenv("HF_HUB_CACHE");
  unsetenv("HF_ASSETS_CACHE");
  setenv("HF_HUB_OFFLINE", "1", 1);
  setenv("TERM", "dumb", 1);
  execv(pointers[0], pointers.data());
  _exit(127);
}

int status_of(pid_t pid) {
  int status = 0;
  waitpid(pid, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Outcome CommandTest::basalt(const Words& arguments, const std::string& input) const {
  const std::array paths = {save("stdin", input), save("stdout", ""), save("stderr", "")};
  const pid_t pid = fork();
  if (pid == 0) {
    for (int stream = 0; stream < 3; ++stream) dup2(open(paths[stream].c_str(), O_RDWR | O_CLOEXEC), stream);
    become_basalt(arguments, folder);
  }
  return {status_of(pid), contents_of(paths[1]), contents_of(paths[2])};
}

std::string CommandTest::output_of(const Words& arguments, const std::string& input) const {
  const Outcome outcome = basalt(arguments, input);
  EXPECT_EQ(outcome.status, 0) << testing::PrintToString(arguments) << outcome.err;
  EXPECT_EQ(outcome.err.find('\r'), std::string::npos) << "a progress bar without a terminal";
  return outcome.out;
}

void CommandTest::expect_refusal(const Words& arguments, const std::string& cause, const std::string& input) const {
  SCOPED_TRACE(testing::PrintToString(arguments));
  const Outcome outcome = basalt(arguments, input);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(outcome.out, "");
  EXPECT_THAT(outcome.err, testing::MatchesRegex("basalt: [^\n]+\n"));
  EXPECT_THAT(outcome.err, testing::HasSubstr(cause));
}

std::string CommandTest::save(const std::string& name, const std::string& contents) const {
  save_file(folder / name, contents);
  return folder / name;
}

Terminal::Terminal(const Words& arguments, const ScratchFolder& folder) {
  const winsize size = {24, 200, 0, 0};
  pid_ = forkpty(&master_, nullptr, nullptr, &size);
  if (pid_ < 0) fail("cannot open a pseudo-terminal");
  if (pid_ == 0) become_basalt(arguments, folder);
}

Terminal::~Terminal() {
  if (pid_ > 0) {
    kill(pid_, SIGKILL);
    wait();
  }
  close(master_);
}

void Terminal::type(std::string_view keys) const {
  EXPECT_EQ(write(master_, keys.data(), keys.size()), std::ssize(keys));
}

std::string Terminal::read_until(std::string_view text) {
  while (unread_.find(text) == std::string::npos) {
    pollfd ready = {master_, POLLIN, 0};
    std::array<char, 4096> chunk = {};
    const ssize_t size = poll(&ready, 1, kPatienceMilliseconds) > 0 ? read(master_, chunk.data(), chunk.size()) : 0;
    if (size <= 0) fail("the terminal never showed \"{}\" after: {}", text, unread_);
    std::remove_copy(chunk.data(), chunk.data() + size, std::back_inserter(unread_), '\r');
  }
  const size_t end = unread_.find(text) + text.size();
  return std::exchange(unread_, unread_.substr(end)).substr(0, end);
}

// libedit shows its prompt before it takes the terminal out of line mode.
void Terminal::await_prompt() {
  read_until("\n> ");
  termios mode = {};
  for (int waited = 0; tcgetattr(master_, &mode) == 0 && (mode.c_lflag & ICANON) != 0; ++waited) {
    if (waited == kPatienceMilliseconds) fail("the line editor never started");
    poll(nullptr, 0, 1);
  }
}

int Terminal::wait() { return status_of(std::exchange(pid_, 0)); }

}  // namespace basalt
