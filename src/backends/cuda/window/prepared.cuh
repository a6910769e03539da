#pragma once

// A window's activations, in the form that tensor cores multiply: 8-bit codes with a scale for each unit for quantized
// matrices, and pairs of bfloat16 for float matrices. Of a norm they carry only the gains: each segment leaves its
// sum of squares, and the factor is applied to the results, so that no warp waits for another.

#include "backends/cuda/reduce.cuh"
#include "backends/cuda/rows.cuh"
#include "formats/coding.h"

namespace basalt::cuda::window {

// Division by a number fixed on the host, for dividends and divisors whose product is below 2^31.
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

// Loads four values at a time, since one thread's latency is all that matters here.
template <int kStride>
BASALT_DEVICE float add_in_order(const float* values, int count) {
  float sum = 0;
#pragma unroll 1
  for (; count > 0; count -= 4, values += 4 * kStride) {
    const float four[] = {values[0], count > 1 ? values[kStride] : 0, count > 2 ? values[2 * kStride] : 0,
                          count > 3 ? values[3 * kStride] : 0};
    sum = sum + four[0] + four[1] + four[2] + four[3];
  }
  return sum;
}

// Where each form of each row lies, in bytes from a base in shared or global memory. Within a step, lane t of a group
// of four finds its octets of both units in 16 bytes of codes, or in its 16 bytes of four 64-byte runs of bfloat16
// (high and low for each unit). The strides put neighbouring rows in different banks.
struct PreparedLayout {
  static constexpr int kCodeStepBytes = kStepColumns;
  static constexpr int kScaleStepBytes = 2 * sizeof(float);
  static constexpr int kWideStepBytes = 4 * kStepColumns;

  int num_steps = 0;
  int code_stride = 0;  // 0 if there are no codes.
  int wide_stride = 0;  // Likewise.
  int scale_stride = 0;
  int wide_offset = 0;
  int scale_offset = 0;
  int squares_offset = 0;
  int size_bytes = 0;
  Divisor num_segments;

  // In the forms that `matrices` need.
  static PreparedLayout of(int num_rows, std::span<const PackedMatrix> matrices) {
    PreparedLayout layout;
    for (const PackedMatrix& matrix : matrices) {
      if (matrix.data == nullptr) continue;
      const int steps = layout.num_steps = matrix.num_steps();
      if (matrix.quantized) {
        layout.code_stride = (steps | 1) * kCodeStepBytes;
        layout.scale_stride = (steps | 1) * kScaleStepBytes;
      } else {
        layout.wide_stride = steps * kWideStepBytes + 64;
      }
    }
    layout.wide_offset = num_rows * layout.code_stride;
    layout.scale_offset = layout.wide_offset + num_rows * layout.wide_stride;
    layout.num_segments = Divisor(ceil_div(layout.num_steps, kSegmentSteps));
    layout.squares_offset = layout.scale_offset + num_rows * layout.scale_stride;
    layout.size_bytes = round_up(layout.squares_offset + num_rows * layout.num_segments.value() * 4, 16);
    return layout;
  }

  constexpr int codes(int row, int step) const { return row * code_stride + step * kCodeStepBytes; }
  constexpr int wide(int row, int step) const { return wide_offset + row * wide_stride + step * kWideStepBytes; }
  constexpr int scales(int row, int step) const { return scale_offset + row * scale_stride + step * kScaleStepBytes; }

  constexpr int squares(int row, int segment) const {
    return squares_offset + (row * num_segments.value() + segment) * 4;
  }

  // What a row's results must be multiplied by.
  BASALT_DEVICE float factor(const std::byte* base, int row, const PlainRows& rows) const {
    if (rows.norm.gain == nullptr) return 1;
    return inverse_rms(add_in_order<1>(&at<float>(base + squares(row, 0)), num_segments.value()), rows.width,
                       rows.norm.epsilon);
  }

  // The whole warp calls this, each four lanes with a unit; those that are `active` store.
  BASALT_DEVICE void store(std::byte* base, int row, unsigned column, const Octet& x, bool active) const {
    const int step = column / kStepColumns;
    const int unit = column / kUnitSize % 2;
    base += column / 8 % 4 * 16;
    if (code_stride != 0) {
      const auto scale = ActivationScale::of(__uint_as_float(reduce_lanes<4>(x.largest_bits(), Max{})));
      // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low byte.
      const auto code = [&](int i) { return __float_as_uint(__fadd_rn(__fmul_rn(x.at[i], scale.inverse), 0x1.8p23F)); };
      const auto quad = [&](int i) {
        return permute(permute(code(i), code(i + 1), 0x40), permute(code(i + 2), code(i + 3), 0x40), 0x5410);
      };
      if (active) at<uint2>(base + codes(row, step) + unit * 8) = {quad(0), quad(4)};
      if (active && column % kUnitSize == 0) at<float>(base + scales(row, step) + unit * 4) = scale.scale;
    }
    if (wide_stride != 0 && active) {
      const BFloatPairs pairs = split_into_bfloats(x);
      at<uint4>(base + wide(row, step) + unit * 128) = pairs.high;
      at<uint4>(base + wide(row, step) + unit * 128 + 64) = pairs.low;
    }
  }
};

// A range of segments, in one stream of every token.
struct Slice {
  int stream;
  int first_segment;
  Divisor num_segments;
};

// A warp's work of preparing a slice: items `first`, `first` + `stride` and so on, where an item is one segment of one
// token. The constructor loads the first gains, which it may do before earlier kernels end.
template <class Rows>
class Preparation {
 public:
  BASALT_DEVICE Preparation(const Rows& rows, const Slice& slice, int num_tokens, int first, int stride)
      : rows_(rows), slice_(slice), num_items_(num_tokens * slice.num_segments.value()), item_(first), stride_(stride) {
    if (item_ < num_items_) load_gains(item_);
  }

  BASALT_DEVICE void run(const PreparedLayout& layout, std::byte* base) {
    if (item_ >= num_items_) return;
    Octet next = values(item_);
#pragma unroll 1
    for (; item_ < num_items_; item_ += stride_) {
      const int token = item_ / slice_.num_segments;
      Octet x = next;
      const float squares = x.dot(x);
      if (has_norm()) x = Octet::from([&](int i) { return x.at[i] * gains_.at[i]; });
      if (item_ + stride_ < num_items_) {
        next = values(item_ + stride_);
        load_gains(item_ + stride_);
      }
      layout.store(base, token, column(item_), x, column(item_) < layout.num_steps * kStepColumns);
      if (has_norm()) {
        const float sum = reduce_lanes(squares, Sum{});
        if (lane_index() == 0) at<float>(base + layout.squares(token, column(item_) / kSegmentSize)) = sum;
      }
    }
  }

 private:
  BASALT_DEVICE bool has_norm() const {
    if constexpr (kMayHaveNorm<Rows>) return rows_.norm.gain != nullptr;
    return false;
  }

  BASALT_DEVICE unsigned column(int item) const {
    return (slice_.first_segment + item % slice_.num_segments) * kSegmentSize + lane_index() * 8;
  }

  BASALT_DEVICE Octet values(int item) const {
    return column(item) < rows_.width ? load(rows_, item / slice_.num_segments, slice_.stream, column(item)) : Octet{};
  }

  BASALT_DEVICE void load_gains(int item) {
    if constexpr (kMayHaveNorm<Rows>) {
      if (has_norm()) gains_ = cuda::load_gains(rows_, slice_.stream, min(column(item), rows_.width - 8));
    }
  }

  const Rows& rows_;
  Slice slice_;
  int num_items_;
  int item_;
  int stride_;
  Octet gains_;
};

}  // namespace basalt::cuda::window
