#pragma once

#include <optional>
#include <string>

#include "command_line.h"

namespace basalt::app {

// The bytes of a file or pipe; "-" is standard input. Throws past 256 MiB.
std::string read_bytes(const std::string& path);

// The same as text: UTF-8, without a byte-order mark, and with CRLF as LF. Throws for another encoding.
std::string read_text(const std::string& path);

// Text from -p, from -f, or piped in.
struct TextOptions {
  std::optional<std::string> text;
  std::optional<std::string> path;

  void declare(Command command, const std::string& what);

  // False if there is only a terminal to read from.
  bool is_given() const;
  std::string read(std::string (*read_file)(const std::string&) = read_text) const;
};

}  // namespace basalt::app
