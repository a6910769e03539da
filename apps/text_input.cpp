#include "text_input.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>
#include <utility>

#include "base/fail.h"
#include "gguf/files.h"
#include "text/utf8.h"

namespace basalt::app {
namespace {

constexpr size_t kMaxTextBytes = size_t{256} << 20;

std::string name_of(const std::string& path) { return path == "-" ? "standard input" : path; }

struct CloseFile {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};

}  // namespace

std::string read_bytes(const std::string& path) {
  const std::unique_ptr<std::FILE, CloseFile> opened(path == "-" ? nullptr : std::fopen(path.c_str(), "rb"));
  std::FILE* file = path == "-" ? stdin : opened.get();
  if (file == nullptr) gguf::fail_on_file("open", path);
  std::string bytes;
  std::array<char, 1 << 16> chunk = {};
  while (std::feof(file) == 0) {
    bytes.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file));
    if (std::ferror(file) != 0) gguf::fail_on_file("read", name_of(path));
    if (bytes.size() > kMaxTextBytes) fail("{} is over the limit of {} MiB", name_of(path), kMaxTextBytes >> 20);
  }
  return bytes;
}

std::string read_text(const std::string& path) {
  std::string text = read_bytes(path);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    fail("{} is UTF-16; save it as UTF-8", name_of(path));
  if (const size_t valid = valid_prefix_size(text); valid < text.size()) {
    fail("{} is not UTF-8 text: see line {}", name_of(path), 1 + std::count(text.data(), &text[valid], '\n'));
  }
  return to_plain_text(std::move(text));
}

void TextOptions::declare(Command command, const std::string& what) {
  const Option typed = command.option("-p,--prompt", "TEXT", text, what);
  command.option("-f,--file", "FILE", path, "Read it from a file. Without either, piped input is read").excludes(typed);
}

bool TextOptions::is_given() const { return text || path || isatty(STDIN_FILENO) == 0; }

std::string TextOptions::read(std::string (*read_file)(const std::string&)) const {
  if (!is_given()) fail("give the text with -p or -f, or pipe it in");
  return text ? *text : read_file(path.value_or("-"));
}

}  // namespace basalt::app
