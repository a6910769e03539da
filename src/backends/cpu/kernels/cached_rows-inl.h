// Reads the rows of a cache.

#if defined(BASALT_CPU_CACHED_ROWS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BASALT_CPU_CACHED_ROWS_INL
#undef BASALT_CPU_CACHED_ROWS_INL
#else
#define BASALT_CPU_CACHED_ROWS_INL
#endif

#include "backends/cpu/kernels/simd-inl.h"
#include "backends/cpu/kernels/softmax.h"
#include "formats/q8_0.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {

HWY_INLINE void widen_row(const CachedHead& head, const std::byte* row, float* out) {
  if (head.type == Type::kF16) {
    const auto* halves = reinterpret_cast<const Half*>(row);
    for (ptrdiff_t i = 0; i < head.width; i += kLanes) hn::StoreU(load_floats(halves + i), kF32, out + i);
    return;
  }
  for (const auto& block : std::span(reinterpret_cast<const formats::Q8_0*>(row), head.width / kUnitSize)) {
    const Floats scale = splat(block.d.value());
    for (ptrdiff_t i = 0; i < kUnitSize; i += kLanes, out += kLanes) {
      const auto codes = hn::BitCast(kNarrow<int8_t>, hn::LoadU(kNarrow<uint8_t>, &block.values[i]));
      hn::StoreU(hn::ConvertTo(kF32, hn::PromoteTo(kI32, codes)) * scale, kF32, out);
    }
  }
}

}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
