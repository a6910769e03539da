#pragma once

#include <format>
#include <string>
#include <string_view>

#include "basalt/error.h"

namespace basalt {

// std::vformat, compiled once: its instantiation costs every file that uses it seconds.
std::string format_arguments(std::string_view pattern, std::format_args arguments);

// std::format without that cost.
template <class... Args>
std::string str(std::format_string<const Args&...> pattern, const Args&... args) {
  return format_arguments(pattern.get(), std::make_format_args(args...));
}

// Throws Error with a formatted message.
template <class... Args>
[[noreturn]] void fail(std::format_string<const Args&...> pattern, const Args&... args) {
  throw Error(format_arguments(pattern.get(), std::make_format_args(args...)));
}

}  // namespace basalt
