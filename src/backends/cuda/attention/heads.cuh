#pragma once

// One head in the registers of half a warp, from its projection to rope(rms(head)).

#include "backends/cuda/reduce.cuh"
#include "ops/attention.h"

namespace basalt::cuda::attention {

inline constexpr int kHeadLanes = 16;

// Over each run of kLanes lanes of a half warp, whatever the other half is doing.
template <int kLanes, class Combine>
BASALT_DEVICE float reduce_in_head(float value, Combine combine) {
  const unsigned half_warp = 0xFFFFU << (lane_index() & kHeadLanes);
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = combine(value, __shfl_xor_sync(half_warp, value, distance));
  return value;
}

// The cosine and sine of any angle. 1 / 2 pi is split in two, so that the fraction of a turn keeps its bits.
BASALT_DEVICE float2 rotation_by(float angle) {
  constexpr double kTurnsPerRadian = 0.15915494309189533577;
  constexpr float kHigh = kTurnsPerRadian;
  constexpr float kLow = kTurnsPerRadian - kHigh;
  const float rest = fmaf(angle, kLow, fmaf(angle, kHigh, -rintf(angle * kHigh))) * float{1 / kTurnsPerRadian};
  return {__cosf(rest), __sinf(rest)};
}

BASALT_DEVICE uint2 round_to_halves(const float (&x)[4]) {
  return {bits_of(__floats2half2_rn(x[0], x[1])), bits_of(__floats2half2_rn(x[2], x[3]))};
}

// Up to kWidth wide. A lane has four consecutive values of every 64.
template <int kWidth>
class Head {
 public:
  BASALT_DEVICE explicit Head(const float* raw, int width = kWidth) : raw_(raw), width_(width) {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) at<float4>(quads_[q]) = has(q) ? at<float4>(raw + column(q)) : float4{};
  }

  BASALT_DEVICE void prepare(const Norm& norm, const Rope& rope, int position) {
    const bool has_norm = norm.gain != nullptr;
    float squares = 0;
    for_each_quad([&](int first, float (&x)[4]) {
      const float4 gains = has_norm ? at<float4>(norm.gain + first) : float4{1, 1, 1, 1};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        squares = fmaf(x[i], x[i], squares);
        x[i] *= (&gains.x)[i];
      }
    });
    for_each_quad([&](int first, float (&x)[4]) {
      if (first >= 2 * rope.num_pairs) return;
#pragma unroll
      for (int i = 0; i < 4; ++i) x[i] = rotated(x[i], first + i, norm, rope, position);
    });
    squares = reduce_in_head<kHeadLanes>(squares, Sum{});
    const float factor = has_norm ? inverse_rms(squares, width_, norm.epsilon) : 1;
    for_each_quad([&](int /*first*/, float (&x)[4]) {
#pragma unroll
      for (float& value : x) value *= factor;
    });
  }

  // Calls `visit(first column, values)` for each of the lane's fours.
  template <class Visit>
  BASALT_DEVICE void for_each_quad(Visit visit) {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      if (has(q)) visit(column(q), quads_[q]);
    }
  }

  BASALT_DEVICE void store(half* out) {
    for_each_quad([&](int first, float (&x)[4]) { at<uint2>(out + first) = round_to_halves(x); });
  }

 private:
  static constexpr int kQuads = kWidth / (4 * kHeadLanes);

  BASALT_DEVICE static int column(int quad) { return 4 * (quad * kHeadLanes + threadIdx.x % kHeadLanes); }
  BASALT_DEVICE bool has(int quad) const { return column(quad) < width_; }

  // The other value of the pair may be any lane's, so it is read again.
  BASALT_DEVICE float rotated(float value, int index, const Norm& norm, const Rope& rope, int position) const {
    const bool is_rotated = index < 2 * rope.num_pairs;
    if (!is_rotated) index = 0;
    const bool adjacent = rope.pairs == Rope::Pairs::kAdjacent;
    const int distance = adjacent ? 1 : rope.num_pairs;
    const bool is_second = adjacent ? index % 2 != 0 : index >= distance;
    const int other = is_second ? index - distance : index + distance;
    const float partner = raw_[other] * (norm.gain != nullptr ? norm.gain[other] : 1);
    const float frequency = rope.frequencies[adjacent ? index / 2 : min(index, other)];
    const float2 turn = rotation_by(static_cast<float>(position) * frequency);
    return is_rotated ? fmaf(is_second ? partner : -partner, turn.y, value * turn.x) * rope.magnitude : value;
  }

  const float* raw_;
  int width_;
  alignas(16) float quads_[kQuads][4];
};

}  // namespace basalt::cuda::attention
