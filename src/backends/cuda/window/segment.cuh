#pragma once

// One warp's product of a tile's segment, in shared memory, with up to eight rows of prepared activations: the tensor
// cores' eight columns. With four rows or fewer, each takes two columns and the work around a product halves. The
// integer sums are exact and the float operations the same either way, so a row's bits do not depend on the others.

#include "backends/cuda/layout.cuh"
#include "backends/cuda/window/prepared.cuh"

namespace basalt::cuda::window {

// A lane's view of the activations, at the segment's first step. It feeds one row to the tensor cores, and gets the
// results of kRows: with g = lane / 4 and t = lane % 4, it feeds g and gets 2t and 2t + 1, or feeds g / 2 and gets t.
template <int kRows>
struct LaneInput {
  const std::byte* numbers;  // Codes or bfloat16, as the matrix needs.
  const std::byte* scales[kRows];
};

// For matrix rows 2g and 2g + 1.
template <int kRows>
struct LaneSums {
  float2 of_row[kRows];
};

template <class Body>
BASALT_DEVICE void for_each_step(bool whole_segment, int num_steps, Body body) {
  if (whole_segment || num_steps == kSegmentSteps) {
#pragma unroll
    for (int step = 0; step < kSegmentSteps; ++step) body(step);
  } else {
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step) body(step);
  }
}

// The arithmetic of ops/arithmetic.h, with every sum 2^kShift too large until `d` corrects it.
template <Quantized Format, int kRows>
BASALT_DEVICE LaneSums<kRows> multiply_segment(const std::byte* weights, int num_steps, const LaneInput<kRows>& input,
                                               int lane, const Codebook& grid) {
  using Share = StepOf<Format>;
  constexpr float kCorrection = (Share::kNegated ? -Share::kDFactor : Share::kDFactor) / (1 << Share::kShift);
  // Where each half of a unit has its own scale, the halves go to different columns: a row's two, or those of two
  // products.
  constexpr bool kHalves = Share::kSpans == 2;
  constexpr bool kPairedHalves = kHalves && kRows == 1;
  const bool in_first_half = lane % 4 < 2;
  const bool feeds = !kPairedHalves || in_first_half == (lane / 4 % 2 == 0);

  LaneSums<kRows> sum{};
  float2 s[kRows] = {};
  float2 m[kRows] = {};
  const auto accumulate = [](float2& to, int upper, int lower, float scale) {
    to = {fmaf(static_cast<float>(upper), scale, to.x), fmaf(static_cast<float>(lower), scale, to.y)};
  };
  const auto close = [](float2& to, float2 factor, float2& block) {
    to = {fmaf(factor.x, block.x, to.x), fmaf(factor.y, block.y, to.y)};
    block = {};
  };

  for_each_step(Share::kSteps == kSegmentSteps, num_steps, [&](int step) {
    const auto share = Share::load(weights, step, lane);
    const uint4 codes = feeds ? at<uint4>(input.numbers + step * RowLayout::kCodeStepBytes) : uint4{};
    float2 scales[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) scales[r] = at<float2>(input.scales[r] + step * RowLayout::kScaleStepBytes);

#pragma unroll
    for (int unit = 0; unit < 2; ++unit) {
      const uint2 upper = share.bytes(2 * unit, grid);
      const uint2 lower = share.bytes(2 * unit + 1, grid);
      const uint4 a = {upper.x, lower.x, upper.y, lower.y};
      const uint2 b = unit == 0 ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w};

      constexpr bool kTwoProducts = kHalves && !kPairedHalves;
      const IntSums first = mma_int8<Share::kSigned>(a, kTwoProducts && !in_first_half ? uint2{} : b);
      IntSums second{};
      if constexpr (kTwoProducts) second = mma_int8<Share::kSigned>(a, in_first_half ? uint2{} : b);
      if constexpr (kPairedHalves) second = {{first.at[1], 0, first.at[3], 0}};
      const auto scaled = [&](int r, int h) {
        const auto scale = [&](int span) { return Share::signed_byte(share.scale_bytes(span), 2 * unit + h); };
        if constexpr (kHalves) return first.at[2 * h + r] * scale(0) + second.at[2 * h + r] * scale(1);
        return first.at[2 * h + r] * scale(0);
      };
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        accumulate(s[r], scaled(r, 0), scaled(r, 1), unit == 0 ? scales[r].x : scales[r].y);

      if constexpr (Share::kHasMin) {  // A product with each row's min in the place of every weight.
        const auto spread = [&](int h) { return permute(share.own_mins(lane), 0, 0x1111 * (2 * unit + h)); };
        const IntSums mins = mma_int8<true>({spread(0), spread(1), spread(0), spread(1)}, b);
        const auto total = [&](int r, int h) { return mins.at[2 * h + r] + (kPairedHalves ? mins.at[2 * h + 1] : 0); };
#pragma unroll
        for (int r = 0; r < kRows; ++r)
          accumulate(m[r], total(r, 0), total(r, 1), unit == 0 ? scales[r].x : scales[r].y);
      }

      if ((2 * step + unit + 1) % Share::kBlockUnits == 0) {
        const float2 d = share.d_of(unit);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          close(sum.of_row[r], {d.x * kCorrection, d.y * kCorrection}, s[r]);
          if constexpr (Share::kHasMin) close(sum.of_row[r], share.dmin_of(unit), m[r]);
        }
      }
    }
  });
  return sum;
}

// Weights and activations are sums of one or two bfloat16. The activations' high and low parts go to different columns.
template <class Format, int kRows>
  requires(!Quantized<Format>)
BASALT_DEVICE LaneSums<kRows> multiply_segment(const std::byte* weights, int num_steps, const LaneInput<kRows>& input,
                                               int lane, const Codebook& grid) {
  const std::byte* numbers = input.numbers + (kRows == 1 ? lane / 4 % 2 * 64 : 0);
  float sums[2][kRows][4] = {};  // A chain of products for each unit, to halve the latency.

#pragma unroll(Format::kType == Type::kBF16 ? kSegmentSteps : 1)
  for (int step = 0; step < num_steps; ++step, numbers += RowLayout::kWideStepBytes) {
    const auto share = StepOf<Format>::load(weights, step, lane);
#pragma unroll
    for (int unit = 0; unit < 2; ++unit) {
      const auto add = [&](uint4 upper, uint4 lower) {
#pragma unroll
        for (int part = 0; part < kRows; ++part) {
          const uint4 b = at<uint4>(numbers + unit * 128 + part * 64);
          mma_bfloat(sums[unit][part], fragment(upper, lower, false), b.x, b.y);
          mma_bfloat(sums[unit][part], fragment(upper, lower, true), b.z, b.w);
        }
      };
      if constexpr (Format::kType == Type::kBF16) {
        add(share.raw(2 * unit), share.raw(2 * unit + 1));
      } else {
        const BFloatPairs upper = split_into_bfloats(share.floats(2 * unit, lane, grid));
        const BFloatPairs lower = split_into_bfloats(share.floats(2 * unit + 1, lane, grid));
        add(upper.high, lower.high);
        add(upper.low, lower.low);
      }
    }
  }

  LaneSums<kRows> sum;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const auto total = [&](int h) {
      const auto of_unit = [&](int u) {
        return sums[u][0][2 * h + r] + (kRows == 1 ? sums[u][0][2 * h + 1] : sums[u][kRows - 1][2 * h + r]);
      };
      return of_unit(0) + of_unit(1);
    };
    sum.of_row[r] = {total(0), total(1)};
  }
  return sum;
}

// Consecutive segments. The first `num_results` of the lane's rows store a partial sum for each, or if `merged` their
// sum.
template <class Format, int kRows>
BASALT_DEVICE void multiply_item(const std::byte* weights, int num_steps, LaneInput<kRows> input, const uint32_t* table,
                                 bool merged, float* (&partials)[kRows], int num_results) {
  const int lane = fresh_lane_index();
  const Codebook grid = Codebook::of<StepOf<Format>>(table);
  LaneSums<kRows> total{};
#pragma unroll 1
  do {
    const LaneSums<kRows> sum = multiply_segment<Format>(weights, min(num_steps, kSegmentSteps), input, lane, grid);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      total.of_row[r] = {total.of_row[r].x + sum.of_row[r].x, total.of_row[r].y + sum.of_row[r].y};
      if (r < num_results) at<float2>(partials[r]) = total.of_row[r];
      input.scales[r] += kSegmentSteps * RowLayout::kScaleStepBytes;
      if (merged) continue;
      total.of_row[r] = {};
      partials[r] += kTileRows;
    }
    weights += kSegmentSteps / StepOf<Format>::kSteps * StepOf<Format>::kSlabBytes;
    input.numbers += kSegmentSteps * (Quantized<Format> ? RowLayout::kCodeStepBytes : RowLayout::kWideStepBytes);
    num_steps -= kSegmentSteps;
  } while (num_steps > 0);
}

}  // namespace basalt::cuda::window
