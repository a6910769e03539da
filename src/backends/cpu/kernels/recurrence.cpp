#include "backends/cpu/kernels/recurrence.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/recurrence.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {
namespace {

// The columns of S do not meet, so it is kept as strips of columns, [strip][row][column]. A strip takes all the tokens
// while it is in the first-level cache, in one sweep each: writing a token's change goes with reading for the
// next.
constexpr int kStripVectors = 2;
constexpr ptrdiff_t kStripColumns = kStripVectors * kLanes;
using Strip = std::array<Floats, kStripVectors>;

// Writes the change of token t - 1, whose beta * (v - S^T k) is `delta`. Reads the `delta` and the output of token t.
template <bool kWrites, bool kReads>
HWY_INLINE void sweep(const Recurrence& head, ptrdiff_t column, ptrdiff_t t, Strip& delta) {
  const ptrdiff_t width = head.width;
  const float* k = head.k + t * width;
  const float* q = head.q + t * width;
  const Floats last_decay = splat(kWrites ? head.decay[t - 1] : 0);
  Registers<Floats, 2, kStripVectors> sums{};
  clear(sums);
  auto& [with_k, with_q] = sums;

  float* row = head.matrix + column * width;
  HWY_UNROLL(2)
  for (ptrdiff_t i = 0; i < width; ++i, row += kStripColumns) {
    if constexpr (!kWrites) prefetch(row, kPrefetchBytes, kStripColumns * sizeof(float));
    Strip values{};
    for (int v = 0; v < kStripVectors; ++v) {
      values[v] = load_floats(row + v * kLanes);
      if constexpr (kWrites) values[v] = hn::MulAdd(splat(k[i - width]), delta[v], values[v] * last_decay);
      if constexpr (kReads) with_k[v] = hn::MulAdd(values[v], splat(k[i]), with_k[v]);
      if constexpr (kReads) with_q[v] = hn::MulAdd(values[v], splat(q[i]), with_q[v]);
    }
    for (int v = 0; v < kStripVectors && kWrites; ++v) hn::StoreU(values[v], kF32, row + v * kLanes);
  }

  for (int v = 0; v < kStripVectors && kReads; ++v) {
    float* out = head.v + t * width + column + v * kLanes;
    const Floats decay = splat(head.decay[t]);
    delta[v] = splat(head.beta[t]) * hn::NegMulAdd(decay, with_k[v], load_floats(out));
    hn::StoreU(hn::MulAdd(splat(head.q_dot_k[t]), delta[v], decay * with_q[v]), kF32, out);
  }
}

void advance(const Recurrence& head) {
  for (ptrdiff_t column = 0; column < head.width; column += kStripColumns) {
    Strip delta{};
    sweep<false, true>(head, column, 0, delta);
    for (int t = 1; t < head.num_tokens; ++t) sweep<true, true>(head, column, t, delta);
    sweep<true, false>(head, column, head.num_tokens, delta);
  }
}

}  // namespace
}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace basalt::cpu {

void advance(const Recurrence& recurrence) { HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(advance)(recurrence); }

}  // namespace basalt::cpu
#endif
