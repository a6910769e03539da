#pragma once

#include "backends/cuda/reduce.cuh"
#include "ops/attention.h"

namespace basalt::cuda {

// One warp writes rope(rms(head)) as fp16, where `value(i)` is the head's value i. `staging` is shared memory for a
// head.
template <class Value>
BASALT_DEVICE void write_head(Value value, int width, const Norm& norm, const Rope& rope, int position, float* staging,
                              half* out) {
  constexpr int kPerLane = kMaxHeadWidth / kWarpSize;
  const int lane = lane_index();
  float values[kPerLane];
  float gains[kPerLane];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int index = i * kWarpSize + lane;
    values[i] = index < width ? value(index) : 0;
    gains[i] = index < width && norm.gain != nullptr ? norm.gain[index] : 1;
  }
#pragma unroll
  for (const float x : values) squares = fmaf(x, x, squares);
  const float factor = norm.gain != nullptr ? inverse_rms(reduce_lanes(squares, Sum{}), width, norm.epsilon) : 1;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) staging[i * kWarpSize + lane] = values[i] * factor * gains[i];
  __syncwarp();

  const bool adjacent = rope.pairs == Rope::Pairs::kAdjacent;
  for (int pair = lane; pair < rope.num_pairs; pair += kWarpSize) {
    // The turn's fraction is taken in double precision, which holds any angle's.
    const double turns =
        static_cast<double>(static_cast<float>(position) * rope.frequencies[pair]) * 0.15915494309189533577;
    float sin;
    float cos;
    sincospif(static_cast<float>(2 * (turns - rint(turns))), &sin, &cos);
    float& a = staging[adjacent ? 2 * pair : pair];
    float& b = staging[adjacent ? 2 * pair + 1 : pair + rope.num_pairs];
    const float2 rotated = {a * cos - b * sin, a * sin + b * cos};
    a = rotated.x * rope.magnitude;
    b = rotated.y * rope.magnitude;
  }
  __syncwarp();
  for (int i = 2 * lane; i < width; i += 2 * kWarpSize)
    at<half2>(out + i) = __floats2half2_rn(staging[i], staging[i + 1]);
}

}  // namespace basalt::cuda
