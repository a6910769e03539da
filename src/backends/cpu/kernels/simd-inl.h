// What all kernels share. Like every "-inl.h" file, it is included once for each instruction set.

#if defined(BASALT_CPU_SIMD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BASALT_CPU_SIMD_INL
#undef BASALT_CPU_SIMD_INL
#else
#define BASALT_CPU_SIMD_INL
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/layout.h"
#include "ops/arithmetic.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<int32_t> kI32;
inline constexpr hn::ScalableTag<uint32_t> kU32;
inline constexpr hn::ScalableTag<int16_t> kI16;
inline constexpr hn::ScalableTag<uint16_t> kU16;
inline constexpr hn::ScalableTag<int8_t> kI8;
inline constexpr hn::ScalableTag<uint8_t> kU8;

// The tag for as many values of T as a vector has floats.
template <class T>
inline constexpr hn::Rebind<T, hn::ScalableTag<float>> kNarrow;

using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
using Words = hn::Vec<hn::ScalableTag<uint32_t>>;
using Shorts = hn::Vec<hn::ScalableTag<int16_t>>;
using Bytes = hn::Vec<hn::ScalableTag<uint8_t>>;

// A target with neither fused multiply-adds nor half precision. It must be right, and need not be fast.
inline constexpr bool kIsBaseline = !HWY_NATIVE_FMA;

inline constexpr ptrdiff_t kLanes = hn::MaxLanes(kF32);
inline constexpr int kTileVectors = kTileRows / kLanes;

// A lane for each row of a tile.
template <class Vector>
using Column = std::array<Vector, kTileVectors>;

// Vectors meant for registers. Every loop over them is unrolled. Arrays of vectors are declared with braces, because
// the implicit constructor of std::array is compiled for the baseline and cannot construct a vector of Arm's.
template <class Vector, int kRows, int kColumns = kTileVectors>
using Registers = std::array<std::array<Vector, kColumns>, kRows>;

template <class Vector, size_t kRows, size_t kColumns>
HWY_INLINE void clear(std::array<std::array<Vector, kColumns>, kRows>& registers) {
  HWY_UNROLL(16)
  for (auto& row : registers) {
    for (Vector& vector : row) vector = hn::Zero(hn::DFromV<Vector>());
  }
}

// Calls `body.template operator()<kCount>(first)` on groups that cover [first, end), all of kMost but the last.
template <int kMost, class Body>
HWY_INLINE void for_groups(int first, int end, const Body& body) {
  for (; first + kMost <= end; first += kMost) body.template operator()<kMost>(first);
  if constexpr (kMost > 1) for_groups<kMost - 1>(first, end, body);
}

#if HWY_NATIVE_FMA
HWY_INLINE Floats fused(Floats a, Floats b, Floats c) { return hn::MulAdd(a, b, c); }
#else
// a * b + c with one rounding, where the bits are specified. MulAdd would round twice on this target.
HWY_NOINLINE inline Floats fused(Floats a, Floats b, Floats c) {
  for (size_t i = 0; i < kLanes; ++i) {
    c = hn::InsertLane(c, i, std::fma(hn::ExtractLane(a, i), hn::ExtractLane(b, i), hn::ExtractLane(c, i)));
  }
  return c;
}
#endif

HWY_INLINE Floats splat(float value) { return hn::Set(kF32, value); }

HWY_INLINE Floats load_floats(const float* from) { return hn::LoadU(kF32, from); }

HWY_INLINE Floats load_floats(const Half* from) {
  const Floats values =
      hn::PromoteTo(kF32, hn::BitCast(kNarrow<hwy::float16_t>, hn::LoadU(kNarrow<uint16_t>, &from->bits)));
  if constexpr (!kIsBaseline) return values;
  // Highway's emulation takes infinities and NaNs for large numbers.
  return values | hn::IfThenElseZero(hn::Abs(values) > splat(65504), splat(INFINITY));
}

HWY_INLINE Floats load_floats(const BFloat* from) {
  return hn::PromoteTo(kF32, hn::BitCast(kNarrow<hwy::bfloat16_t>, hn::LoadU(kNarrow<uint16_t>, &from->bits)));
}

// out[i] = function(inputs[i]...), for any count.
template <class Function, class... Inputs>
HWY_INLINE void transform(float* out, ptrdiff_t count, const Function& function, const Inputs*... inputs) {
  ptrdiff_t i = 0;
  for (; i + kLanes <= count; i += kLanes) hn::StoreU(function(load_floats(inputs + i)...), kF32, out + i);
  if (i < count) hn::StoreN(function(hn::LoadN(kF32, inputs + i, count - i)...), kF32, out + i, count - i);
}

// These three have the bits of their namesakes in ops/arithmetic.h.
HWY_INLINE Floats exponential(Floats x) {
  using E = Exponential;
  x = hn::IfThenElse(x < splat(E::kLowest), splat(E::kLowest), x);
  x = hn::IfThenElse(x > splat(E::kHighest), splat(E::kHighest), x);
  const Floats shifted = fused(x, splat(E::kLog2E), splat(E::kRounder));
  const Floats whole = shifted - splat(E::kRounder);
  const Floats rest = fused(whole, splat(-E::kLn2Low), fused(whole, splat(-E::kLn2High), x));
  Floats series = splat(E::coefficient(E::kDegree));
  HWY_UNROLL(8)
  for (int power = E::kDegree - 1; power >= 0; --power) series = fused(series, rest, splat(E::coefficient(power)));
  return series * hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, shifted) + hn::Set(kU32, 127)));
}

HWY_INLINE Floats sigmoid(Floats x) { return splat(1) / (splat(1) + exponential(hn::Neg(x))); }
HWY_INLINE Floats silu(Floats x) { return x / (splat(1) + exponential(hn::Neg(x))); }

// How far ahead of a single stream of reads to prefetch. The processor's own prefetcher stops at every page.
inline constexpr int kPrefetchBytes = 4096;

// Into the cache of this level.
template <int kLevel = 1>
HWY_INLINE void prefetch(const void* memory, ptrdiff_t offset, int size_bytes) {
  HWY_UNROLL(16)
  for (int i = 0; i < size_bytes; i += kLineBytes) {
    __builtin_prefetch(static_cast<const char*>(memory) + offset + i, 0, 4 - kLevel);
  }
}

// A core reads memory a third to a half faster from several places at once than from one.
inline constexpr int kMostRuns = 4;

// Prefetches equal runs of memory, which take turns.
class ReadAhead {
 public:
  HWY_INLINE ReadAhead(const std::byte* first, int num_runs, ptrdiff_t run_bytes)
      : next_(first), run_bytes_(run_bytes), num_runs_(num_runs) {}

  template <int kBytes, int kLevel = 1>
  HWY_INLINE void advance() {
    prefetch<kLevel>(next_, turn_ * run_bytes_, kBytes);
    if (++turn_ < num_runs_) return;
    turn_ = 0;
    next_ += kBytes;
  }

 private:
  const std::byte* next_;
  ptrdiff_t run_bytes_;
  int num_runs_;
  int turn_ = 0;
};

// The most sums that a float product keeps in registers, and the most rows of them for a tile.
inline constexpr int kFloatSums = 12;
inline constexpr int kFloatRows = std::min(8, kFloatSums / kTileVectors);

// sums[i] += column * x[i][index], for a column of a tile of floats.
template <int kCount, class Weight>
HWY_INLINE void add_column(const Weight* column, const std::array<const float*, size_t{kCount}>& x, ptrdiff_t index,
                           Registers<Floats, kCount>& sums) {
  std::array<Floats, kTileVectors> weights{};
  for (int v = 0; v < kTileVectors; ++v) weights[v] = load_floats(column + v * kLanes);
  HWY_UNROLL(16)
  for (int i = 0; i < kCount; ++i) {
    for (int v = 0; v < kTileVectors; ++v) sums[i][v] = hn::MulAdd(weights[v], splat(x[i][index]), sums[i][v]);
  }
}

template <size_t kCount>
HWY_INLINE void store_rows(const std::array<std::array<Floats, kTileVectors>, kCount>& rows, float* out,
                           ptrdiff_t stride) {
  HWY_UNROLL(16)
  for (size_t i = 0; i < kCount; ++i, out += stride) {
    for (int v = 0; v < kTileVectors; ++v) hn::StoreU(rows[i][v], kF32, out + v * kLanes);
  }
}

// Adds the sums over some columns to the results of those before them.
template <size_t kCount>
HWY_INLINE void add_results(std::array<std::array<Floats, kTileVectors>, kCount> sums, bool is_first, float* out,
                            ptrdiff_t stride) {
  HWY_UNROLL(16)
  for (size_t t = 0; t < kCount; ++t) {
    for (int v = 0; v < kTileVectors; ++v)
      sums[t][v] += is_first ? hn::Zero(kF32) : load_floats(out + t * stride + v * kLanes);
  }
  store_rows(sums, out, stride);
}

}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
