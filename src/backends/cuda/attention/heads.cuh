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

// A head is up to kWidth wide, and a lane has a quad, four consecutive values, of every 64.
template <int kWidth>
struct Quads {
  static constexpr int kCount = kWidth / (4 * kHeadLanes);

  alignas(16) float at[kCount][4];

  BASALT_DEVICE static int column(int quad) { return 4 * (quad * kHeadLanes + threadIdx.x % kHeadLanes); }

  // The column of the quad that holds the other values of a rotated quad's pairs.
  BASALT_DEVICE static int partner_column(int quad, const Rope& rope) {
    if (rope.pairs == Rope::Pairs::kAdjacent) return column(quad);
    return column(quad) + (column(quad) < rope.num_pairs ? rope.num_pairs : -rope.num_pairs);
  }

  // Zeros from `end` on.
  BASALT_DEVICE static Quads load(const float* values, int end) {
    Quads quads;
#pragma unroll
    for (int q = 0; q < kCount; ++q)
      cuda::at<float4>(quads.at[q]) = column(q) < end ? cuda::at<float4>(values + column(q)) : float4{};
    return quads;
  }

  // Each rotated value's partner in its pair.
  BASALT_DEVICE static Quads load_partners(const float* values, const Rope& rope) {
    Quads quads;
#pragma unroll
    for (int q = 0; q < kCount; ++q) {
      cuda::at<float4>(quads.at[q]) =
          column(q) < 2 * rope.num_pairs ? cuda::at<float4>(values + partner_column(q, rope)) : float4{};
    }
    return quads;
  }

  BASALT_DEVICE static Quads load_frequencies(const Rope& rope) {
    const bool adjacent = rope.pairs == Rope::Pairs::kAdjacent;
    Quads quads;
#pragma unroll
    for (int q = 0; q < kCount; ++q) {
      const float* first = rope.frequencies + (adjacent ? column(q) / 2 : min(column(q), partner_column(q, rope)));
#pragma unroll
      for (int i = 0; i < 4; ++i) quads.at[q][i] = column(q) < 2 * rope.num_pairs ? first[adjacent ? i / 2 : i] : 0;
    }
    return quads;
  }

  BASALT_DEVICE float partner(int quad, int i, const Rope& rope) const {
    return rope.pairs == Rope::Pairs::kAdjacent ? at[quad][i ^ 1] : at[quad][i];
  }
};

// The gains of a norm and a rotation, as one linear map. It needs no activations, so it can be made ahead of them.
template <int kWidth>
struct HeadMap {
  Quads<kWidth> own;
  Quads<kWidth> partner;

  BASALT_DEVICE HeadMap(const Norm& norm, const Rope& rope, int position, int width = kWidth) {
    const bool has_gains = norm.gain != nullptr;
    const bool adjacent = rope.pairs == Rope::Pairs::kAdjacent;
    own = own.load(norm.gain, has_gains ? width : 0);
    const auto partner_gains = own.load_partners(norm.gain, has_gains ? rope : Rope{});
    const auto frequencies = own.load_frequencies(rope);
#pragma unroll
    for (int q = 0; q < own.kCount; ++q) {
      cuda::at<float4>(partner.at[q]) = {};
      if (!has_gains) cuda::at<float4>(own.at[q]) = {1, 1, 1, 1};
      if (own.column(q) >= 2 * rope.num_pairs) continue;
      const bool is_second_half = own.column(q) >= rope.num_pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 turn = rotation_by(static_cast<float>(position) * frequencies.at[q][i]);
        const float sine = (adjacent ? i % 2 != 0 : is_second_half) ? turn.y : -turn.y;
        own.at[q][i] *= turn.x * rope.magnitude;
        partner.at[q][i] = (has_gains ? partner_gains.partner(q, i, rope) : 1) * (sine * rope.magnitude);
      }
    }
  }
};

template <int kWidth>
class Head {
 public:
  BASALT_DEVICE Head(const float* raw, const Rope& rope, int width = kWidth)
      : width_(width), values_(Quads<kWidth>::load(raw, width)), partners_(Quads<kWidth>::load_partners(raw, rope)) {}

  BASALT_DEVICE void prepare(const Norm& norm, const Rope& rope, const HeadMap<kWidth>& map) {
    float squares[4] = {};
#pragma unroll
    for (int i = 0; i < kWidth / kHeadLanes; ++i) {
      float& x = values_.at[i / 4][i % 4];
      squares[i % 4] = fmaf(x, x, squares[i % 4]);
      x = fmaf(partners_.partner(i / 4, i % 4, rope), map.partner.at[i / 4][i % 4], x * map.own.at[i / 4][i % 4]);
    }
    const float sum = reduce_in_head<kHeadLanes>((squares[0] + squares[1]) + (squares[2] + squares[3]), Sum{});
    const float factor = norm.gain != nullptr ? inverse_rms(sum, width_, norm.epsilon) : 1;
#pragma unroll
    for (int i = 0; i < kWidth / kHeadLanes; ++i) values_.at[i / 4][i % 4] *= factor;
  }

  BASALT_DEVICE static Head prepared(const float* raw, const Norm& norm, const Rope& rope, int position,
                                     int width = kWidth) {
    Head head(raw, rope, width);
    head.prepare(norm, rope, {norm, rope, position, width});
    return head;
  }

  // Calls `visit(first column, values)` for each of the lane's quads.
  template <class Visit>
  BASALT_DEVICE void for_each_quad(Visit visit) const {
#pragma unroll
    for (int q = 0; q < values_.kCount; ++q) {
      if (values_.column(q) < width_) visit(values_.column(q), values_.at[q]);
    }
  }

  BASALT_DEVICE void store(half* out) const {
    for_each_quad([&](int first, const float (&x)[4]) { at<uint2>(out + first) = round_to_halves(x); });
  }

 private:
  int width_;
  Quads<kWidth> values_;
  Quads<kWidth> partners_;
};

}  // namespace basalt::cuda::attention
