#include "backends/cpu/kernels/vectors.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/vectors.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {
namespace {

float dot(const float* a, const float* b, int count) {
  constexpr int kChains = 4;
  std::array<Floats, kChains> sums{};
  sums.fill(hn::Zero(kF32));
  ptrdiff_t i = 0;
  while (i + kChains * kLanes <= count) {
    for (Floats& sum : sums) {
      sum = hn::MulAdd(load_floats(a + i), load_floats(b + i), sum);
      i += kLanes;
    }
  }
  Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (; i < count; i += kLanes)
    sum = hn::MulAdd(hn::LoadN(kF32, a + i, count - i), hn::LoadN(kF32, b + i, count - i), sum);
  return hn::ReduceSum(kF32, sum);
}

void scale(float factor, const float* x, int count, float* out) {
  transform(out, count, [&](Floats value) HWY_ATTR { return value * splat(factor); }, x);
}

void normalize(const float* x, int count, const Norm& norm, ptrdiff_t first_gain, float* out) {
  if (norm.gain == nullptr) {
    scale(1, x, count, out);
    return;
  }
  const Floats factor = splat(1 / std::sqrt(dot(x, x, count) / static_cast<float>(count) + norm.epsilon));
  transform(
      out, count, [&](Floats value, Floats gain) HWY_ATTR { return value * (factor * gain); }, x,
      norm.gain + first_gain);
}

void add_scaled(float factor, const float* x, int count, float* sums) {
  transform(sums, count, [&](Floats value, Floats sum) HWY_ATTR { return fused(splat(factor), value, sum); }, x, sums);
}

void add_positive(const float* x, int count, float* sums) {
  transform(sums, count, [](Floats value, Floats sum) HWY_ATTR { return sum + hn::ZeroIfNegative(value); }, x, sums);
}

void apply_silu(const float* x, int count, float* out) {
  transform(out, count, [](Floats value) HWY_ATTR { return silu(value); }, x);
}

void gate_by_silu(const float* gates, const float* x, int count, float* out) {
  transform(out, count, [](Floats gate, Floats value) HWY_ATTR { return silu(gate) * value; }, gates, x);
}

void gate_by_sigmoid(const float* gates, const float* x, int count, float* out) {
  transform(out, count, [](Floats gate, Floats value) HWY_ATTR { return sigmoid(gate) * value; }, gates, x);
}

void convolve(const Convolution& convolution, int num_tokens, const float* x, ptrdiff_t x_stride, float* out,
              ptrdiff_t out_stride) {
  constexpr int kTokensAhead = 2;
  const int count = convolution.num_channels;
  const ptrdiff_t num_taps = convolution.num_taps;
  const ptrdiff_t length = (num_taps - 1) * convolution.dilation;
  for (ptrdiff_t tap = 0; tap < num_taps; ++tap) {
    for (ptrdiff_t i = 0; i < count; ++i) convolution.scratch[tap * count + i] = convolution.taps[i * num_taps + tap];
  }

  // The history and `x` as one run of tokens.
  const auto input = [&](ptrdiff_t t) {
    return t < length ? convolution.history + t * count : x + (t - length) * x_stride;
  };
  for (ptrdiff_t t = 0; t < num_tokens; ++t, out += out_stride) {
    // A token's few channels are too short a run for the processor's own prefetcher.
    if (t + kTokensAhead < num_tokens)
      prefetch(x + (t + kTokensAhead) * x_stride, 0, count * static_cast<int>(sizeof(float)));
    transform(out, count, [](Floats a, Floats b) HWY_ATTR { return a * b; }, convolution.scratch, input(t));
    for (ptrdiff_t tap = 1; tap < num_taps; ++tap) {
      transform(
          out, count, [](Floats a, Floats b, Floats sum) HWY_ATTR { return hn::MulAdd(a, b, sum); },
          convolution.scratch + tap * count, input(t + tap * convolution.dilation), out);
    }
    apply_silu(out, count, out);
  }
}

}  // namespace
}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace basalt::cpu {

float dot(const float* a, const float* b, int count) {
  HWY_EXPORT(dot);
  return HWY_DYNAMIC_DISPATCH(dot)(a, b, count);
}

void normalize(const float* x, int count, const Norm& norm, ptrdiff_t first_gain, float* out) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(normalize)(x, count, norm, first_gain, out);
}

void scale(float factor, const float* x, int count, float* out) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(scale)(factor, x, count, out);
}

void add_scaled(float factor, const float* x, int count, float* sums) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(add_scaled)(factor, x, count, sums);
}

void add_positive(const float* x, int count, float* sums) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(add_positive)(x, count, sums);
}

void apply_silu(const float* x, int count, float* out) { HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(apply_silu)(x, count, out); }

void gate_by_silu(const float* gates, const float* x, int count, float* out) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(gate_by_silu)(gates, x, count, out);
}

void gate_by_sigmoid(const float* gates, const float* x, int count, float* out) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(gate_by_sigmoid)(gates, x, count, out);
}

void convolve(const Convolution& convolution, int num_tokens, const float* x, ptrdiff_t x_stride, float* out,
              ptrdiff_t out_stride) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(convolve)(convolution, num_tokens, x, x_stride, out, out_stride);
}

}  // namespace basalt::cpu
#endif
