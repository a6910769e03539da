#pragma once

#include <functional>
#include <span>
#include <string>

#include "ops/backend.h"

namespace basalt::app {

struct Trial {
  double seconds = 0;
  std::string hash;
  std::string plan;
};

struct Tuned {
  Trial trial;
  std::string setting;  // The knobs that differ from their defaults, as "name=value", or "defaults".
};

// Tries every choice of one knob after another and keeps each gain, until a round brings none. `defaults` is the trial
// of the knobs as they are, and as this leaves them. Throws if a setting changes the hash.
Tuned tune(std::span<const Knob> knobs, const Trial& defaults, const std::function<Trial()>& run);

}  // namespace basalt::app
