#include "formats/encode.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "formats/floats.h"
#include "formats/q8_0.h"

namespace basalt {
namespace {

constexpr float kLargestHalf = 65504;
constexpr float kLargestBFloat = 0x1.FEp127F;
constexpr float kLargestCode = 127;

// NaN if there is one. Comparing the bits as integers lets the compiler use vectors.
float largest_magnitude(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values) largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
  return std::bit_cast<float>(largest);
}

template <class Number>
bool encode_floats(std::span<const float> values, float limit, std::byte* out) {
  for (const float value : values) {
    const Number number = Number::from(value);
    std::memcpy(out, &number, sizeof number);
    out += sizeof number;
  }
  return largest_magnitude(values) <= limit;
}

bool encode_q8_0(std::span<const float> values, std::byte* out) {
  constexpr size_t kBlockSize = formats::Q8_0::kCoding.block_size;
  constexpr float kUnderHalf = 0x1.FFFFFEp-2F;  // Adding it and truncating rounds halves away from zero.
  bool all_fit = true;
  for (size_t start = 0; start < values.size(); start += kBlockSize, out += sizeof(formats::Q8_0)) {
    const std::span<const float> weights = values.subspan(start, kBlockSize);
    const float scale = largest_magnitude(weights) / kLargestCode;
    const bool fits = scale <= kLargestHalf;
    all_fit = all_fit && fits;
    const float inverse = std::isnormal(scale) ? 1 / scale : 0;
    formats::Q8_0 block{Half::from(fits ? scale : NAN), {}};
    for (size_t i = 0; i < kBlockSize; ++i) {
      const float code = fits ? weights[i] * inverse : 0;
      block.values[i] = static_cast<uint8_t>(static_cast<int32_t>(code + std::copysign(kUnderHalf, code)));
    }
    std::memcpy(out, &block, sizeof block);
  }
  return all_fit;
}

}  // namespace

bool encode(Type type, std::span<const float> values, std::byte* out) {
  if (type == Type::kQ8_0) return encode_q8_0(values, out);
  if (type == Type::kF16) return encode_floats<Half>(values, kLargestHalf, out);
  if (type == Type::kBF16) return encode_floats<BFloat>(values, kLargestBFloat, out);
  return encode_floats<formats::F32>(values, kLargestBFloat, out);
}

}  // namespace basalt
