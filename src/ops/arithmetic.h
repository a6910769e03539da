#pragma once

// The arithmetic of decoding, fixed to the bit so that a token's result depends neither on its window nor, for an
// expert, on the device that computes it. Every step is one IEEE float32 operation, rounded to nearest.
//
// Activations are quantized by units of 32 with `ActivationScale`. A row of a quantized matrix times them is:
//
//     result = 0
//     for each segment of kSegmentSize columns:                  the last may be shorter
//         sum = 0
//         for each block of the segment:
//             s = m = 0
//             for each unit of the block, with activations a under the scale da:
//                 s = fma(float(sum over i of scale_i * integer_i * a_i), da, s)      exact in int32
//                 m = fma(float(sum over i of min_i * a_i), da, m)
//             sum = fma(d * 2^-exponent, s, sum)
//             sum = fma(dmin, m, sum)                            only for formats with mins
//         result = result + sum
//
// Segments are independent, so a GPU gives them to different warps, while a CPU with a row in each lane walks them in
// order at no cost.

#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

#include "base/portable.h"
#include "formats/tensor.h"

namespace basalt {

inline constexpr int kSegmentSize = 256;

// a = nearest(x * inverse), ties to even, lies in [-127, 127] and stands for a * scale.
struct ActivationScale {
  float scale;
  float inverse;

  // `largest` is the unit's largest magnitude; if the unit holds a NaN it is NaN, so that the result is too.
  BASALT_PORTABLE static ActivationScale of(float largest) {
    return {largest * (1.0F / 127), largest > 0x1p-100F ? 127 / largest : 0};
  }
};

// The constants of `exponential`, for vector versions of it.
struct Exponential {
  static constexpr float kLowest = -87;
  static constexpr float kHighest = 88;
  static constexpr float kLog2E = 1.44269504F;
  static constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  static constexpr float kLn2High = 0.693359375F;
  static constexpr float kLn2Low = -2.12194440e-4F;
  static constexpr int kDegree = 6;

  BASALT_PORTABLE static constexpr float coefficient(int power) {
    // NOLINTNEXTLINE(*-avoid-c-arrays): device code indexes it.
    constexpr float kFactorials[kDegree + 1] = {1, 1, 2, 6, 24, 120, 720};
    return 1 / kFactorials[power];
  }
};

// e^x within 3e-7, relatively, for x held to the range where the result is a normal number. NaN stays NaN.
BASALT_PORTABLE float exponential(float x) {
  using E = Exponential;
  if (x < E::kLowest) x = E::kLowest;
  if (x > E::kHighest) x = E::kHighest;
  const float shifted = std::fma(x, E::kLog2E, E::kRounder);
  const float whole = shifted - E::kRounder;
  const float rest = std::fma(whole, -E::kLn2Low, std::fma(whole, -E::kLn2High, x));
  float series = E::coefficient(E::kDegree);
  for (int power = E::kDegree - 1; power >= 0; --power) series = std::fma(series, rest, E::coefficient(power));
  return series * std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
}

BASALT_PORTABLE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }
BASALT_PORTABLE float silu(float x) { return x / (1 + exponential(-x)); }
BASALT_PORTABLE float softplus(float x) { return x > 20 ? x : std::log1p(exponential(x)); }

// The product above, written plainly, for tests of the back ends: one quantized row times `x`.
float decode_product(Type type, const std::byte* row, std::span<const float> x);

}  // namespace basalt
