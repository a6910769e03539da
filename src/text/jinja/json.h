#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace basalt::jinja {

// Objects keep their order, and strings count as message text. Throws Error, starting with `what`, for invalid JSON.
Value parse_json(std::string_view json, std::string_view what);

}  // namespace basalt::jinja
