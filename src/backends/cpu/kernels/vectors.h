#pragma once

// Arithmetic on rows of floats of any length and alignment. An output may be the memory of an input.

#include <cstddef>

#include "ops/operands.h"

namespace basalt::cpu {

float dot(const float* a, const float* b, int count);

// out = rms(x). `first_gain` skips gains, for a norm that has a set for each stream.
void normalize(const float* x, int count, const Norm& norm, ptrdiff_t first_gain, float* out);

// out = factor * x
void scale(float factor, const float* x, int count, float* out);

// sums = fma(factor, x, sums)
void add_scaled(float factor, const float* x, int count, float* sums);

// sums += max(x, 0)
void add_positive(const float* x, int count, float* sums);

// out = silu(x)
void apply_silu(const float* x, int count, float* out);

// out = silu(gates) * x, or the same with the sigmoid.
void gate_by_silu(const float* gates, const float* x, int count, float* out);
void gate_by_sigmoid(const float* gates, const float* x, int count, float* out);

// A causal convolution of some channels, each on its own, followed by silu.
struct Convolution {
  int num_channels = 0;
  int num_taps = 0;
  int dilation = 1;
  const float* taps = nullptr;     // [channel][tap], the oldest tap first.
  const float* history = nullptr;  // The inputs of the last (num_taps - 1) * dilation tokens, [token][channel].
  float* scratch = nullptr;        // As large as `taps`.
};

// Rows of `x` and `out` are tokens; the two do not overlap.
void convolve(const Convolution& convolution, int num_tokens, const float* x, ptrdiff_t x_stride, float* out,
              ptrdiff_t out_stride);

}  // namespace basalt::cpu
