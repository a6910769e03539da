#pragma once

#include "backends/cuda/prompt/tiled.h"
#include "backends/cuda/rows.cuh"

namespace basalt::cuda::prompt {

BASALT_DEVICE const uint16_t* locate(const HalfResults& results, size_t token, int row) {
  return results.values + token * results.rows + row;
}

BASALT_DEVICE float4 load_four(const HalfResults& results, int token, int row) {
  const uint2 bits = at<uint2>(locate(results, token, row));
  const float2 low = __half22float2(as_half2(bits.x));
  const float2 high = __half22float2(as_half2(bits.y));
  return scale(results.scales[token], scale(1 / HalfResults::kShrink, float4{low.x, low.y, high.x, high.y}));
}

struct GatedPlace {
  int token;
  int column;
};

BASALT_DEVICE GatedPlace locate(const GatedRows& /*rows*/, int token, int /*stream*/, int column) {
  return {token, column};
}

BASALT_DEVICE Octet load(const GatedRows& rows, GatedPlace place) {
  Octet result;
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    const float4 four =
        map([](float gate, float up) { return quick_silu(gate) * up; },
            load_four(rows.gate, place.token, place.column + i), load_four(rows.up, place.token, place.column + i));
    result.at[i] = four.x;
    result.at[i + 1] = four.y;
    result.at[i + 2] = four.z;
    result.at[i + 3] = four.w;
  }
  return result;
}

// Writes rows `row` to `row` + 3 of a token, as far as there are any.
BASALT_DEVICE void write_four(const Output& output, int num_rows, int token, int row, float4 y) {
  if (num_rows % 4 == 0) return Destination<float4>(output, num_rows, token, row).write(y);
#pragma unroll 1
  for (int i = 0; i < min(4, num_rows - row); ++i)
    Destination<float>(output, num_rows, token, row + i).write(i == 0 ? y.x : i == 1 ? y.y : i == 2 ? y.z : y.w);
}

}  // namespace basalt::cuda::prompt
