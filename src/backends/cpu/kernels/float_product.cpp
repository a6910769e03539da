#include "backends/cpu/kernels/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/float_product.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {
namespace {

// Every result is one chain of multiply-adds over the columns. For one token, two tiles go together, to have enough
// chains to hide the latency of an addition; and memory serves two streams faster than one.
template <int kTokens, int kTiles, class Weight>
HWY_NOINLINE HWY_FLATTEN void multiply_tiles(const Product& product, ptrdiff_t first_tile, int first_token) {
  const ptrdiff_t width = product.input.width;
  const Weight* tiles = reinterpret_cast<const Weight*>(product.tiles) + first_tile * kTileRows * width;
  std::array<const float*, kTokens> x;
  for (int t = 0; t < kTokens; ++t) x[t] = product.input.values + product.tokens[first_token + t] * width;

  std::array<Registers<Floats, kTokens>, kTiles> sums{};
  for (auto& of_tile : sums) clear(of_tile);
  for (ptrdiff_t column = 0; column < width; column += 2) {
    for (int tile = 0; tile < kTiles; ++tile) {
      const Weight* weights = tiles + (tile * width + column) * kTileRows;
      prefetch(weights, kTiles == 1 ? kPrefetchBytes : kPrefetchBytes / 8, 2 * sizeof(Weight) * kTileRows);
      add_column<kTokens>(weights, x, column, sums[tile]);
      add_column<kTokens>(weights + kTileRows, x, column + 1, sums[tile]);
    }
  }
  float* out = product.out + first_token * product.out_stride + first_tile * kTileRows;
  for (ptrdiff_t tile = 0; tile < kTiles; ++tile) store_rows(sums[tile], out + tile * kTileRows, product.out_stride);
}

template <class Weight>
void multiply_weights(const Product& product) {
  if (product.tokens.count == 1) {
    return for_groups<2>(0, product.num_tiles,
                         [&]<int kTiles>(int tile) HWY_ATTR { multiply_tiles<1, kTiles, Weight>(product, tile, 0); });
  }
  for (int tile = 0; tile < product.num_tiles; ++tile) {
    for_groups<kFloatRows>(0, product.tokens.count, [&]<int kTokens>(int token) HWY_ATTR {
      multiply_tiles<kTokens, 1, Weight>(product, tile, token);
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
