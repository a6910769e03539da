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

// Where each half of a unit has its own scale, the halves go to different columns: those of two products, or if a row
// has two columns, one to each. Then half the lanes feed zeros.
template <class Format, int kRows>
inline constexpr bool kPairsHalves = kRows == 1 && requires { requires Format::kCoding.scale_span < kUnitSize; };

BASALT_DEVICE bool feeds_its_half(int lane) { return (lane % 4 < 2) == (lane / 4 % 2 == 0); }

// For matrix rows 2g and 2g + 1.
template <int kRows>
struct LaneSums {
  float2 of_row[kRows];
};

// The votes show the compiler that the warp stays together.
template <bool kUnrolls = true, class Body>
BASALT_DEVICE void for_each_step(bool whole_segment, int num_steps, Body body) {
  if (whole_segment || (kUnrolls && __all_sync(kAllLanes, num_steps == kSegmentSteps))) {
#pragma unroll
    for (int step = 0; step < kSegmentSteps; ++step) body(step);
  } else {
#pragma unroll 1
    for (int step = 0; __all_sync(kAllLanes, step < num_steps); ++step) body(step);
  }
}

// The arithmetic of ops/arithmetic.h, with every sum 2^kShift too large until `d` corrects it.
template <Quantized Format, int kRows>
BASALT_DEVICE LaneSums<kRows> multiply_segment(const std::byte* weights, int num_steps, const LaneInput<kRows>& input,
                                               Owner owner, const Codebook& grid) {
  using Share = StepOf<Format>;
  constexpr float kCorrection = (Share::kNegated ? -Share::kDFactor : Share::kDFactor) / (1 << Share::kShift);
  constexpr bool kHalves = Share::kSpans == 2;
  constexpr bool kPairedHalves = kPairsHalves<Format, kRows>;
  const int lane = owner.lane;
  const bool in_first_half = lane % 4 < 2;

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
    const auto share = Share::load(weights, step, owner);
    const uint4 codes = at<uint4>(input.numbers + step * RowLayout::kCodeStepBytes);
    float2 scales[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) scales[r] = at<float2>(input.scales[r] + step * RowLayout::kScaleStepBytes);

#pragma unroll
    for (int unit = 0; unit < 2; ++unit) {
      const uint2 b = unit == 0 ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w};
      const auto rows = [&](auto octet_bytes) {
        const uint2 upper = octet_bytes(2 * unit);
        const uint2 lower = octet_bytes(2 * unit + 1);
        return uint4{upper.x, lower.x, upper.y, lower.y};
      };

      IntSums first{};
      IntSums second{};
      if constexpr (Share::kCodes == Codes::kLevels) {
#pragma unroll
        for (int term = 0; term < 2; ++term)
          first = mma_int8<true>(rows([&](int octet) { return share.level_term(octet, term); }), b, first);
      } else {
        constexpr bool kTwoProducts = kHalves && !kPairedHalves;
        const uint4 a = rows([&](int octet) { return share.bytes(octet, grid); });
        first = mma_int8<Share::kSigned>(a, kTwoProducts && !in_first_half ? uint2{} : b);
        if constexpr (kTwoProducts) second = mma_int8<Share::kSigned>(a, in_first_half ? uint2{} : b);
        if constexpr (kPairedHalves) second = {{first.at[1], 0, first.at[3], 0}};
      }
      const auto scaled = [&](int r, int h) {
        const auto scale = [&](int span) { return share.scale(span, 2 * unit + h); };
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
                                               Owner owner, const Codebook& grid) {
  const int lane = owner.lane;
  const std::byte* numbers = input.numbers + (kRows == 1 ? lane / 4 % 2 * 64 : 0);
  float sums[2][kRows][4] = {};  // A chain of products for each unit, to halve the latency.

  for_each_step<Format::kType == Type::kBF16>(false, num_steps, [&](int step) {
    const auto share = StepOf<Format>::load(weights, step, lane);
#pragma unroll
    for (int unit = 0; unit < 2; ++unit) {
      const auto add = [&](uint4 upper, uint4 lower) {
#pragma unroll
        for (int part = 0; part < kRows; ++part) {
          const uint4 b = at<uint4>(numbers + step * RowLayout::kWideStepBytes + unit * 128 + part * 64);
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
  });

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

}  // namespace basalt::cuda::window
