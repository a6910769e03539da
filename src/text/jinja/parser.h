#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace basalt::jinja {

// The template as one kBlock. Throws Error, with the line, for a syntax error.
Node parse(std::string_view source);

}  // namespace basalt::jinja
