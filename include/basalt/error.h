#pragma once

#include <stdexcept>

namespace basalt {

// What the library throws for bad input or a failing device. The message is one line that names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace basalt
