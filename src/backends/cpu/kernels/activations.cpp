#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/cpu/kernels/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/activations.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {
namespace {

// Half a unit is 128 bits once it is quantized, so vectors of that size serve best.
constexpr hn::Full128<float> kFour;
constexpr hn::Full128<int32_t> kFourInts;
constexpr hn::Full128<int16_t> kEightShorts;
constexpr hn::Full128<int8_t> kHalfUnit;
using FourInts = hn::Vec128<int32_t>;

// Magnitudes are ordered as their bits are, and NaN is above them all.
HWY_INLINE float largest_magnitude(const float* x) {
  Ints largest = hn::Zero(kI32);
  for (int i = 0; i < kUnitSize; i += kLanes)
    largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(load_floats(x + i))));
  return std::bit_cast<float>(hn::ReduceMax(kI32, largest));
}

// Returns two 16-bit sums for each of the four quads.
HWY_INLINE FourInts quantize_half(const float* x, float inverse, int8_t* out) {
  const auto four = [&](int i) HWY_ATTR { return hn::NearestInt(hn::LoadU(kFour, x + i) * hn::Set(kFour, inverse)); };
  const auto bytes = hn::OrderedDemote2To(kHalfUnit, hn::OrderedDemote2To(kEightShorts, four(0), four(4)),
                                          hn::OrderedDemote2To(kEightShorts, four(8), four(12)));
  hn::StoreU(bytes, kHalfUnit, out);
  return hn::BitCast(kFourInts, hn::SumsOf2(bytes));
}

// Adds neighbouring pairs of sums: those of `low`, then those of `high`.
HWY_INLINE FourInts add_neighbours(FourInts low, FourInts high) {
  return hn::BitCast(kFourInts, hn::BitCast(kEightShorts, hn::ConcatEven(kFourInts, high, low)) +
                                    hn::BitCast(kEightShorts, hn::ConcatOdd(kFourInts, high, low)));
}

HWY_INLINE void quantize_unit(const float* x, Segment& segment, int unit) {
  constexpr int kHalf = kUnitSize / 2;
  const auto scale = ActivationScale::of(largest_magnitude(x));
  segment.scales[unit] = scale.scale;
  int8_t* values = reinterpret_cast<int8_t*>(&segment.quads) + ptrdiff_t{kUnitSize} * unit;
  FourInts pairs =
      add_neighbours(quantize_half(x, scale.inverse, values), quantize_half(x + kHalf, scale.inverse, values + kHalf));

  HWY_UNROLL(3)
  for (int num_parts = 4; num_parts > 0; num_parts /= 2) {
    const ptrdiff_t index = Segment::sum_index(num_parts, unit, 0);
    hn::StoreN(hn::BitCast(kFourInts, hn::Neg(hn::BitCast(kEightShorts, pairs))), kFourInts, &segment.pair_sums[index],
               num_parts);
    const auto sums = hn::ConvertTo(kFour, hn::SumsOf2(hn::BitCast(kEightShorts, pairs)));
    if (num_parts <= 2) hn::StoreN(sums, kFour, &segment.sums[index], num_parts);
    pairs = add_neighbours(pairs, pairs);
  }
}

void quantize(const Activations& to, int token, int column, const float* from, int count) {
  for (int i = 0; i < count; i += kUnitSize) {
    const int unit = (column + i) / kUnitSize;
    quantize_unit(from + i, to.segments[unit / kUnitsPerSegment * to.num_tokens + token], unit % kUnitsPerSegment);
  }
}

// Stores the nearest finite bfloat16, and returns what is left of `x`.
HWY_INLINE Floats store_rounded(Floats x, BFloat* to) {
  const auto has_room = hn::RebindMask(kU32, hn::Abs(x) < splat(0x1.FEp127F));
  const Words bits = hn::ShiftRight<16>(hn::BitCast(kU32, x) + hn::IfThenElseZero(has_room, hn::Set(kU32, 0x8000)));
  hn::StoreU(hn::TruncateTo(kNarrow<uint16_t>, bits), kNarrow<uint16_t>, &to->bits);
  return x - hn::BitCast(kF32, hn::ShiftLeft<16>(bits));
}

void round_units(const Activations& to, int token, int column, const float* from, int count) {
  const int num_units = to.width / kUnitSize;
  for (int unit = column / kUnitSize; unit < (column + count) / kUnitSize; ++unit, from += kUnitSize) {
    for (int i = 0; i < kUnitSize; i += kLanes) {
      const Floats remainder = store_rounded(load_floats(from + i), to.rounded_unit(unit, token) + i);
      if (to.num_rounded_units > num_units) store_rounded(remainder, to.rounded_unit(num_units + unit, token) + i);
    }
  }
}

}  // namespace
}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace basalt::cpu {

void Activations::set(int token, int column, const float* from, int count) const {
  if (values != nullptr) std::copy_n(from, count, values + ptrdiff_t{token} * width + column);
  if (segments != nullptr) {
    HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(quantize)(*this, token, column, from, count);
  }
  if (rounded != nullptr) {
    HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(round_units)(*this, token, column, from, count);
  }
}

void Activations::gather(const Activations& from, const int32_t* tokens) const {
  for (ptrdiff_t t = 0; t < num_tokens && values != nullptr; ++t) {
    std::copy_n(from.values + ptrdiff_t{tokens[t]} * width, width, values + t * width);
  }
  for (ptrdiff_t i = 0; i < num_segments() && segments != nullptr; ++i) {
    for (int t = 0; t < num_tokens; ++t) segments[i * num_tokens + t] = from.segments[i * from.num_tokens + tokens[t]];
  }
  for (int unit = 0; unit < num_rounded_units; ++unit) {
    for (int t = 0; t < num_tokens; ++t) {
      std::memcpy(rounded_unit(unit, t), from.rounded_unit(unit, tokens[t]), kUnitSize * sizeof(BFloat));
    }
  }
}

}  // namespace basalt::cpu
#endif
