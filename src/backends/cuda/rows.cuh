#pragma once

// The two ends of every product: rows of activations going in, and results going out.

#include "backends/cuda/octet.cuh"
#include "backends/cuda/products.h"

namespace basalt::cuda {

// Each kind of rows has a `width` and a `load`.

BASALT_DEVICE Octet load(const PlainRows& rows, int token, int stream, int column) {
  return Octet::load(rows.values + static_cast<size_t>(token * rows.num_streams + stream) * rows.width + column);
}

BASALT_DEVICE Octet load_gains(const PlainRows& rows, int stream, int column) {
  return Octet::load(rows.norm.gain + stream * rows.width + column);
}

// Value `index` of a token, summed over the streams' slices and divided by their number.
BASALT_DEVICE float mean_of_slices(const float* slices, int num_streams, size_t slice_size, size_t index) {
  float sum = 0;
#pragma unroll
  for (int c = 0; c < kMaxStreams; ++c) sum += c < num_streams ? slices[c * slice_size + index] : 0;
  return sum * __frcp_rn(static_cast<float>(num_streams));
}

// For results that no other device must reproduce.
BASALT_DEVICE float quick_sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
BASALT_DEVICE float quick_silu(float x) { return x * quick_sigmoid(x); }

BASALT_DEVICE Octet load(const LowRankRows& rows, int token, int /*stream*/, int column) {
  const float* first = rows.slices + static_cast<size_t>(token) * rows.width + column;
  Octet sum{};
#pragma unroll 4
  for (int c = 0; c < rows.num_streams; ++c) {
    const Octet slice = Octet::load(first + c * rows.slice_size);
    sum = Octet::from([&](int i) { return sum.at[i] + slice.at[i]; });
  }
  const float share = __frcp_rn(static_cast<float>(rows.num_streams));
  return Octet::from([&](int i) { return quick_silu(sum.at[i] * share); });
}

BASALT_DEVICE Octet load(const GatedRows& rows, int token, int /*stream*/, int column) {
  const size_t index = static_cast<size_t>(token) * rows.width + column;
  const Octet gate = Octet::load(rows.gate + index);
  const Octet up = Octet::load(rows.up + index);
  return Octet::from([&](int i) { return quick_silu(gate.at[i]) * up.at[i]; });
}

template <class Rows>
inline constexpr bool kMayHaveNorm = std::is_same_v<Rows, PlainRows>;

BASALT_DEVICE float scale_add(float weight, float y, float to) { return fmaf(weight, y, to); }
BASALT_DEVICE float4 scale_add(float weight, float4 y, float4 to) {
  return {fmaf(weight, y.x, to.x), fmaf(weight, y.y, to.y), fmaf(weight, y.z, to.z), fmaf(weight, y.w, to.w)};
}

// Writes a token's result for one row, or for four as a float4.
template <class Value>
BASALT_DEVICE void emit(const Output& output, int num_rows, int token, int row, Value y) {
  float* values = output.values + static_cast<size_t>(token) * output.num_streams * num_rows + row;
  if (output.mode == Output::Mode::kStore) {
    at<Value>(values) = y;
  } else if (output.weights == nullptr) {
    at<Value>(values) = scale_add(1, y, at<Value>(values));
  } else {
    // Four streams at a time, all loads first, since the compiler must assume that a store changes the next load.
    for (int first = 0; first < output.num_streams; first += 4, values += 4 * num_rows) {
      Value sums[4];
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (first + c >= output.num_streams) break;
        sums[c] =
            scale_add(output.weights[token * output.num_streams + first + c], y, at<Value>(values + c * num_rows));
      }
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (first + c < output.num_streams) at<Value>(values + c * num_rows) = sums[c];
      }
    }
  }
}

// The end of MixStreams, for value `column` of a token. `gate_logit(c)` is up * low for stream c.
template <class GateLogit>
BASALT_DEVICE void emit_mixed(const StreamMix& mix, int token, int column, GateLogit gate_logit) {
  const PlainRows& rows = mix.residual;
  const bool has_weight = mix.inject_slices != nullptr && column < rows.num_streams;
  const int index = token * rows.num_streams + column;
  const float logit =
      has_weight ? mean_of_slices(mix.inject_slices, rows.num_streams, mix.inject_slice_size, index) : 0;
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < rows.num_streams; first += 4) {
    float normalized[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int c = min(first + i, rows.num_streams - 1);
      const size_t row = token * rows.num_streams + c;
      normalized[i] =
          rows.values[row * rows.width + column] * rows.factors[row] * rows.norm.gain[c * rows.width + column];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < rows.num_streams) sum = fmaf(quick_sigmoid(gate_logit(first + i)), normalized[i], sum);
    }
  }
  mix.out[static_cast<size_t>(token) * rows.width + column] = sum * __frcp_rn(static_cast<float>(rows.num_streams));
  if (has_weight) mix.write_weights[index] = 2 * quick_sigmoid(logit);
}

}  // namespace basalt::cuda
