#include "backends/cpu/kernels/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/float_product.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {
namespace {

// A strip is a tile, or a part of the columns of a wide one, so that even one tile is several runs of memory. A result
// is the sum of its strips, each one chain of multiply-adds.
constexpr int strips_per_tile(int width) { return width >= 1024 ? kMostRuns : 1; }

template <int kTokens, int kStrips, class Weight>
HWY_NOINLINE HWY_FLATTEN void multiply_strips(const Product& product, int first_strip, int first_token) {
  // The servers that have AVX-512 are further from their memory.
  constexpr int kLevel = kTileVectors == 1 ? 2 : 1;
  constexpr int kAheadBytes = kPrefetchBytes / kStrips / (kLevel == 2 ? 1 : kStrips);
  const int per_tile = strips_per_tile(product.input.width);
  const ptrdiff_t width = product.input.width / per_tile;
  const Weight* strips = reinterpret_cast<const Weight*>(product.tiles) + first_strip * width * kTileRows;
  std::array<const float*, kTokens> x;
  for (ptrdiff_t t = 0; t < kTokens; ++t) {
    x[t] = product.input.values + (product.tokens.first + first_token + t) * product.input.width;
  }
  std::array<ptrdiff_t, kStrips> starts;
  for (int strip = 0; strip < kStrips; ++strip) starts[strip] = (first_strip + strip) % per_tile * width;

  std::array<Registers<Floats, kTokens>, kStrips> sums{};
  for (auto& of_strip : sums) clear(of_strip);
  for (ptrdiff_t column = 0; column < width; column += 2) {
    HWY_UNROLL(4)
    for (int strip = 0; strip < kStrips; ++strip) {
      const Weight* weights = strips + (strip * width + column) * kTileRows;
      prefetch<kLevel>(weights, kAheadBytes, 2 * sizeof(Weight) * kTileRows);
      add_column<kTokens>(weights, x, starts[strip] + column, sums[strip]);
      add_column<kTokens>(weights + kTileRows, x, starts[strip] + column + 1, sums[strip]);
    }
  }
  HWY_UNROLL(4)
  for (int strip = 0; strip < kStrips; ++strip) {
    float* out = product.out + first_token * product.out_stride + (first_strip + strip) / per_tile * kTileRows;
    add_results(sums[strip], starts[strip] == 0, out, product.out_stride);
  }
}

// Few tokens leave registers for several strips at once.
template <class Weight>
void multiply_weights(const Product& product) {
  const int num_strips = product.num_tiles * strips_per_tile(product.input.width);
  const auto multiply = [&]<int kTokens>(int token, int strip, int end) HWY_ATTR {
    constexpr int kStrips = std::clamp(kFloatSums / (kTokens * kTileVectors), 1, kMostRuns);
    for (; strip + kStrips <= end; strip += kStrips) multiply_strips<kTokens, kStrips, Weight>(product, strip, token);
    for (; strip < end; ++strip) multiply_strips<kTokens, 1, Weight>(product, strip, token);
  };
  const int step = product.tokens.count <= kFloatRows ? num_strips : 1;
  for (int strip = 0; strip < num_strips; strip += step) {
    for_groups<kFloatRows>(0, product.tokens.count, [&]<int kTokens>(int token) HWY_ATTR {
      multiply.template operator()<kTokens>(token, strip, strip + step);
    });
  }
}

void multiply_floats(const Product& product) {
  if (product.type == Type::kF16) {
    multiply_weights<Half>(product);
  } else if (product.type == Type::kBF16) {
    multiply_weights<BFloat>(product);
  } else {
    multiply_weights<float>(product);
  }
}

}  // namespace
}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace basalt::cpu {

void multiply_floats(const Product& product) { HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(multiply_floats)(product); }

}  // namespace basalt::cpu
#endif
