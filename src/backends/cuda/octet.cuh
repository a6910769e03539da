#pragma once

#include "backends/cuda/ptx.cuh"

namespace basalt::cuda {

// Eight consecutive values of a row: what one thread moves at a time.
struct Octet {
  float at[8];

  BASALT_DEVICE static Octet load(const float* values) {
    const float4 a = cuda::at<float4>(values);
    const float4 b = cuda::at<float4>(values + 4);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  BASALT_DEVICE void store(float* values) const {
    cuda::at<float4>(values) = {at[0], at[1], at[2], at[3]};
    cuda::at<float4>(values + 4) = {at[4], at[5], at[6], at[7]};
  }

  // Octet i is value(i).
  template <class Value>
  BASALT_DEVICE static Octet from(Value value) {
    Octet result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result.at[i] = value(i);
    return result;
  }

  BASALT_DEVICE float dot(const Octet& other) const {
    float sum = at[0] * other.at[0];
#pragma unroll
    for (int i = 1; i < 8; ++i) sum = fmaf(at[i], other.at[i], sum);
    return sum;
  }

  // The bits of the largest magnitude. They order as magnitudes do, with NaN on top.
  BASALT_DEVICE uint32_t largest_bits() const {
    float largest = at[0];
#pragma unroll
    for (int i = 1; i < 8; ++i) largest = max_or_nan(fabsf(largest), fabsf(at[i]));
    return __float_as_uint(largest);
  }
};

BASALT_DEVICE uint4 round_to_halves(const Octet& x) {
  const auto pair = [&](int i) { return bits_of(__floats2half2_rn(x.at[i], x.at[i + 1])); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// Each value as the sum of two bfloat16, which keeps 16 bits and float32's range.
struct BFloatPairs {
  uint4 high;
  uint4 low;
};

BASALT_DEVICE BFloatPairs split_into_bfloats(const Octet& x) {
  uint32_t high[4];
  uint32_t low[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    high[i] = bits_of(__floats2bfloat162_rn(x.at[2 * i], x.at[2 * i + 1]));
    const float2 rounded = widen_bfloats(high[i]);
    low[i] = bits_of(__floats2bfloat162_rn(x.at[2 * i] - rounded.x, x.at[2 * i + 1] - rounded.y));
  }
  return {{high[0], high[1], high[2], high[3]}, {low[0], low[1], low[2], low[3]}};
}

// The tensor-core fragment of two rows' 16-bit octets: their first four values, or with `second` their last four.
BASALT_DEVICE uint4 fragment(uint4 upper, uint4 lower, bool second) {
  return second ? uint4{upper.z, lower.z, upper.w, lower.w} : uint4{upper.x, lower.x, upper.y, lower.y};
}

}  // namespace basalt::cuda
