#pragma once

// A window's activations, in the forms that tensor cores multiply: 8-bit codes with a scale for each unit for quantized
// matrices, and pairs of bfloat16 for float matrices. Of a norm they carry only the gains: each segment leaves its sum
// of squares, and the factor is applied to the results, so that no warp waits for another.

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

// Loads four values at a time, since one thread's latency is all that matters here. The stride is in floats.
template <class Value, int kStride>
BASALT_DEVICE Value add_in_order(const float* values, int count) {
  Value sum{};
#pragma unroll 1
  for (; count > 0; count -= 4, values += 4 * kStride) {
    Value four[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) four[i] = at<Value>(values + i * kStride);
    }
#pragma unroll
    for (const Value& value : four) sum = map([](float a, float b) { return a + b; }, sum, value);
  }
  return sum;
}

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

  // For an absent matrix, an empty layout.
  static RowLayout of(const PackedMatrix& matrix) {
    if (matrix.data == nullptr) return {};
    RowLayout layout{matrix.quantized ? kCodeStepBytes : kWideStepBytes};
    layout.scales_offset = matrix.num_steps() * layout.step_bytes;
    layout.squares_offset = layout.scales_offset + (matrix.quantized ? matrix.num_steps() * kScaleStepBytes : 0);
    layout.stride = round_up(layout.squares_offset + matrix.num_segments() * 4, 64) | 64;
    return layout;
  }

  constexpr bool has_codes() const { return step_bytes == kCodeStepBytes; }

  // Of the octet that holds `column`.
  BASALT_DEVICE static int code_offset(unsigned column) {
    return column / kStepColumns * kCodeStepBytes + column / 8 % 4 * 16 + column / kUnitSize % 2 * 8;
  }
  BASALT_DEVICE static int wide_offset(unsigned column) { return column / kUnitSize * 128 + column / 8 % 4 * 16; }

  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low byte.
  BASALT_DEVICE static uint32_t code(float x, const ActivationScale& scale) {
    return __float_as_uint(x * scale.inverse + 0x1.8p23F);
  }

  // The whole warp stores a segment, an octet in each lane. Lanes past the row's padding are not `active`.
  BASALT_DEVICE void store_segment(std::byte* row, unsigned column, const Octet& x, float squares, bool active) const {
    if (has_codes()) {
      const auto scale = ActivationScale::of(__uint_as_float(reduce_lanes<4>(x.largest_bits(), Max{})));
      const auto pair = [&](int i) { return permute(code(x.at[i], scale), code(x.at[i + 1], scale), 0x40); };
      const uint2 codes = {permute(pair(0), pair(2), 0x5410), permute(pair(4), pair(6), 0x5410)};
      if (active) at<uint2>(row + code_offset(column)) = codes;
      if (active) at<float>(row + scales_offset + column / kUnitSize * 4) = scale.scale;
    } else if (active) {
      const BFloatPairs pairs = split_into_bfloats(x);
      at<uint4>(row + wide_offset(column)) = pairs.high;
      at<uint4>(row + wide_offset(column) + 64) = pairs.low;
    }
    if (lane_index() == 0) at<float>(row + squares_offset + column / kSegmentSize * 4) = squares;
  }

  // The whole warp stores a unit, a value in each lane.
  BASALT_DEVICE void store_unit(std::byte* row, unsigned column, float x) const {
    if (has_codes()) {
      const auto scale =
          ActivationScale::of(__uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(x) & 0x7FFFFFFF)));
      at<uint8_t>(row + code_offset(column) + column % 8) = code(x, scale);
      if (lane_index() == 0) at<float>(row + scales_offset + column / kUnitSize * 4) = scale.scale;
    } else {
      const nv_bfloat16 high = x;
      auto* pair = &at<nv_bfloat16>(row + wide_offset(column)) + column % 8;
      pair[0] = high;
      pair[32] = x - static_cast<float>(high);
    }
  }
};

// Prepared rows in one form. Without a stride, none.
struct Form {
  RowLayout layout;
  std::byte* global = nullptr;  // Where an earlier kernel leaves them, each stream's after the last. Null if none does.
  int offset = 0;               // Where a block has them in shared memory.
  int size_bytes = 0;           // Of one stream.

  BASALT_DEVICE std::byte* shared_row(int index) const { return dynamic_shared() + offset + index * layout.stride; }
};

// The input of a product. Its matrices may need both forms.
struct PreparedInput {
  Form forms[2];
  Divisor num_tokens;
  Divisor num_segments;
  int padded_width = 0;

  // What a token's results must be multiplied by.
  BASALT_DEVICE float factor(int token, const PlainRows& rows) const {
    if (rows.norm.gain == nullptr) return 1;
    const float* squares = &at<float>(forms[0].shared_row(token) + forms[0].layout.squares_offset);
    return inverse_rms(add_in_order<float, 1>(squares, num_segments.value()), rows.width, rows.norm.epsilon);
  }
};

// A warp awaits the earlier kernels, and prepares items `item`, `item` + `stride` and so on, where an item
// is one segment of one token. `row(form, token)` is where a row goes.
template <class Rows, class Row>
BASALT_DEVICE void prepare_items(const PreparedInput& input, const Rows& rows, int stream, int item, int stride,
                                 Row row) {
  const int num_items = input.num_tokens.value() * input.num_segments.value();
  if (item >= num_items) return await_earlier_kernels();
  const auto column_of = [&](int index) { return index % input.num_segments * kSegmentSize + lane_index() * 8; };
  const auto source = [&](int index) {
    return locate(rows, index / input.num_segments, stream, min(column_of(index), rows.width - 8));
  };
  const auto gains_of = [&](int index) { return load_gains(rows, stream, min(column_of(index), rows.width - 8)); };

  const float* first = source(item);
  Octet gains = gains_of(item);
  compute_now(first);
  await_earlier_kernels();
  Octet next = load(rows, first);
#pragma unroll 1
  for (; item < num_items; item += stride) {
    const int column = column_of(item);
    const Octet raw = column < rows.width ? next : Octet{};
    const Octet x = Octet::from([&](int i) { return raw.at[i] * gains.at[i]; });
    if (item + stride < num_items) {
      next = load(rows, source(item + stride));
      gains = gains_of(item + stride);
    }
    const float squares = has_norm(rows) ? reduce_lanes(raw.dot(raw), Sum{}) : 0;
    const auto store = [&](const Form& form) {
      form.layout.store_segment(row(form, item / input.num_segments), column, x, squares, column < input.padded_width);
    };
    store(input.forms[0]);
    if (input.forms[1].layout.stride != 0) store(input.forms[1]);
  }
}

}  // namespace basalt::cuda::window
