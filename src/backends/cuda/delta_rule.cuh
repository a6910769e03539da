#pragma once

// What the delta rule's kernels for windows and for prompts share.
//
// The state is each value head's matrix, [value index][key index], and then the convolution's history,
// [value head][age, oldest first][q, k, v][head_width]. A head has its own copy of its q and k, so heads never meet.
// The journals come last, and only the kernel for windows knows them.

#include <type_traits>

#include "backends/cuda/reduce.cuh"
#include "backends/cuda/rows.cuh"
#include "ops/delta_rule.h"

namespace basalt::cuda {

inline constexpr int kMaxHistory = DeltaRule::kMaxTaps - 1;

// The channel of qkv behind value `index` of a value head's [q, k, v].
BASALT_DEVICE int channel_of(const DeltaRule& op, int head, int index) {
  const int part = index / op.head_width;
  return (part * op.num_key_heads + (part == 2 ? head : head % op.num_key_heads)) * op.head_width +
         index % op.head_width;
}

// One channel's convolution. Fewer taps than kMaxTaps are the newest, after zeros.
struct Convolution {
  float taps[DeltaRule::kMaxTaps];
  float past[kMaxHistory];

  BASALT_DEVICE static int num_missing(const DeltaRule& op) { return DeltaRule::kMaxTaps - op.num_taps; }

  BASALT_DEVICE static float& history(const DeltaRule& op, int head, int index, int age) {
    return op
        .state[op.matrices_size() + (head * (op.num_taps - 1) + age - num_missing(op)) * 3 * op.head_width + index];
  }

  BASALT_DEVICE void load_taps(const DeltaRule& op, int head, int index) {
    const float* own = op.convolution + channel_of(op, head, index) * op.num_taps - num_missing(op);
#pragma unroll
    for (int i = 0; i < DeltaRule::kMaxTaps; ++i) taps[i] = i < num_missing(op) ? 0 : own[i];
  }

  BASALT_DEVICE void load(const DeltaRule& op, int head, int index) {
    load_taps(op, head, index);
#pragma unroll
    for (int i = 0; i < kMaxHistory; ++i) past[i] = i < num_missing(op) ? 0 : history(op, head, index, i);
  }

  BASALT_DEVICE void store(const DeltaRule& op, int head, int index) const {
#pragma unroll
    for (int i = 0; i < kMaxHistory; ++i) {
      if (i >= num_missing(op)) history(op, head, index, i) = past[i];
    }
  }

  BASALT_DEVICE float next(float input) {
    float sum = taps[kMaxHistory] * input;
#pragma unroll
    for (int i = 0; i < kMaxHistory; ++i) {
      sum = fmaf(taps[i], past[i], sum);
      past[i] = i + 1 < kMaxHistory ? past[i + 1] : input;
    }
    return quick_silu(sum);
  }
};

BASALT_DEVICE float dot(float4 a, float4 b) { return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w))); }

BASALT_DEVICE float log_decay(float rate, float bias, float alpha) {
  const float x = alpha + bias;
  return rate * (x > 20 ? x : log1pf(__expf(x)));
}

BASALT_DEVICE float output_gate(const DeltaRule& op, float z) {
  return op.gate == DeltaRule::Gate::kSilu ? quick_silu(z) : quick_sigmoid(z);
}

template <class Body>
void dispatch_head_width(const DeltaRule& op, Body body) {
  if (op.head_width == 128) return body(std::integral_constant<int, 128>{});
  if (op.head_width == 64) return body(std::integral_constant<int, 64>{});
  body(std::integral_constant<int, 32>{});
}

}  // namespace basalt::cuda
