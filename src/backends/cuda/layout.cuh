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
  const uint32_t* entries;
  uint2 levels;

  template <class Share>
  BASALT_DEVICE static Codebook of(const uint32_t* table) {
    if constexpr (Share::kGridEntries == 0) return {};
    return {table, at<uint2>(table + Share::kGridEntries)};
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
  BASALT_DEVICE void for_each_plane(int step, int lane, Visit visit) {
    visit(main, step, lane);
    visit(rest, step, lane);
    visit(signs, step, lane);
    visit(scales, step, lane / 4);
    visit(mins, step, lane / 4);
    visit(d, 0, lane / 4);
    visit(dmin, 0, lane / 4);
  }

  // Step number `step` from `first`, which is the start of a slab.
  BASALT_DEVICE static StepOf load(const std::byte* first, unsigned step, int lane) {
    const std::byte* slab = first + step / kSteps * kSlabBytes;
    StepOf result;
    result.for_each_plane(step % kSteps, lane,
                          [&](auto& plane, int in_slab, int owner) { plane.load(slab, in_slab, owner); });
    return result;
  }

  BASALT_DEVICE void store(std::byte* first, unsigned step, int lane) {
    std::byte* slab = first + step / kSteps * kSlabBytes;
    for_each_plane(step % kSteps, lane, [&]<class P>(P& plane, int in_slab, int owner) {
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
    for (int i = 0; i < 8; ++i) {
      if constexpr (kWidth == 4) signs.put(octet * 8 + i, unit.signs >> (first + i));
      if constexpr (kWidth == 8)
        signs.words[0] |= (unit.signs >> (first + i) & 1) << (4 * i + octet);  // In selectors too.
    }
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
      const uint32_t codes = main.words[octet];
      const uint32_t within_half = codes & 0x77777777;
      const uint32_t which_half = (codes >> 1 & 0x44444444) | 0x32103210;
      const auto quad = [&](int shift) {
        return permute(permute(in_register(kLevels<0> ^ kToggle), kLevels<4> ^ kToggle, within_half >> shift),
                       permute(in_register(kLevels<8> ^ kToggle), kLevels<12> ^ kToggle, within_half >> shift),
                       which_half >> shift);
      };
      return {quad(0), quad(16)};
    } else if constexpr (kWidth == 8) {
      const uint32_t code = index(octet);
      uint32_t selectors = grid.entries[kCodes == Codes::kNudgedGrid ? code % kGridEntries : code];
      if constexpr (kCodes == Codes::kNudgedGrid) {
        selectors += code / kGridEntries * kOtherLevels;
      } else {
        selectors |= (octet < 2 ? signs.words[0] << (2 - octet) : signs.words[0] >> (octet - 2)) & kOtherLevels;
      }
      const uint2 levels = {in_register(grid.levels.x ^ kToggle), grid.levels.y ^ kToggle};
      return {permute(levels.x, levels.y, selectors), permute(levels.x, levels.y, selectors >> 16)};
    } else {
      // -x is ~x + 1, and no magnitude is zero, so no carry leaves its byte. A mask of 0xFF times -0x01010101 is
      // that 1.
      const auto quad = [&](int i) {
        const uint32_t negative = permute(signs.words[0] << (7 - i), 0, 0xBA98);
        return (grid.entries[index(i)] ^ negative ^ kToggle) + negative * -kEachByte;
      };
      return {quad(2 * octet), quad(2 * octet + 1)};
    }
  }

  // The scales, or mins, of the four octets' rows in one span of their units, a byte for each.
  BASALT_DEVICE uint32_t scale_bytes(int span) const {
    if constexpr (kScales == Scales::kNone) return kEachByte;
    return kScales == Scales::kOddNibbles ? scales.template quad<1>(span) | kEachByte : scales.quad(span);
  }
  BASALT_DEVICE uint32_t min_bytes(int span) const { return kScales == Scales::kNone ? kEachByte : mins.quad(span); }

  BASALT_DEVICE static int signed_byte(uint32_t bytes, int index) {
    return kScales == Scales::kNone ? 1 : static_cast<int>(permute(bytes, 0, 0x8880 + 0x1111 * index));
  }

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
    const float slope = of_row(d_of(octet / 2)) * kDFactor * signed_byte(own_scales(lane), octet);
    if constexpr (!kHasMin) return {slope, 0};
    return {slope, of_row(dmin_of(octet / 2)) * signed_byte(own_mins(lane), octet)};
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

  template <int kFirst>
  static constexpr uint32_t kLevels =
      std::bit_cast<uint32_t>(std::array{Format::kCodebook[kFirst], Format::kCodebook[kFirst + 1],
                                         Format::kCodebook[kFirst + 2], Format::kCodebook[kFirst + 3]});

  // Code number `field` of a grid format.
  BASALT_DEVICE uint32_t index(int field) const {
    const int byte = field % 4;
    return permute(main.words[field / 4], rest.quad(field / 4), 0xCC40 + 0x1111 * byte);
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
    for (int i = 0; i < kOctetWords; ++i) numbers.words[octet * kOctetWords + i] = (&at<uint32_t>(row + column))[i];
  }

  // The octet of a 16-bit format, as stored.
  BASALT_DEVICE uint4 raw(int octet) const {
    const uint32_t* words = numbers.words + 4 * octet;
    return {words[0], words[1], words[2], words[3]};
  }

  BASALT_DEVICE Octet floats(int octet, int /*lane*/, const Codebook& /*grid*/) const {
    const uint32_t* words = numbers.words + octet * kOctetWords;
    Octet result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float2 pair;
      if constexpr (Format::kType == Type::kF32) {
        pair = {__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1])};
      } else {
        pair = Format::kType == Type::kF16 ? __half22float2(as_half2(words[i])) : widen_bfloats(words[i]);
      }
      result.at[2 * i] = pair.x;
      result.at[2 * i + 1] = pair.y;
    }
    return result;
  }

  BASALT_DEVICE uint4 halves(int octet, int lane, const Codebook& grid) const {
    return round_to_halves(floats(octet, lane, grid));
  }
};

}  // namespace basalt::cuda
