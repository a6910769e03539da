#include "ops/arithmetic.h"

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "formats/list.h"

namespace basalt {
namespace {

struct QuantizedUnit {
  std::array<int, kUnitSize> values{};
  float scale = 0;
};

QuantizedUnit quantize(const float* x) {
  // Magnitudes order as their bits do, with NaN on top.
  uint32_t largest = 0;
  for (int i = 0; i < kUnitSize; ++i) largest = std::max(largest, std::bit_cast<uint32_t>(std::abs(x[i])));
  const auto scale = ActivationScale::of(std::bit_cast<float>(largest));
  QuantizedUnit unit{.scale = scale.scale};
  for (int i = 0; i < kUnitSize; ++i) unit.values[i] = static_cast<int8_t>(std::lrint(x[i] * scale.inverse));
  return unit;
}

template <Quantized Format>
float add_block(const Format& block, const float* x, float sum) {
  constexpr Coding kCoding = Format::kCoding;
  float s = 0;
  float m = 0;
  for (int index = 0; index < kCoding.units_per_block(); ++index, x += kUnitSize) {
    const auto unit = block.unit(index);
    const auto weights = integers<Format>(unit);
    const QuantizedUnit a = quantize(x);
    int dot = 0;
    int min_dot = 0;
    for (int i = 0; i < kUnitSize; ++i) {
      dot += unit.scale[i / 16] * weights[i] * a.values[i];
      min_dot += unit.min[i / 16] * a.values[i];
    }
    s = std::fma(static_cast<float>(dot), a.scale, s);
    m = std::fma(static_cast<float>(min_dot), a.scale, m);
  }
  sum = std::fma(block.unit(0).d.value() * kCoding.d_factor(), s, sum);
  return kCoding.has_min ? std::fma(block.unit(0).dmin.value(), m, sum) : sum;
}

}  // namespace

float decode_product(Type type, const std::byte* row, std::span<const float> x) {
  float result = 0;
  formats::All::dispatch(type, [&]<class Format> {
    if constexpr (Quantized<Format>) {
      for (size_t start = 0; start < x.size(); start += kSegmentSize) {
        float sum = 0;
        for (size_t i = start; i < std::min(start + kSegmentSize, x.size()); i += Format::kCoding.block_size) {
          Format block{};
          std::memcpy(static_cast<void*>(&block), row, sizeof block);
          row += sizeof block;
          sum = add_block(block, &x[i], sum);
        }
        result += sum;
      }
    } else {
      fail("{} is not a quantized format", Format::kName);
    }
  });
  return result;
}

}  // namespace basalt
