#pragma once

// The float formats. A block is one weight, and there is no `kCoding`.

#include <string_view>

#include "basalt/type.h"
#include "formats/half.h"

namespace basalt::formats {

struct F32 {
  static constexpr Type kType = Type::kF32;
  static constexpr std::string_view kName = "F32";

  float number = 0;

  BASALT_PORTABLE static constexpr F32 from(float value) { return {value}; }
  BASALT_PORTABLE constexpr float value() const { return number; }
};

struct F16 : Half {
  static constexpr Type kType = Type::kF16;
  static constexpr std::string_view kName = "F16";
};

struct BF16 : BFloat {
  static constexpr Type kType = Type::kBF16;
  static constexpr std::string_view kName = "BF16";
};

}  // namespace basalt::formats
