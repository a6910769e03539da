#pragma once

// The layout of a step of packed weights, written once over `Coding`.
//
// With g = lane / 4 and t = lane % 4, a lane owns four *octets* of a step: in each of its two units, columns 8t to
// 8t + 7 of rows 2g and 2g + 1. An octet is what a codebook entry, a tensor-core fragment and a 16-byte store of fp16
// all hold, so the same bytes serve windows, prompts and expansion with no exchange between lanes.
//
// Each field of the format is a *plane*, from which a lane takes its share of a step with one aligned load. The steps
// that share a block form a *slab*, which holds its planes one after another.

#include "backends/cuda/octet.cuh"
#include "backends/cuda/packed.h"
#include "formats/list.h"

namespace basalt::cuda {

inline constexpr uint32_t kEachByte = 0x01010101;

// Calls `body.template operator()<Format>()` for format number `index` of formats::All, by bisection.
template <int kFirst = 0, int kEnd = formats::All::kSize, class Body>
BASALT_DEVICE void dispatch(int index, Body body) {
  if constexpr (kEnd - kFirst == 1) {
    body.template operator()<formats::All::At<kFirst>>();
  } else if (index < (kFirst + kEnd) / 2) {
    dispatch<kFirst, (kFirst + kEnd) / 2>(index, body);
  } else {
    dispatch<(kFirst + kEnd) / 2, kEnd>(index, body);
  }
}

// Octet 2u + h of a lane lies in unit u and row 2g + h.
inline constexpr int kOctets = 4;

// Whose shares a lane takes: its own, and those of its pair of rows.
struct Owner {
  int lane;
  int pair = lane / 4;
};

// A share of kQuads groups of four kBits-bit fields for each step and each of kOwners owners: lanes, or pairs of rows.
// The four fields of a quad lie in the four bytes of a word, so that one shift and one mask extract them all.
template <int kStart, int kBits, int kQuads, int kOwners, int kSteps>
struct Plane {
  static constexpr int kDepth = kBits * kQuads;  // The bits of each byte that a step fills.
  static constexpr int kWords = kDepth > 8 ? kDepth / 8 : 1;
  static constexpr int kVectorWords = kWords < 4 ? kWords : 4;
  static constexpr bool kHalfWord = kDepth * kSteps == 4;
  static constexpr int kEnd = kStart + kDepth * kSteps * kOwners / 2;

  struct alignas(4 * kVectorWords) Vector {
    uint32_t words[kVectorWords];
  };

  uint32_t words[kWords];

  BASALT_DEVICE static int word_offset(int step, int owner, int word) {
    const int vector = (step * kDepth / 8 + word) / kVectorWords;
    return kStart + (vector * kOwners + owner) * sizeof(Vector) + word % kVectorWords * 4;
  }

  BASALT_DEVICE void load(const std::byte* slab, int step, int owner) {
    if constexpr (kHalfWord) {
      const uint32_t half = at<uint16_t>(slab + kStart + 2 * owner);
      words[0] = (half | half << 12) >> step * kDepth;
    } else if constexpr (kDepth >= 8) {
#pragma unroll
      for (int i = 0; i < kWords; i += kVectorWords) {
        const Vector vector = at<Vector>(slab + word_offset(step, owner, i));
#pragma unroll
        for (int j = 0; j < kVectorWords; ++j) words[i + j] = vector.words[j];
      }
    } else if constexpr (kDepth > 0) {
      words[0] = at<uint32_t>(slab + word_offset(step, owner, 0)) >> step * kDepth % 8;
    }
  }

  // A slab's steps are stored in order, by one thread for each owner.
  BASALT_DEVICE void store(std::byte* slab, int step, int owner) const {
    if constexpr (kHalfWord) {
      auto& half = at<uint16_t>(slab + kStart + 2 * owner);
      half = (step == 0 ? 0 : half) | (words[0] | words[0] >> 12) << step * kDepth;
    } else if constexpr (kDepth > 0) {
      const int shift = step * kDepth % 8;
      for (int i = 0; i < kWords; ++i) {
        auto& word = at<uint32_t>(slab + word_offset(step, owner, i));
        word = (shift == 0 ? 0 : word) | words[i] << shift;
      }
    }
  }

  // Four fields, each from bit kPosition of its byte.
  template <int kPosition = 0>
  BASALT_DEVICE uint32_t quad(int index) const {
    if constexpr (kDepth == 0) return 0;
    const uint32_t word = words[index * kBits / 8];
    const int shift = kPosition - index * kBits % 8;
    return (shift >= 0 ? word << shift : word >> -shift) & (((1U << kBits) - 1) << kPosition) * kEachByte;
  }

  BASALT_DEVICE void put(int field, uint32_t value) {
    const int bit = field / 4 * kBits;
    words[bit / 8] |= (value & ((1U << kBits) - 1)) << (field % 4 * 8 + bit % 8);
  }
};

// A table of Device::grid, with its levels in registers.
struct Codebook {
  const std::byte* base;
  uint32_t offset;  // From there to the table. It is added in passing, where a pointer would take an instruction.
  uint2 levels;

  template <class Share>
  BASALT_DEVICE static Codebook of(const void* base, uint32_t offset = 0) {
    if constexpr (Share::kGridEntries == 0) return {};
    const auto* bytes = static_cast<const std::byte*>(base);
    return {bytes, offset, at<uint2>(bytes + offset + Share::kGridEntries * sizeof(uint32_t))};
  }
};

// A lane's share of one step. Every format offers `load`, `gather` and `store`, and its octets as `floats` (exact) and
// as `halves`.
template <class Format>
struct StepOf;

template <Quantized Format>
struct StepOf<Format> {
  static constexpr Coding kCoding = Format::kCoding;
  static constexpr Codes kCodes = kCoding.codes;
  static constexpr int kCodeBits = kCoding.code_bits;
  static constexpr int kBias = kCoding.bias;
  static constexpr int kWidth = kCoding.code_width;
  static constexpr Scales kScales = kCoding.scales;
  static constexpr bool kHasMin = kCoding.has_min;
  static constexpr int kBlockUnits = kCoding.units_per_block();
  static constexpr int kSteps = kBlockUnits > 2 ? kBlockUnits / 2 : 1;  // In a slab.
  static constexpr int kSpans = kUnitSize / kCoding.scale_span;         // In a unit.
  static constexpr float kDFactor = kCoding.d_factor();

  // A linear code is extracted into the top bits of a byte, in two's complement, so that the byte is the integer times
  // 2^kShift with no subtraction. Codes from -1 to 2 fit that once negated.
  static constexpr bool kLinear = kCodes == Codes::kLinear;
  static constexpr bool kSigned = !kLinear || kBias != 0;
  static constexpr bool kNegated = kLinear && kBias == (1 << (kCodeBits - 1)) - 1;
  static constexpr int kShift = kLinear ? 8 - kCodeBits : 0;
  static_assert(!kLinear || !kSigned || kNegated || kBias == 1 << (kCodeBits - 1));

  // Codes are split in two planes of 1, 2, 4 or 8 bits: a linear code's top bits or an index's low byte, and the rest.
  static constexpr int kMainBits = std::bit_floor(static_cast<unsigned>(kCodeBits));
  static constexpr int kRestBits = kCodeBits - kMainBits;
  static constexpr int kScaleBits = kScales == Scales::kNone ? 0 : kScales == Scales::kBytes ? 8 : 4;
  static constexpr int kFactors = kBlockUnits == 1 ? 2 : 1;  // Values of d that a row has in a step.

  using Main = Plane<0, kMainBits, 8 / kWidth, 32, kSteps>;
  using Rest = Plane<Main::kEnd, kRestBits, 8 / kWidth, 32, kSteps>;
  using Signs = Plane<Rest::kEnd, kCodes == Codes::kSignedGrid ? 1 : 0, 8, 32, kSteps>;
  using ScalePlane = Plane<Signs::kEnd, kScaleBits, kSpans, 8, kSteps>;
  using MinPlane = Plane<ScalePlane::kEnd, kHasMin ? kScaleBits : 0, kSpans, 8, kSteps>;
  using D = Plane<MinPlane::kEnd, 8, kFactors, 8, 1>;  // A word holds the fp16 of both rows.
  using DMin = Plane<D::kEnd, kHasMin ? 8 : 0, kFactors, 8, 1>;
  static constexpr int kSlabBytes = DMin::kEnd;
  static constexpr int kGridEntries = kWidth == 1 ? 0 : 1 << (kCodeBits - (kCodes == Codes::kNudgedGrid ? 1 : 0));

  Main main;
  Rest rest;
  Signs signs;
  ScalePlane scales;  // A quad for each span of a unit, with a field for each octet.
  MinPlane mins;
  D d;
  DMin dmin;

  template <class Visit>
  BASALT_DEVICE void for_each_plane(int step, Owner owner, Visit visit) {
    visit(main, step, owner.lane);
    visit(rest, step, owner.lane);
    visit(signs, step, owner.lane);
    visit(scales, step, owner.pair);
    visit(mins, step, owner.pair);
    visit(d, 0, owner.pair);
    visit(dmin, 0, owner.pair);
  }

  // Step number `step` from `first`, which is the start of a slab.
  BASALT_DEVICE static StepOf load(const std::byte* first, unsigned step, int lane) {
    return load(first, step, Owner{lane});
  }
  BASALT_DEVICE static StepOf load(const std::byte* first, unsigned step, Owner owner) {
    const std::byte* slab = first + step / kSteps * kSlabBytes;
    StepOf result;
    result.for_each_plane(step % kSteps, owner,
                          [&](auto& plane, int in_slab, int index) { plane.load(slab, in_slab, index); });
    return result;
  }

  BASALT_DEVICE void store(std::byte* first, unsigned step, int lane) {
    std::byte* slab = first + step / kSteps * kSlabBytes;
    for_each_plane(step % kSteps, {lane}, [&]<class P>(P& plane, int in_slab, int owner) {
      if (P::kEnd <= Signs::kEnd || lane % 4 == 0) plane.store(slab, in_slab, owner);
    });
  }

  // Adds an octet from a row in the file's layout. The step starts as zeros.
  BASALT_DEVICE void gather(int octet, const Format* row, int column) {
    const int first = column % kUnitSize;
    const auto unit = row[column / kUnitSize / kBlockUnits].unit(column / kUnitSize % kBlockUnits);
    for (int i = 0; i < 8 / kWidth; ++i) {
      const int code = unit.codes[first / kWidth + i];
      const int field = octet * 8 / kWidth + i;
      if constexpr (kLinear) {
        const int integer = kNegated ? kBias - code : code - kBias;
        main.put(field, integer >> kRestBits);
        rest.put(field, integer);
      } else if constexpr (kCodes == Codes::kLevels) {
        main.words[octet] |= code << 4 * i;  // In the order of a permutation's selector.
      } else {
        main.put(field, code);
        rest.put(field, code >> 8);
      }
    }
    for (int i = 0; i < 8; ++i) signs.words[0] |= (unit.signs >> (first + i) & 1) << (4 * i + octet);  // Likewise.
    for (int span = 0; span < kSpans; ++span) {
      scales.put(span * 4 + octet, unit.scale[span] >> (kScales == Scales::kOddNibbles ? 1 : 0));
      mins.put(span * 4 + octet, unit.min[span]);
    }
    d.words[octet / 2 % kFactors] |= uint32_t{unit.d.bits} << octet % 2 * 16;
    if constexpr (kHasMin) dmin.words[octet / 2 % kFactors] |= uint32_t{unit.dmin.bits} << octet % 2 * 16;
  }

  // Eight bytes that hold the integers times 2^kShift, negated if kNegated. Toggling their top bits is free.
  template <uint32_t kToggle = 0>
  BASALT_DEVICE uint2 bytes(int octet, const Codebook& grid) const {
    if constexpr (kLinear) {
      const auto quad = [&](int i) { return main.template quad<8 - kMainBits>(i) | rest.template quad<kShift>(i); };
      return {quad(2 * octet) ^ kToggle, quad(2 * octet + 1) ^ kToggle};
    } else if constexpr (kCodes == Codes::kLevels) {
      const uint2 low = level_term(octet, 0);
      const uint2 high = level_term(octet, 1);
      return {((low.x & ~kFlip) + high.x) ^ kFlip ^ kToggle, ((low.y & ~kFlip) + high.y) ^ kFlip ^ kToggle};
    } else if constexpr (kWidth == 8) {
      const uint32_t entry = entry_of(octet, grid);
      const uint32_t selectors = kCodes == Codes::kNudgedGrid ? entry + nudge(octet) * kOtherLevels
                                                              : select_bits(shifted_signs(octet), entry, kOtherLevels);
      const uint2 levels = {in_register(grid.levels.x ^ kToggle), grid.levels.y ^ kToggle};
      return {permute(levels.x, levels.y, selectors), permute(levels.x, levels.y, half_word(selectors, 1))};
    } else {
      // No magnitude is zero or above 127, so each byte of 0x01010100 minus the entry is its negation.
      const uint32_t selectors = select_bits(shifted_signs(octet), 0x32103210, kOtherLevels);
      const auto quad = [&](int i) {
        const uint32_t entry = entry_of(2 * octet + i, grid);
        return permute(entry + kToggle, 0x01010100 - kToggle - entry, i == 0 ? selectors : half_word(selectors, 1));
      };
      return {quad(0), quad(1)};
    }
  }

  // With 16 levels, an octet is the sum of two terms, each a permutation of 8 levels. Where a code names one of the
  // other 8, the permutation yields a sign instead: -1 in term 0, whose levels are negative, and 0 in term 1.
  BASALT_DEVICE uint2 level_term(int octet, int term) const {
    const uint32_t codes = main.words[octet] ^ (term == 0 ? 0 : 0x88888888);
    const uint32_t low = in_register(term == 0 ? kLevels<0> : kLevels<8>);
    const uint32_t high = term == 0 ? kLevels<4> : kLevels<12>;
    static_assert((kLevels<0> & kLevels<4> & ~kLevels<8> & ~kLevels<12> & kFlip) == kFlip);
    return {permute(low, high, codes), permute(low, high, half_word(codes, 1))};
  }

  // The scale of an octet's row in one span of its unit.
  BASALT_DEVICE int scale(int span, int octet) const {
    if constexpr (kScales == Scales::kNone) return 1;
    return kScales == Scales::kOddNibbles ? signed_byte(scales.quad(span), octet, 2, 1)
                                          : signed_byte(scales.quad(span), octet);
  }

  // The scales, or mins, of the four octets' rows in one span of their units, a byte for each.
  BASALT_DEVICE uint32_t scale_bytes(int span) const {
    if constexpr (kScales == Scales::kNone) return kEachByte;
    return kScales == Scales::kOddNibbles ? scales.template quad<1>(span) | kEachByte : scales.quad(span);
  }
  BASALT_DEVICE uint32_t min_bytes(int span) const { return kScales == Scales::kNone ? kEachByte : mins.quad(span); }

  // Those of the span that holds this lane's own octets.
  BASALT_DEVICE uint32_t own_scales(int lane) const {
    return kSpans == 2 && lane % 4 >= 2 ? scale_bytes(kSpans - 1) : scale_bytes(0);
  }
  BASALT_DEVICE uint32_t own_mins(int lane) const {
    return kSpans == 2 && lane % 4 >= 2 ? min_bytes(kSpans - 1) : min_bytes(0);
  }

  // For rows 2g and 2g + 1.
  BASALT_DEVICE float2 d_of(int unit) const { return __half22float2(as_half2(d.words[unit % kFactors])); }
  BASALT_DEVICE float2 dmin_of(int unit) const { return __half22float2(as_half2(dmin.words[unit % kFactors])); }

  // weight = x * integer + y
  BASALT_DEVICE float2 affine(int octet, int lane) const {
    const auto of_row = [&](float2 pair) { return octet % 2 == 0 ? pair.x : pair.y; };
    const auto own = [&](uint32_t bytes) { return kScales == Scales::kNone ? 1 : signed_byte(bytes, octet); };
    const float slope = of_row(d_of(octet / 2)) * kDFactor * own(own_scales(lane));
    if constexpr (!kHasMin) return {slope, 0};
    return {slope, of_row(dmin_of(octet / 2)) * own(own_mins(lane))};
  }

  // Both conversions place a byte in the low bits of a number whose last place is 2^-kShift, and subtract the rest.
  BASALT_DEVICE Octet floats(int octet, int lane, const Codebook& grid) const {
    constexpr uint32_t kExponent = (150 - kShift) << 23;
    const float zero = __uint_as_float(kExponent | kFlip & 0xFF);
    const uint2 integers = bytes<kFlip>(octet, grid);
    const float2 map = affine(octet, lane);
    Octet result;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float raised = __uint_as_float(permute(i < 4 ? integers.x : integers.y, kExponent, 0x7650 + i % 4));
      const float integer = kNegated ? zero - raised : raised - zero;
      result.at[i] = kHasMin ? fmaf(map.x, integer, map.y) : map.x * integer;
    }
    return result;
  }

  // Within two roundings of the weights.
  BASALT_DEVICE uint4 halves(int octet, int lane, const Codebook& grid) const {
    const int unit = octet / 2;
    // A scale times a power of two is exact, so each product is rounded once. Both rows are done together.
    const auto of_row = [&](uint32_t factors, uint32_t bytes) {
      half2 rows = as_half2(factors);
      if constexpr (kScales != Scales::kNone) {
        constexpr bool kSignedScales = kScales == Scales::kBytes;
        rows = __hmul2_rn(rows, as_halves<kCoding.exponent, kSignedScales>(bytes ^ kSignedScales * kTopBits, unit));
      }
      return octet % 2 == 0 ? __low2half2(rows) : __high2half2(rows);
    };
    static_assert(kCoding.exponent == 0 || (kScales != Scales::kNone && !kHasMin));
    const half2 factor = of_row(d.words[unit % kFactors], own_scales(lane));
    const half2 slope = kNegated ? -factor : factor;
    const uint2 integers = bytes<kFlip>(octet, grid);
    const auto pair = [&](uint32_t quad, int which) {
      const half2 integer = as_halves<kShift, kSigned>(quad, which);
      if constexpr (kHasMin)
        return bits_of(__hfma2(integer, slope, of_row(dmin.words[unit % kFactors], own_mins(lane))));
      return bits_of(__hmul2_rn(integer, slope));
    };
    return {pair(integers.x, 0), pair(integers.x, 1), pair(integers.y, 0), pair(integers.y, 1)};
  }

 private:
  static constexpr uint32_t kOtherLevels = 0x44444444;
  static constexpr uint32_t kTopBits = 0x80 * kEachByte;
  static constexpr uint32_t kFlip = kSigned ? kTopBits : 0;

  // The first or second pair of four bytes, divided by 2^kPlaces. Signed ones come with their top bits toggled.
  template <int kPlaces, bool kSignedBytes>
  BASALT_DEVICE static half2 as_halves(uint32_t bytes, int which) {
    constexpr uint32_t kExponent = (25 - kPlaces) << 10;
    constexpr uint32_t kSignBit = kSignedBytes ? 0x80 : 0;
    return __hsub2_rn(as_half2(permute(bytes, in_register(kExponent), which == 0 ? 0x5150 : 0x5352)),
                      as_half2((kExponent | kSignBit) * 0x10001));
  }

  // Four levels. The upper eight are one too large, which makes up for the other term's -1.
  template <int kFirst>
  static constexpr uint32_t kLevels =
      std::bit_cast<uint32_t>(std::array{Format::kCodebook[kFirst], Format::kCodebook[kFirst + 1],
                                         Format::kCodebook[kFirst + 2], Format::kCodebook[kFirst + 3]}) +
      kFirst / 8 * kEachByte;

  // An octet's signs, each at the bit of a selector that chooses between a permutation's operands.
  BASALT_DEVICE uint32_t shifted_signs(int octet) const {
    return octet < 2 ? signs.words[0] << (2 - octet) : signs.words[0] >> (octet - 2);
  }

  // The grid's entry for code number `field`.
  BASALT_DEVICE uint32_t entry_of(int field, const Codebook& grid) const {
    constexpr int kSize = sizeof(uint32_t);
    const uint32_t low = main.words[field / 4];
    const uint32_t high = rest.quad(field / 4) & (kGridEntries - 1 >> 8) * kEachByte;
    const uint32_t two_codes = permute(low, high, field % 4 < 2 ? 0x5140 : 0x7362);
    return at<uint32_t>(grid.base + (kRestBits == 0 ? unsigned_byte(low, field % 4, kSize, grid.offset)
                                                    : half_word(two_codes, field % 2, kSize, grid.offset)));
  }

  // The top bit of a nudged grid's code.
  BASALT_DEVICE uint32_t nudge(int field) const {
    if constexpr (kCodes != Codes::kNudgedGrid) {
      return 0;
    } else {
      return unsigned_byte(rest.quad(field / 4) >> (kRestBits - 1) & kEachByte, field % 4);
    }
  }
};

template <class Format>
  requires(!Quantized<Format>)
struct StepOf<Format> {
  static constexpr int kSteps = 1;
  static constexpr int kOctetWords = 2 * sizeof(Format);
  using Numbers = Plane<0, 8, kOctets * kOctetWords, 32, 1>;
  static constexpr int kSlabBytes = Numbers::kEnd;
  static constexpr int kGridEntries = 0;

  Numbers numbers;

  BASALT_DEVICE static StepOf load(const std::byte* first, unsigned step, int lane) {
    StepOf result;
    result.numbers.load(first + step * kSlabBytes, 0, lane);
    return result;
  }

  BASALT_DEVICE void store(std::byte* first, unsigned step, int lane) {
    numbers.store(first + step * kSlabBytes, 0, lane);
  }

  BASALT_DEVICE void gather(int octet, const Format* row, int column) {
    for (int i = 0; i < kOctetWords; ++i) numbers.words[place(octet, i)] = (&at<uint32_t>(row + column))[i];
  }

  // The octet of a 16-bit format, as stored.
  BASALT_DEVICE uint4 raw(int octet) const { return {word(octet, 0), word(octet, 1), word(octet, 2), word(octet, 3)}; }

  BASALT_DEVICE Octet floats(int octet, int /*lane*/, const Codebook& /*grid*/) const {
    Octet result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float2 pair;
      if constexpr (Format::kType == Type::kF32) {
        pair = {__uint_as_float(word(octet, 2 * i)), __uint_as_float(word(octet, 2 * i + 1))};
      } else {
        pair = Format::kType == Type::kF16 ? __half22float2(as_half2(word(octet, i))) : widen_bfloats(word(octet, i));
      }
      result.at[2 * i] = pair.x;
      result.at[2 * i + 1] = pair.y;
    }
    return result;
  }

  BASALT_DEVICE uint4 halves(int octet, int lane, const Codebook& grid) const {
    return round_to_halves(floats(octet, lane, grid));
  }

 private:
  // The words of a unit's two rows alternate, as a tensor-core fragment needs them.
  BASALT_DEVICE static int place(int octet, int index) { return (octet / 2 * kOctetWords + index) * 2 + octet % 2; }
  BASALT_DEVICE uint32_t word(int octet, int index) const { return numbers.words[place(octet, index)]; }
};

}  // namespace basalt::cuda
