#pragma once

// A window's activations, in the forms that tensor cores multiply: 8-bit codes with a scale for each unit for quantized
// matrices, and pairs of bfloat16 for float matrices. Of a norm they carry only the gains: each segment leaves its sum
// of squares, and the factor is applied to the results, so that no warp waits for another.

#include <algorithm>
#include <climits>

#include "backends/cuda/reduce.cuh"
#include "backends/cuda/rows.cuh"
#include "formats/coding.h"

namespace basalt::cuda::window {

// Division by a number fixed in advance, for dividends and divisors whose product is below 2^31.
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(int value) : value_(value), inverse_(value == 0 ? 0 : ceil_div(0x80000000U, value)) {}

  constexpr int value() const { return value_; }
  BASALT_DEVICE friend int operator/(int dividend, const Divisor& by) { return __umulhi(2 * dividend, by.inverse_); }
  BASALT_DEVICE friend int operator%(int dividend, const Divisor& by) { return dividend - dividend / by * by.value_; }

 private:
  int value_ = 0;
  uint32_t inverse_ = 0;
};

// Adds the first `count` values, or kMost. They are loaded together, since one thread's latency is all that matters
// here. The stride is in floats.
template <class Value, int kStride, int kMost>
BASALT_DEVICE Value add_few(Value sum, const float* values, int count) {
  Value batch[kMost] = {};
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (i < count) batch[i] = at<Value>(values + i * kStride);
  }
#pragma unroll
  for (const Value& value : batch) sum = map([](float a, float b) { return a + b; }, sum, value);
  return sum;
}

// At least one value.
template <class Value, int kStride, int kBatch = sizeof(Value) == sizeof(float) ? 12 : 5>
BASALT_DEVICE Value add_in_order(const float* values, int count) {
  Value sum{};
#pragma unroll 1
  do {
    sum = add_few<Value, kStride, kBatch>(sum, values, count);
    values += kBatch * kStride;
  } while ((count -= kBatch) > 0);
  return sum;
}

// Adding 1.5 * 2^23 rounds to an integer and leaves it in the low byte.
BASALT_DEVICE uint32_t code(float x, const ActivationScale& scale) {
  return __float_as_uint(x * scale.inverse + 0x1.8p23F);
}

// Where a lane's value goes, when the whole warp stores a unit.
struct UnitPlace {
  std::byte* number;
  std::byte* scale;
  bool has_codes;

  BASALT_DEVICE void store(float x) const {
    if (has_codes) {
      const auto unit =
          ActivationScale::of(__uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(x) & 0x7FFFFFFF)));
      at<uint8_t>(number) = code(x, unit);
      if (lane_index() == 0) at<float>(scale) = unit.scale;
    } else {
      const nv_bfloat16 high = x;
      at<nv_bfloat16>(number) = high;
      at<nv_bfloat16>(number + 64) = x - static_cast<float>(high);
    }
  }
};

// A row holds its numbers, then its scales, then its sums of squares. Within a step, lane t of a group of four finds
// its octets of both units in 16 bytes of codes, or in its 16 bytes of four 64-byte runs of bfloat16 (high and low for
// each unit). The stride puts neighbouring rows in different banks.
struct RowLayout {
  static constexpr int kCodeStepBytes = kStepColumns;
  static constexpr int kWideStepBytes = 4 * kStepColumns;
  static constexpr int kScaleStepBytes = 2 * sizeof(float);

  int step_bytes = 0;
  int scales_offset = 0;
  int squares_offset = 0;
  int stride = 0;

  // Of rows with `num_steps` of their numbers, or all, and all their sums of squares. Empty for an absent matrix.
  static RowLayout of(const PackedMatrix& matrix, int num_steps = INT_MAX) {
    if (matrix.data == nullptr) return {};
    num_steps = std::min(num_steps, matrix.num_steps());
    RowLayout layout{matrix.quantized ? kCodeStepBytes : kWideStepBytes};
    layout.scales_offset = num_steps * layout.step_bytes;
    layout.squares_offset = layout.scales_offset + (matrix.quantized ? num_steps * kScaleStepBytes : 0);
    layout.stride = round_up(layout.squares_offset + matrix.num_segments() * 4, 64) | 64;
    return layout;
  }

  constexpr bool has_codes() const { return step_bytes == kCodeStepBytes; }

  BASALT_DEVICE int square_offset(int token, int segment) const {
    return token * stride + squares_offset + segment * 4;
  }

  // Of the octet that holds `column`.
  BASALT_DEVICE static int code_offset(unsigned column) {
    return column / kStepColumns * kCodeStepBytes + column / 8 % 4 * 16 + column / kUnitSize % 2 * 8;
  }
  BASALT_DEVICE static int wide_offset(unsigned column) { return column / kUnitSize * 128 + column / 8 % 4 * 16; }

  // The whole warp stores a segment, an octet in each lane. Lanes past the row's padding are not `active`.
  BASALT_DEVICE static void store_codes(std::byte* numbers, std::byte* unit_scale, const Octet& x, bool active) {
    const auto scale = ActivationScale::of(__uint_as_float(reduce_lanes<4>(x.largest_bits(), Max{})));
    const auto pair = [&](int i) { return permute(code(x.at[i], scale), code(x.at[i + 1], scale), 0x40); };
    const uint2 codes = {permute(pair(0), pair(2), 0x5410), permute(pair(4), pair(6), 0x5410)};
    if (active) at<uint2>(numbers) = codes;
    if (active && lane_index() % 4 == 0) at<float>(unit_scale) = scale.scale;
  }
  BASALT_DEVICE static void store_wide(std::byte* numbers, const Octet& x, bool active) {
    const BFloatPairs pairs = split_into_bfloats(x);
    if (active) at<uint4>(numbers) = pairs.high;
    if (active) at<uint4>(numbers + 64) = pairs.low;
  }

  BASALT_DEVICE UnitPlace place_of(std::byte* row, unsigned column) const {
    return {row + (has_codes() ? code_offset(column) + column % 8 : wide_offset(column) + column % 8 * 2),
            row + scales_offset + column / kUnitSize * 4, has_codes()};
  }
};

// Prepared rows in one form. Without a stride, none.
struct Form {
  RowLayout layout;
  std::byte* global = nullptr;  // Where an earlier kernel leaves them, each stream's after the last. Null if none does.
  int offset = 0;               // Where a block has them in shared memory.
  int size_bytes = 0;           // Of one stream.
};

// The input of a product. Its matrices may need both forms.
struct PreparedInput {
  Form forms[2];
  Divisor num_tokens;
  int num_segments = 0;
  int padded_width = 0;

  // A warp prepares a *piece* at a time: one segment of a few tokens. A block may need only a slice of the segments.
  Divisor slice_segments;
  int piece_tokens = 0;
  int num_pieces = 0;  // Of each form. None if an earlier kernel prepares them.
  int num_forms = 0;

  BASALT_DEVICE float* squares(int token, int segment) const {
    return &at<float>(dynamic_shared() + forms[0].offset + forms[0].layout.square_offset(token, segment));
  }
};

// The tokens of a piece wait for memory together, in registers.
inline constexpr int kMaxPieceTokens = 4;

// A warp's share: pieces `first`, `first` + `stride` and so on of one stream's slice.
struct Pieces {
  int stream;
  int first_segment;
  int first;
  int stride;
};

// Every address is worked out before the wait.
template <bool kCodes, int kTokens, class Keep>
BASALT_DEVICE void prepare_piece(const PreparedInput& input, const PlainRows& rows, const Pieces& pieces, int piece,
                                 const RowLayout& layout, std::byte* start, bool keeps_squares, Keep keep) {
  const int first_token = piece / input.slice_segments * input.piece_tokens;
  const int num_tokens = min(input.piece_tokens, input.num_tokens.value() - first_token);
  const int segment = pieces.first_segment + piece % input.slice_segments;
  if (segment >= input.num_segments) return;
  const int column = segment * kSegmentSize + lane_index() * 8;
  const unsigned in_slice = column - pieces.first_segment * kSegmentSize;
  const int row = first_token * layout.stride;
  const int numbers = opaque(row + (kCodes ? RowLayout::code_offset(in_slice) : RowLayout::wide_offset(in_slice)));
  const int scales = opaque(row + layout.scales_offset + in_slice / kUnitSize * 4);
  const int safe_column = min(column, rows.width - 8);
  const float* source = locate(rows, first_token, pieces.stream, safe_column);
  const Octet gains = load_gains(rows, pieces.stream, safe_column);
  const bool exists = opaque(column < rows.width) != 0;
  const bool active = opaque(column < input.padded_width) != 0;
  const auto keep_first = keep(first_token, segment);
  keeps_squares = opaque(keeps_squares && has_norm(rows)) != 0;
  compute_now(source);
  await_earlier_kernels();

  Octet raw[kTokens] = {};
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if ((i == 0 || i < num_tokens) && exists) raw[i] = load(rows, source + i * rows.num_streams * rows.width);
  }
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (i > 0 && i >= num_tokens) break;
    const Octet x = Octet::from([&](int j) { return raw[i].at[j] * gains.at[j]; });
    if constexpr (kCodes) {
      RowLayout::store_codes(start + numbers + i * layout.stride, start + scales + i * layout.stride, x, active);
    } else {
      RowLayout::store_wide(start + numbers + i * layout.stride, x, active);
    }
    if (!keeps_squares) continue;
    const float squares = reduce_lanes(raw[i].dot(raw[i]), Sum{});
    i == 0 ? keep_first(squares) : keep(first_token + i, segment)(squares);
  }
}

// A warp prepares its pieces, once the earlier kernels have ended. `start(form)` is where a form's rows go, and
// `keep(token, segment)` makes a function that stores a sum of squares.
template <class Start, class Keep>
BASALT_DEVICE void prepare(const PreparedInput& input, const PlainRows& rows, const Pieces& pieces, Start start,
                           Keep keep) {
  const int num_pieces = input.num_pieces;
#pragma unroll 1
  for (int i = pieces.first; i < input.num_forms * num_pieces; i += pieces.stride) {
    const Form& form = input.forms[i >= num_pieces];
    const int piece = i >= num_pieces ? i - num_pieces : i;
    const auto with = [&]<int kTokens> {
      form.layout.has_codes()
          ? prepare_piece<true, kTokens>(input, rows, pieces, piece, form.layout, start(form), i < num_pieces, keep)
          : prepare_piece<false, kTokens>(input, rows, pieces, piece, form.layout, start(form), i < num_pieces, keep);
    };
    input.piece_tokens == 1 ? with.template operator()<1>() : with.template operator()<kMaxPieceTokens>();
  }
}

}  // namespace basalt::cuda::window
