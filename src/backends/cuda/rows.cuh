#pragma once

// The two ends of every product: rows of activations going in, and results going out.

#include <type_traits>

#include "backends/cuda/octet.cuh"
#include "backends/cuda/products.h"

namespace basalt::cuda {

// Applies a function of floats to one value, or to each of four.
template <class Function, class... Value>
BASALT_DEVICE float map(Function function, float first, Value... rest) {
  return function(first, rest...);
}
template <class Function, class... Value>
BASALT_DEVICE float4 map(Function function, float4 first, Value... rest) {
  return {function(first.x, rest.x...), function(first.y, rest.y...), function(first.z, rest.z...),
          function(first.w, rest.w...)};
}

template <class Value>
BASALT_DEVICE Value scale(float factor, Value x) {
  return map([=](float one) { return one * factor; }, x);
}
template <class Value>
BASALT_DEVICE Value scale_add(float factor, Value x, Value to) {
  return map([=](float one, float sum) { return fmaf(factor, one, sum); }, x, to);
}

// For results that no other device must reproduce.
BASALT_DEVICE float quick_inverse(float x) { return __fdividef(1, x); }
BASALT_DEVICE float quick_sigmoid(float x) { return quick_inverse(1 + quick_exp2(x * -Exponential::kLog2E)); }
BASALT_DEVICE float quick_silu(float x) { return x * quick_sigmoid(x); }

// Each kind of rows has a `width`, and an octet is `load`ed from where `locate` says.

BASALT_DEVICE const float* locate(const PlainRows& rows, int token, int stream, int column) {
  return rows.values + static_cast<size_t>(token * rows.num_streams + stream) * rows.width + column;
}
BASALT_DEVICE Octet load(const PlainRows& /*rows*/, const float* place) { return Octet::load(place); }

BASALT_DEVICE const float* locate(const LowRankRows& rows, int token, int /*stream*/, int column) {
  return rows.slices + static_cast<size_t>(token) * rows.width + column;
}
BASALT_DEVICE Octet load(const LowRankRows& rows, const float* place) {
  Octet sum{};
#pragma unroll 1
  for (int first = 0; first < rows.num_streams; first += 4) {
    Octet slices[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) slices[i] = Octet::load(place + min(first + i, rows.num_streams - 1) * rows.slice_size);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < rows.num_streams) sum = Octet::from([&](int j) { return sum.at[j] + slices[i].at[j]; });
    }
  }
  return Octet::from([&](int i) { return quick_silu(__fdividef(sum.at[i], rows.num_streams)); });
}

template <class Rows>
BASALT_DEVICE bool has_norm(const Rows& rows) {
  if constexpr (std::is_same_v<Rows, PlainRows>) return rows.norm.gain != nullptr;
  return false;
}

// Ones without a norm.
template <class Rows>
BASALT_DEVICE Octet load_gains(const Rows& rows, int stream, int column) {
  if constexpr (std::is_same_v<Rows, PlainRows>) {
    if (has_norm(rows)) return Octet::load(rows.norm.gain + stream * rows.width + column);
  }
  return Octet::from([](int) { return 1.0F; });
}

// Where a token's result for one row goes, or for four as a float4. What it is added to is read at construction, which
// can be well before the result is known.
template <class Value>
class Destination {
 public:
  Destination() = default;
  BASALT_DEVICE Destination(const Output& output, int num_rows, int token, int row)
      : values_(output.values + static_cast<size_t>(token) * output.num_streams * num_rows + row),
        weights_(output.weights == nullptr ? nullptr : output.weights + token * output.num_streams),
        num_rows_(num_rows),
        num_streams_(opaque(output.mode == Output::Mode::kStore ? 0 : output.num_streams)) {
    compute_now(values_);
#pragma unroll
    for (int c = 0; c < kEarly; ++c) {
      if (c >= num_streams_) break;
      old_[c] = at<Value>(values_ + c * num_rows);
      factors_[c] = weights_ == nullptr ? 1 : weights_[c];
    }
  }

  BASALT_DEVICE void write(Value y) const {
    if (num_streams_ == 0) at<Value>(values_) = y;
#pragma unroll
    for (int c = 0; c < kEarly; ++c) {
      if (c < num_streams_) at<Value>(values_ + c * num_rows_) = scale_add(factors_[c], y, old_[c]);
    }
#pragma unroll 1
    for (int c = kEarly; c < num_streams_; ++c) {
      Value& sum = at<Value>(values_ + c * num_rows_);
      sum = scale_add(weights_[c], y, sum);
    }
  }

 private:
  static constexpr int kEarly = 4;

  float* values_;
  const float* weights_;
  int num_rows_;
  int num_streams_;  // 0 to store.
  Value old_[kEarly];
  float factors_[kEarly];
};

// The end of MixStreams, for one value of a token or for four. Like Destination, it reads what it can at construction.
template <class Value>
class MixDestination {
 public:
  MixDestination() = default;
  BASALT_DEVICE MixDestination(const StreamMix& mix, int token, int column)
      : token_(token),
        column_(column),
        num_streams_(opaque(mix.residual.num_streams)),
        mean_(opaque(quick_inverse(num_streams_))),
        out_(mix.out + static_cast<size_t>(token) * mix.residual.width + column) {
    compute_now(out_);
#pragma unroll
    for (int c = 0; c < kEarly; ++c) early_[c] = normalized(mix, min(c, mix.residual.num_streams - 1));
  }

  // `gate_logits(c)` is up * low for stream c.
  template <class GateLogits>
  BASALT_DEVICE void write(const StreamMix& mix, GateLogits gate_logits) const {
    const int num_streams = num_streams_;
    Value sum{};
    const auto add = [&](Value logits, Value n) {
      sum = map([](float logit, float x, float to) { return fmaf(quick_sigmoid(logit), x, to); }, logits, n, sum);
    };
    Value logits[kEarly];
#pragma unroll
    for (int c = 0; c < kEarly; ++c) logits[c] = gate_logits(min(c, num_streams - 1));
#pragma unroll
    for (int c = 0; c < kEarly; ++c) {
      if (c < num_streams) add(logits[c], early_[c]);
    }
#pragma unroll 1
    for (int c = kEarly; c < num_streams; ++c) add(gate_logits(c), normalized(mix, c));
    at<Value>(out_) = scale(mean_, sum);
  }

 private:
  static constexpr int kEarly = 4;

  BASALT_DEVICE Value normalized(const StreamMix& mix, int stream) const {
    const PlainRows& rows = mix.residual;
    const float factor = rows.factors[token_ * rows.num_streams + stream];
    return map([=](float x, float gain) { return x * factor * gain; }, at<Value>(locate(rows, token_, stream, column_)),
               at<Value>(rows.norm.gain + stream * rows.width + column_));
  }

  int token_;
  int column_;
  int num_streams_;
  float mean_;
  float* out_;
  Value early_[kEarly];
};

// Write weight number `index` of a step, [token][stream], if the mixer has any.
BASALT_DEVICE void write_stream_weight(const StreamMix& mix, int index) {
  if (mix.inject_slices == nullptr) return;
  float sum = 0;
#pragma unroll
  for (int c = 0; c < kMaxStreams; ++c)
    sum += c < mix.residual.num_streams ? mix.inject_slices[c * mix.inject_slice_size + index] : 0;
  mix.write_weights[index] = 2 * quick_sigmoid(__fdividef(sum, mix.residual.num_streams));
}

}  // namespace basalt::cuda
