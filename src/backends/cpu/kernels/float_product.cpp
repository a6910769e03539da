#include "backends/cpu/kernels/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/float_product.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {
namespace {

constexpr int kPromptTokens = kFloatSums / kTileVectors;
constexpr int kDecodeTokens = std::min(4, kPromptTokens / 2);

// One tile times the kTokens tokens from `first` on. Columns take turns among kChains sums, which hides the latency of
// an addition where there are few tokens.
template <int kTokens, int kChains, class Weight>
HWY_NOINLINE HWY_FLATTEN void multiply_tile(const Weight* tile, const Product& product, int first, float* out) {
  const ptrdiff_t width = product.input.width;
  std::array<const float*, kTokens> x;
  for (int t = 0; t < kTokens; ++t) x[t] = product.input.values + product.tokens[first + t] * width;

  std::array<Registers<Floats, kTokens>, kChains> chains;
  for (auto& chain : chains) clear(chain);
  for (ptrdiff_t column = 0; column < width; column += 2) {
    prefetch_ahead(tile + column * kTileRows, 2 * sizeof(Weight) * kTileRows);
    add_column<kTokens>(tile + column * kTileRows, x, column, chains.front());
    add_column<kTokens>(tile + (column + 1) * kTileRows, x, column + 1, chains.back());
  }
  for (int t = 0; t < kTokens && kChains > 1; ++t) {
    for (int v = 0; v < kTileVectors; ++v) chains.front()[t][v] += chains.back()[t][v];
  }
  store_rows(chains.front(), out + first * product.out_stride, product.out_stride);
}

template <class Weight>
void multiply_tiles(const Product& product) {
  const int num_tokens = product.tokens.count;
  const int num_grouped = product.phase == Phase::kPrompt ? num_tokens / kPromptTokens * kPromptTokens : 0;
  for (ptrdiff_t index = 0; index < product.num_tiles; ++index) {
    const Weight* tile = reinterpret_cast<const Weight*>(product.tiles) + index * kTileRows * product.input.width;
    float* out = product.out + index * kTileRows;
    for (int first = 0; first < num_grouped; first += kPromptTokens) {
      multiply_tile<kPromptTokens, 1>(tile, product, first, out);
    }
    for_groups<kDecodeTokens>(num_grouped, num_tokens, [&]<int kTokens>(int first) HWY_ATTR {
      multiply_tile<kTokens, 2>(tile, product, first, out);
    });
  }
}

void multiply_floats(const Product& product) {
  if (product.type == Type::kF16) return multiply_tiles<Half>(product);
  if (product.type == Type::kBF16) return multiply_tiles<BFloat>(product);
  multiply_tiles<float>(product);
}

}  // namespace
}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace basalt::cpu {

void multiply_floats(const Product& product) { HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(multiply_floats)(product); }

}  // namespace basalt::cpu
#endif
