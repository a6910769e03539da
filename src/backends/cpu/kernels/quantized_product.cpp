#include <cstring>

#include "backends/cpu/kernels/product.h"
#include "formats/list.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/quantized_product.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {
namespace {

// The tokens that share a pass over packed weights, and over unpacked ones. A pass has a sum for each vector of rows
// and each token.
constexpr int kUnpackedTokens = 8 / kTileVectors;
constexpr int kPackedTokens = HWY_NATIVE_FMA ? std::min(4, kUnpackedTokens) : 1;

template <int kTokens>
using Inputs = std::array<const Segment*, size_t{kTokens}>;

// sums += float(unit . activations) * their scale, for the unit `unit` of its block and `x_unit` of its segment.
template <int kTokens, class Blocks>
HWY_INLINE void add_unit(const Blocks& weights, int unit, const Inputs<kTokens>& x, int x_unit,
                         Registers<Floats, kTokens>& sums) {
  constexpr Shape kShape = Blocks::kShape;
  using UnitDot = Dot<kShape>;
  std::array<QuadPair, kTileVectors> pairs;
  Registers<typename UnitDot::Chain, kTokens> chains;
  Registers<typename UnitDot::Total, kTokens> totals;
  clear(totals);

  HWY_UNROLL(8)
  for (int quad = 0; quad < kQuadsPerUnit; ++quad) {
    const int part = quad / kShape.chain;
    for (int v = 0; v < kTileVectors && quad % 2 == 0; ++v) pairs[v] = weights.quads(unit, quad / 2, v);
    HWY_UNROLL(8)
    for (int t = 0; t < kTokens; ++t) {
      int32_t word = 0;
      std::memcpy(&word, &x[t]->values[size_t{kUnitSize} * x_unit + size_t{kQuadSize} * quad], sizeof word);
      const SignedBytes values = hn::BitCast(kI8, hn::Set(kI32, word));
      HWY_UNROLL(4)
      for (int v = 0; v < kTileVectors; ++v) {
        if (quad % kShape.chain == 0) chains[t][v] = UnitDot::start(*x[t], x_unit, part);
        chains[t][v] = UnitDot::add(chains[t][v], pairs[v][quad % 2], values);
        if ((quad + 1) % kShape.chain != 0) continue;
        const auto scale = weights.scale(unit, quad * kShape.scales_per_unit / kQuadsPerUnit, v);
        totals[t][v] = UnitDot::finish(chains[t][v], scale, totals[t][v], *x[t], x_unit, part);
        if (quad + 1 < kQuadsPerUnit) continue;
        sums[t][v] = fused(UnitDot::to_floats(totals[t][v]), splat(x[t]->scales[x_unit]), sums[t][v]);
      }
    }
  }
}

// The same for the unit's mins. Floats hold their products with sums of activations exactly.
template <int kTokens, class Blocks>
HWY_INLINE void add_mins(const Blocks& weights, int unit, const Inputs<kTokens>& x, int x_unit,
                         Registers<Floats, kTokens>& sums) {
  constexpr int kParts = Blocks::kShape.scales_per_unit;
  HWY_UNROLL(8)
  for (int t = 0; t < kTokens; ++t) {
    const float* x_sums = &x[t]->sums[Segment::sum_index(std::max(kParts, 1), x_unit, 0)];
    for (int v = 0; v < kTileVectors; ++v) {
      Floats total = splat(x_sums[0]);
      if constexpr (kParts > 0) total *= weights.min(unit, 0, v);
      if constexpr (kParts > 1) total = hn::MulAdd(splat(x_sums[1]), weights.min(unit, 1, v), total);
      sums[t][v] = fused(total, splat(x[t]->scales[x_unit]), sums[t][v]);
    }
  }
}

// The part of a product that one segment of one tile makes.
struct Pass {
  const Segment* segments;  // [token]
  int num_blocks;
  bool is_first;  // There is nothing to add to.
  Tokens tokens;
  float* out;
  ptrdiff_t out_stride;
};

// The loop over a segment of ops/arithmetic.h, for the kTokens tokens from `first` on.
template <int kTokens, class Blocks, class Source>
HWY_NOINLINE HWY_FLATTEN void multiply_segment(const Source* source, const Pass& pass, int first) {
  constexpr int kUnits = Blocks::kShape.units_per_block;
  Blocks weights(source);
  Inputs<kTokens> x;
  for (int t = 0; t < kTokens; ++t) x[t] = pass.segments + pass.tokens[first + t];

  Registers<Floats, kTokens> sums;
  Registers<Floats, kTokens> block_sums;
  const auto add_block = [&](const auto& factor) HWY_ATTR {
    HWY_UNROLL(8)
    for (int t = 0; t < kTokens; ++t) {
      for (int v = 0; v < kTileVectors; ++v) sums[t][v] = fused(factor(v), block_sums[t][v], sums[t][v]);
    }
    clear(block_sums);
  };
  clear(sums);
  clear(block_sums);

  const int num_blocks = kUnits == kUnitsPerSegment ? 1 : pass.num_blocks;
  HWY_UNROLL(1)
  for (int block = 0; block < num_blocks; ++block) {
    weights.open_block(block);
    HWY_UNROLL(1)
    for (int unit = 0; unit < kUnits; ++unit) {
      weights.prefetch(unit);
      add_unit<kTokens>(weights, unit, x, block * kUnits + unit, block_sums);
    }
    add_block([&](int v) HWY_ATTR { return weights.d(v); });
    if constexpr (Blocks::kShape.has_min) {
      HWY_UNROLL(1)
      for (int unit = 0; unit < kUnits; ++unit) add_mins<kTokens>(weights, unit, x, block * kUnits + unit, block_sums);
      add_block([&](int v) HWY_ATTR { return weights.dmin(v); });
    }
  }

  float* out = pass.out + first * pass.out_stride;
  HWY_UNROLL(8)
  for (int t = 0; t < kTokens; ++t) {
    for (int v = 0; v < kTileVectors; ++v) {
      sums[t][v] += pass.is_first ? hn::Zero(kF32) : load_floats(out + t * pass.out_stride + v * kLanes);
    }
  }
  store_rows(sums, out, pass.out_stride);
}

// A few tokens take the weights as they are decoded into registers. For more, a segment is unpacked once.
template <Quantized Format>
void multiply_format(const Product& product) {
  using Packed = PackedBlocks<Format>;
  using Unpacked = UnpackedBlocks<Packed::kShape>;
  const int num_tokens = product.tokens.count;
  const int num_unpacked = num_tokens < 2 * kUnpackedTokens ? 0 : num_tokens / kUnpackedTokens * kUnpackedTokens;
  UnpackedSegment<Packed::kShape> unpacked;

  const std::byte* weights = product.tiles;
  for (ptrdiff_t tile = 0; tile < product.num_tiles; ++tile) {
    Pass pass{product.input.segments, 0, true, product.tokens, product.out + tile * kTileRows, product.out_stride};
    for (int rest = product.input.width; rest > 0; rest -= kSegmentSize) {
      pass.num_blocks = std::min(rest, kSegmentSize) / Format::kCoding.block_size;
      if (num_unpacked > 0) unpacked.template unpack<Format>(weights, pass.num_blocks);
      for (int first = 0; first < num_unpacked; first += kUnpackedTokens) {
        multiply_segment<kUnpackedTokens, Unpacked>(&unpacked, pass, first);
      }
      for_groups<kPackedTokens>(num_unpacked, num_tokens, [&]<int kTokens>(int first) HWY_ATTR {
        multiply_segment<kTokens, Packed>(weights, pass, first);
      });
      weights += ptrdiff_t{pass.num_blocks} * Packed::kLayout.size;
      pass.segments += product.input.num_tokens;
      pass.is_first = false;
    }
  }
}

void multiply_quantized(const Product& product) {
  formats::All::dispatch(product.type, [&]<class Format> {
    if constexpr (Quantized<Format>) multiply_format<Format>(product);
  });
}

}  // namespace
}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace basalt::cpu {

void multiply_quantized(const Product& product) { HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(multiply_quantized)(product); }

}  // namespace basalt::cpu
#endif
