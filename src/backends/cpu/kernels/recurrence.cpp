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

struct Sweep {
  ptrdiff_t column;
  const float* from;
  float* to;
  const Changes& changes;
  ptrdiff_t written;  // One of those changes.
  ptrdiff_t read;     // One of the new tokens, whose delta and output it finds.
};

template <bool kWrites, bool kReads>
HWY_INLINE void sweep(const Recurrence& head, const Sweep& job) {
  const ptrdiff_t width = head.width;
  const ptrdiff_t t = job.read;
  const float* k = head.tokens.k + t * width;
  const float* q = head.q + t * width;
  const float* last_k = job.changes.k + job.written * width;
  const Floats last_decay = splat(kWrites ? job.changes.decay[job.written] : 0);
  Strip last_delta{};
  for (int v = 0; v < kStripVectors && kWrites; ++v) {
    last_delta[v] = load_floats(job.changes.delta + job.written * width + job.column + v * kLanes);
  }
  Registers<Floats, 2, kStripVectors> sums{};
  clear(sums);
  auto& [with_k, with_q] = sums;

  const float* from = job.from;
  float* to = job.to;
  HWY_UNROLL(2)
  for (ptrdiff_t i = 0; i < width; ++i, from += kStripColumns, to += kStripColumns) {
    if (job.written == 0) prefetch(from, kPrefetchBytes, kStripColumns * sizeof(float));
    Strip values{};
    for (int v = 0; v < kStripVectors; ++v) {
      values[v] = load_floats(from + v * kLanes);
      if constexpr (kWrites) values[v] = hn::MulAdd(splat(last_k[i]), last_delta[v], values[v] * last_decay);
      if constexpr (kReads) with_k[v] = hn::MulAdd(values[v], splat(k[i]), with_k[v]);
      if constexpr (kReads) with_q[v] = hn::MulAdd(values[v], splat(q[i]), with_q[v]);
    }
    for (int v = 0; v < kStripVectors && kWrites; ++v) hn::StoreU(values[v], kF32, to + v * kLanes);
  }

  for (int v = 0; v < kStripVectors && kReads; ++v) {
    const ptrdiff_t at = t * width + job.column + v * kLanes;
    const Floats decay = splat(head.tokens.decay[t]);
    const Floats delta = splat(head.beta[t]) * hn::NegMulAdd(decay, with_k[v], load_floats(head.v + at));
    hn::StoreU(delta, kF32, head.tokens.delta + at);
    hn::StoreU(hn::MulAdd(splat(head.q_dot_k[t]), delta, decay * with_q[v]), kF32, head.v + at);
  }
}

void advance(const Recurrence& head) {
  const Changes& earlier = head.earlier;
  const Changes& tokens = head.tokens;
  for (ptrdiff_t column = 0; column < head.width; column += kStripColumns) {
    float* strip = head.matrix + column * head.width;
    for (int t = 0; t + 1 < earlier.count; ++t) sweep<true, false>(head, {column, strip, strip, earlier, t, 0});
    if (earlier.count > 0) {
      sweep<true, true>(head, {column, strip, strip, earlier, earlier.count - 1, 0});
    } else {
      sweep<false, true>(head, {column, strip, strip, earlier, 0, 0});
    }
    float* to = head.is_tentative ? head.scratch : strip;
    for (int t = 1; t < tokens.count; ++t) sweep<true, true>(head, {column, t == 1 ? strip : to, to, tokens, t - 1, t});
    if (!head.is_tentative) sweep<true, false>(head, {column, strip, strip, tokens, tokens.count - 1, 0});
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
