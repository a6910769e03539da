// A prompt's products on AMX. Two tiles of weights at a time are expanded to a panel of bfloat16, which meets 32 tokens
// at a time. Formats differ only in the expansion.

#include "backends/cpu/kernels/amx.h"
#include "backends/cpu/kernels/product.h"
#include "formats/list.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/amx_product.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/blocks-inl.h"

#if HWY_TARGET == HWY_AVX3_DL
HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {
namespace {

constexpr int kPassTokens = 2 * amx::kLines;

// A unit of a tile as AMX takes it: [pair of columns][row][column].
using Square = std::array<Words, amx::kLines>;
using PanelUnit = std::array<Square, kPanelTiles>;
static_assert(2 * sizeof(PanelUnit) == panel_bytes(kUnitSize));

// Each byte from `source`, as `indices` says within its lane, where `mask` has a byte; else from `rest`.
HWY_INLINE Bytes merge_bytes(Bytes rest, uint32_t mask, Bytes source, uint32_t indices) {
  const Words lanes = (hn::Iota(kU32, 0) & hn::Set(kU32, 3)) * hn::Set(kU32, 0x04040404);
  return hn::IfThenElse(hn::BitCast(kU8, hn::Set(kU32, mask)) != hn::Zero(kU8),
                        hn::TableLookupBytes(source, hn::BitCast(kU8, lanes + hn::Set(kU32, indices))), rest);
}

// Two columns, truncated to bfloat16.
HWY_INLINE Words pair_of(Floats even, Floats odd) {
  return hn::BitCast(kU32, merge_bytes(hn::BitCast(kU8, odd), 0x0000FFFF, hn::BitCast(kU8, even), 0x0302));
}

// An expander turns a tile into squares, one unit after another. Weights have kParts, in as many units of the panel.
template <Quantized Format, Coding kCoding>
class BlockExpander {
 public:
  static constexpr int kUnitBytes = PackedBlocks<kCoding>::kUnitBytes;
  static constexpr int kParts = 1;

  HWY_INLINE explicit BlockExpander(const std::byte* tile) : packed_(tile, levels_of<Format>()) {}

  HWY_INLINE void expand(int index, PanelUnit* out, int place) {
    const int unit = index & (kShape.units_per_block - 1);
    if (unit == 0) packed_.next_block();
    const std::array halves = {formula(unit, 0), formula(unit, kShape.scales_per_unit / 2)};
    HWY_UNROLL(4)
    for (int pair = 0; pair < kQuadsPerUnit / 2; ++pair) {
      const QuadPair quads = packed_.quads(unit, pair, 0);
      const auto column = [&](int i) HWY_ATTR {
        const Bytes number = merge_bytes(hn::BitCast(kU8, splat(kBase)), 255 << kShift, quads[i / 4], i % 4 << kShift);
        return hn::MulAdd(hn::BitCast(kF32, number), halves[pair / 2].factor, halves[pair / 2].offset);
      };
      HWY_UNROLL(4)
      for (int i = 0; i < 4; ++i) (*out)[place][4 * pair + i] = pair_of(column(2 * i), column(2 * i + 1));
    }
  }

 private:
  static constexpr Shape kShape = PackedBlocks<kCoding>::kShape;
  // From this bit of the float kBase on, a byte adds its own value.
  static constexpr int kShift = kShape.full_range ? 8 : 16;
  static constexpr float kBase = 1 << (23 - kShift);
  // Truncation takes this share off a number, on average. Adding it first is nearly rounding, and free.
  static constexpr float kLift = 1 + 0.72F / 256;

  // weight = factor * (kBase + byte) + offset
  struct Formula {
    Floats factor;
    Floats offset;
  };

  HWY_INLINE Formula formula(int unit, int half) const {
    const Floats factor = packed_.d(0) * splat(kLift) * packed_.scale(unit, half, 0);
    const Floats offset = factor * splat(-kBase - kShape.bias);
    if constexpr (!kShape.has_min) return {factor, offset};
    return {factor, hn::MulAdd(packed_.dmin(0) * splat(kLift), packed_.min(unit, half, 0), offset)};
  }

  PackedBlocks<kCoding> packed_;
};

template <class Weight>
class FloatExpander {
 public:
  static constexpr int kUnitBytes = sizeof(Weight) * kUnitSize * kTileRows;
  static constexpr int kParts = std::is_same_v<Weight, BFloat> ? 1 : 2;

  HWY_INLINE explicit FloatExpander(const std::byte* tile) : next_(reinterpret_cast<const Weight*>(tile)) {}

  HWY_INLINE void expand(int /*index*/, PanelUnit* out, int place) {
    const auto remainder = [](Floats x) HWY_ATTR { return x - (x & hn::BitCast(kF32, hn::Set(kU32, 0xFFFF0000))); };
    for (int line = 0; line < amx::kLines; ++line, next_ += ptrdiff_t{2} * kTileRows) {
      const Floats even = load_floats(next_);
      const Floats odd = load_floats(next_ + kTileRows);
      out[0][place][line] = pair_of(even, odd);
      if constexpr (kParts == 2) out[1][place][line] = pair_of(remainder(even), remainder(odd));
    }
  }

 private:
  const Weight* next_;
};

// Some tokens times a panel. Registers 0 to 3 are the sums, [16 tokens][tile]; 4 and 5 are tokens; 6 and 7 are tiles.
class Pass {
 public:
  HWY_INLINE Pass(const Product& product, int first_token, int first_tile)
      : num_tokens_(std::min(kPassTokens, product.tokens.count - first_token)),
        num_tiles_(std::min(kPanelTiles, product.num_tiles - first_tile)),
        x_(product.input.rounded_unit(0, product.tokens.first + first_token)),
        x_stride_(product.input.rounded_stride()),
        remainders_(product.input.rounded_unit(product.input.width / kUnitSize, 0) - product.input.rounded),
        out_(product.out + first_token * product.out_stride + ptrdiff_t{first_tile} * kTileRows),
        out_stride_(product.out_stride) {
    for (int t = 0; t < num_tokens_; ++t) prefetch(out_ + t * out_stride_, 0, kPanelTiles * kLineBytes);
    amx::zero<0>();
    amx::zero<1>();
    amx::zero<2>();
    amx::zero<3>();
  }

  // The product of the two remainders is too small to matter.
  template <bool kIsFloat, int kParts>
  HWY_INLINE void add(const PanelUnit* weights, int unit) const {
    const BFloat* x = x_ + unit * x_stride_;
    add_term(weights[0], x);
    if constexpr (kIsFloat) add_term(weights[0], x + remainders_);
    if constexpr (kParts == 2) add_term(weights[1], x);
  }

  HWY_INLINE void store() const {
    std::array<std::array<Floats, kPanelTiles>, kPassTokens> sums;
    amx::store<0>(sums[0].data(), sizeof sums[0]);
    amx::store<1>(sums[0].data() + 1, sizeof sums[0]);
    if (num_tokens_ > amx::kLines) {
      amx::store<2>(sums[amx::kLines].data(), sizeof sums[0]);
      amx::store<3>(sums[amx::kLines].data() + 1, sizeof sums[0]);
    }
    for (int t = 0; t < num_tokens_; ++t) {
      hn::StoreU(sums[t][0], kF32, out_ + t * out_stride_);
      if (num_tiles_ > 1) hn::StoreU(sums[t][1], kF32, out_ + t * out_stride_ + kTileRows);
    }
  }

 private:
  HWY_INLINE void add_term(const PanelUnit& weights, const BFloat* x) const {
    amx::stream<4>(x);
    amx::load<6>(weights.data());
    amx::multiply_add<0, 4, 6>();
    amx::load<7>(weights.data() + 1);
    amx::multiply_add<1, 4, 7>();
    if (num_tokens_ <= amx::kLines) return;
    amx::stream<5>(x + ptrdiff_t{amx::kLines} * kUnitSize);
    amx::multiply_add<2, 5, 6>();
    amx::multiply_add<3, 5, 7>();
  }

  int num_tokens_;
  int num_tiles_;
  const BFloat* x_;
  ptrdiff_t x_stride_;
  ptrdiff_t remainders_;
  float* out_;
  ptrdiff_t out_stride_;
};

// The first pass over a panel runs a unit behind its expansion, so that both kinds of work overlap. If there is no
// other pass, the panel is a ring that stays in the first-level cache. A last tile without a partner is expanded twice.
template <class Expander, bool kIsFloat>
HWY_NOINLINE HWY_FLATTEN void multiply_panels(const Product product, PanelUnit* panel) {
  constexpr int kParts = Expander::kParts;
  const amx::Session session;
  const int num_units = product.input.width / kUnitSize;
  const int ring_mask = product.tokens.count > kPassTokens ? -1 : 3;
  const auto place_of = [&](int unit) HWY_ATTR { return panel + ptrdiff_t{unit & ring_mask} * kParts; };

  for (int tile = 0; tile < product.num_tiles; tile += kPanelTiles) {
    const std::byte* tiles = product.tiles + tile * product.tile_bytes;
    ReadAhead ahead(tiles + kPanelTiles * product.tile_bytes, kMostRuns, kPanelTiles * product.tile_bytes / kMostRuns);
    std::array expanders = {Expander(tiles),
                            Expander(tile + 1 < product.num_tiles ? tiles + product.tile_bytes : tiles)};
    const Pass first_pass(product, 0, tile);
    HWY_UNROLL(1)
    for (int unit = 0; unit <= num_units; ++unit) {
      HWY_UNROLL(2)
      for (int place = 0; place < kPanelTiles && unit < num_units; ++place) {
        ahead.advance<Expander::kUnitBytes, 2>();
        expanders[place].expand(unit, place_of(unit), place);
      }
      if (unit > 0) first_pass.add<kIsFloat, kParts>(place_of(unit - 1), unit - 1);
    }
    first_pass.store();

    for (int token = kPassTokens; token < product.tokens.count; token += kPassTokens) {
      const Pass pass(product, token, tile);
      for (int unit = 0; unit < num_units; ++unit) pass.add<kIsFloat, kParts>(place_of(unit), unit);
      pass.store();
    }
  }
}

void multiply_rounded(const Product& product, std::byte* scratch) {
  auto* multiply = product.type == Type::kF16    ? multiply_panels<FloatExpander<Half>, true>
                   : product.type == Type::kBF16 ? multiply_panels<FloatExpander<BFloat>, true>
                                                 : multiply_panels<FloatExpander<float>, true>;
  formats::All::dispatch(product.type, [&]<class Format> {
    if constexpr (Quantized<Format>) {
      multiply = product.widened ? multiply_panels<BlockExpander<Format, widened(Format::kCoding)>, false>
                                 : multiply_panels<BlockExpander<Format, Format::kCoding>, false>;
    }
  });
  multiply(product, reinterpret_cast<PanelUnit*>(scratch));
}

}  // namespace
}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace basalt::cpu {

void multiply_rounded([[maybe_unused]] const Product& product, [[maybe_unused]] std::byte* scratch) {
#if HWY_TARGETS & HWY_AVX3_DL
  N_AVX3_DL::multiply_rounded(product, scratch);
#endif
}

}  // namespace basalt::cpu
#endif
