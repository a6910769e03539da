// Exact integer dot products of a unit of weights, a row in each lane, with a unit of activations.
//
// A way of doing so takes the unit in chains of kChain quads: `start`, `add` for each quad, then `finish`, which adds
// the chain times its scale to the unit's Total. Weights arrive as bytes that hold integer + bias.

#if defined(BASALT_CPU_DOT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BASALT_CPU_DOT_INL
#undef BASALT_CPU_DOT_INL
#else
#define BASALT_CPU_DOT_INL
#endif

#include <algorithm>
#include <bit>
#include <type_traits>

#include "backends/cpu/kernels/product.h"
#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {

using SignedBytes = hn::Vec<hn::ScalableTag<int8_t>>;

HWY_INLINE SignedBytes repeat(const QuadValues& quad) {
  return hn::BitCast(kI8, hn::Set(kI32, std::bit_cast<int32_t>(quad)));
}

// AVX2 multiplies pairs of bytes into 16 bits; the others, quads into 32. Only x86 needs one operand to be unsigned.
inline constexpr bool kMultipliesPairs = HWY_TARGET == HWY_AVX2;
inline constexpr bool kMultipliesSigned = !HWY_ARCH_X86;

// What a product needs to know of a Coding, once its codes are bytes.
struct Shape {
  int units_per_block = 0;
  int scales_per_unit = 0;  // And mins. 0 if they are always 1.
  bool has_min = false;
  bool full_range = false;  // The integers need all eight bits.
  int bias = 0;
  int chain = 0;

  static constexpr Shape of(const Coding& coding) {
    const bool linear = coding.codes == Codes::kLinear;
    const int largest = linear ? std::max(coding.bias, (1 << coding.code_bits) - 1 - coding.bias) : coding.largest;
    Shape shape;
    shape.units_per_block = coding.units_per_block();
    shape.scales_per_unit = coding.scales == Scales::kNone ? 0 : kUnitSize / coding.scale_span;
    shape.has_min = coding.has_min;
    shape.full_range = largest > 64;
    if (shape.full_range) {
      shape.bias = kMultipliesPairs || kMultipliesSigned ? 0 : 128;
    } else {
      shape.bias = linear              ? coding.bias
                   : kMultipliesSigned ? 0
                                       : static_cast<int>(std::bit_ceil(static_cast<unsigned>(largest)));
    }
    shape.chain = coding.scale_span / kQuadSize;
    while (kMultipliesPairs && shape.chain > 1 && 2 * shape.chain * largest * 127 > INT16_MAX) shape.chain /= 2;
    return shape;
  }
};

// With dot products of quads. A chain's sum and its product with a scale are below 2^24, so floats hold them exactly.
template <Shape kShape>
struct QuadDot {
  using Chain = Ints;
  using Scale = Floats;
  using Total = Floats;
  static constexpr int kParts = kQuadsPerUnit / kShape.chain;

  static HWY_INLINE Total zero() { return hn::Zero(kF32); }
  static HWY_INLINE Scale scale_of(Ints scale) { return hn::ConvertTo(kF32, scale); }
  static HWY_INLINE Chain start(const Segment& /*x*/, ptrdiff_t /*unit*/, int /*part*/) { return hn::Zero(kI32); }

  static HWY_INLINE void add(Column<Chain>& chains, const Column<Bytes>& weights, const QuadValues& quad) {
    const SignedBytes values = repeat(quad);
    for (int v = 0; v < kTileVectors; ++v) {
      if constexpr (kTileVectors == 1) {
        // Compilers do not let the instruction repeat the quad itself, which is a sixth faster.
        asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(chains[v].raw) : "v"(weights[v].raw), "m"(quad));
      } else if constexpr (kMultipliesSigned) {
        chains[v] = hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(kI8, weights[v]), values, chains[v]);
      } else {
        chains[v] = hn::SumOfMulQuadAccumulate(kI32, weights[v], values, chains[v]);
      }
    }
  }

  static HWY_INLINE Total finish(Chain chain, Scale scale, Total total, const Segment& x, ptrdiff_t unit, int part) {
    Floats sum = hn::ConvertTo(kF32, chain);
    if (kShape.bias != 0)
      sum = hn::NegMulAdd(splat(kShape.bias), splat(x.sums[Segment::sum_index(kParts, unit, part)]), sum);
    if (kShape.scales_per_unit == 0) return sum;
    return part == 0 ? sum * scale : hn::MulAdd(sum, scale, total);
  }

  static HWY_INLINE Floats to_floats(Total total) { return total; }
};

// A quad of the full range, ready for many tokens. Where a weight is negative, the bits of the activation are flipped,
// which is cheaper than negating it but gives -a - 1. So the unit's total falls short by those weights' magnitudes.
struct FlippedQuad {
  Bytes magnitudes;
  SignedBytes flips;

  static HWY_INLINE FlippedQuad of(Bytes weights, Shorts& shortfall) {
    const SignedBytes integers = hn::BitCast(kI8, weights);
    const FlippedQuad quad = {hn::BitCast(kU8, hn::Abs(integers)), hn::BroadcastSignBit(integers)};
    shortfall -= hn::SatWidenMulPairwiseAdd(kI16, quad.magnitudes, quad.flips);
    return quad;
  }
};

// With products of pairs, which are summed in 16 bits for as long as they are sure to fit. A chain starts from minus
// the share of the bias; it may wrap around on the way, and still ends on the true sum.
template <Shape kShape>
struct PairDot {
  using Chain = Shorts;
  using Scale = Shorts;
  using Total = Ints;
  static constexpr int kParts = kQuadsPerUnit / kShape.chain;

  static HWY_INLINE Total zero() { return hn::Zero(kI32); }
  static HWY_INLINE Scale scale_of(Ints scale) { return hn::DupEven(hn::BitCast(kI16, scale)); }

  static HWY_INLINE Chain start(const Segment& x, ptrdiff_t unit, int part) {
    if constexpr (kShape.bias == 0) return hn::Zero(kI16);
    return hn::BitCast(kI16, hn::Set(kI32, x.pair_sums[Segment::sum_index(kParts, unit, part)])) *
           hn::Set(kI16, kShape.bias);
  }

  static HWY_INLINE Shorts multiply(Bytes weights, SignedBytes values) {
    if constexpr (!kShape.full_range) return hn::SatWidenMulPairwiseAdd(kI16, weights, values);
    // Biased, even one pair could saturate. So the signs move to the activations.
    const SignedBytes integers = hn::BitCast(kI8, weights);
    return hn::SatWidenMulPairwiseAdd(kI16, hn::BitCast(kU8, hn::Abs(integers)),
                                      hn::IfNegativeThenNegOrUndefIfZero(integers, values));
  }

  static HWY_INLINE Shorts multiply(const FlippedQuad& weights, SignedBytes values) {
    return hn::SatWidenMulPairwiseAdd(kI16, weights.magnitudes, values ^ weights.flips);
  }

  template <class Quad>
  static HWY_INLINE void add(Column<Chain>& chains, const Column<Quad>& weights, const QuadValues& quad) {
    const SignedBytes values = repeat(quad);
    Column<Shorts> products{};
    for (int v = 0; v < kTileVectors; ++v) products[v] = in_order(multiply(weights[v], values));
    for (int v = 0; v < kTileVectors; ++v) chains[v] = in_order(chains[v] + products[v]);
  }

  static HWY_INLINE Total finish(Chain chain, Scale scale, Total total, const Segment& /*x*/, ptrdiff_t /*unit*/,
                                 int /*part*/) {
    const Ints sum = hn::WidenMulPairwiseAdd(kI32, chain, scale);
    return in_order(total + sum);
  }

  static HWY_INLINE Floats to_floats(Total total) { return hn::ConvertTo(kF32, total); }

  // Compilers would postpone the additions of integers, and spill all their terms.
  template <class Vector>
  static HWY_INLINE Vector in_order(Vector sum) {
    if constexpr (kMultipliesPairs) asm volatile("" : "+x"(sum.raw));
    return sum;
  }
};

template <Shape kShape>
using Dot = std::conditional_t<kMultipliesPairs, PairDot<kShape>, QuadDot<kShape>>;

}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
