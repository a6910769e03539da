#include "backends/cpu/kernels/ranking.h"

#include <algorithm>
#include <functional>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/ranking.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {
namespace {

// Integers in the order that rank_key gives the values.
HWY_INLINE Ints ranks(const float* values) {
  const Ints bits = hn::BitCast(kI32, load_floats(values) + hn::Zero(kF32));
  return bits ^ hn::BitCast(kI32, hn::ShiftRight<1>(hn::BitCast(kU32, hn::BroadcastSignBit(bits))));
}

// A rank that at least `count` values reach, and seldom many more: that of the count-th best among the maxima of twice
// as many groups.
int32_t rank_bound(std::span<const float> values, int count) {
  constexpr ptrdiff_t kMaxGroups = 2048;
  const ptrdiff_t num_groups = round_up(ptrdiff_t{2} * count, kLanes);
  if (num_groups > kMaxGroups || num_groups > std::ssize(values)) return INT32_MIN;

  alignas(kLineBytes) std::array<int32_t, kMaxGroups> maxima;
  std::fill_n(maxima.begin(), num_groups, INT32_MIN);
  for (ptrdiff_t first = 0; first + num_groups <= std::ssize(values); first += num_groups) {
    for (ptrdiff_t i = 0; i < num_groups; i += kLanes) {
      hn::Store(hn::Max(hn::Load(kI32, &maxima[i]), ranks(&values[first + i])), kI32, &maxima[i]);
    }
  }
  if (count == 1) return *std::max_element(maxima.begin(), maxima.begin() + num_groups);
  std::nth_element(maxima.begin(), maxima.begin() + count - 1, maxima.begin() + num_groups, std::greater{});
  return maxima[count - 1];
}

// Calls `visit(key)` for the values that reach the rank, and for a few more.
template <class Visit>
HWY_INLINE void visit_from_rank(std::span<const float> values, int32_t rank, const Visit& visit) {
  int first = 0;
  for (; first + kLanes <= std::ssize(values); first += kLanes) {
    for (uint64_t lanes = hn::BitsFromMask(kI32, ranks(&values[first]) >= hn::Set(kI32, rank)); lanes != 0;
         lanes &= lanes - 1) {
      const int index = first + std::countr_zero(lanes);
      visit(rank_key(values[index], index));
    }
  }
  for (; first < std::ssize(values); ++first) visit(rank_key(values[first], first));
}

std::span<uint64_t> select_best(std::span<const float> values, int count, uint64_t* keys) {
  uint64_t* end = keys;
  visit_from_rank(values, rank_bound(values, count), [&](uint64_t key) { *end++ = key; });
  std::nth_element(keys, keys + count, end, std::greater{});
  return {keys, keys + count};
}

uint64_t score_logits(const SamplingRule& rule, const float* logits, const int32_t* counts, int count, float* scores) {
  for (int first = 0; first < count; first += kLanes) {
    const int size = std::min<int>(kLanes, count - first);
    const Floats values = hn::LoadN(kF32, logits + first, size);
    if (!hn::AllTrue(kF32, hn::IsFinite(values))) return 0;
    hn::StoreN(values, kF32, scores + first, size);
    if (hn::AllTrue(kI32, hn::LoadN(kI32, counts + first, size) == hn::Zero(kI32))) continue;
    for (int i = first; i < first + size; ++i) scores[i] = rule.score(logits[i], counts[i]);
  }

  const std::span<const float> all(scores, count);
  uint64_t best = 0;
  visit_from_rank(all, rank_bound(all, 1), [&](uint64_t key) { best = std::max(best, key); });
  return best;
}

void weigh_scores(const SamplingRule& rule, const float* scores, float best, int count, float* masses) {
  const Floats temperature = splat(rule.temperature);
  const auto mass = [&](Floats score)
                        HWY_ATTR { return exponential((score - splat(best)) / temperature) * splat(0x1p32F); };
  transform(masses, count, mass, scores);
}

}  // namespace
}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace basalt::cpu {

std::span<uint64_t> select_best(std::span<const float> values, int count, uint64_t* keys) {
  HWY_EXPORT(select_best);
  return HWY_DYNAMIC_DISPATCH(select_best)(values, count, keys);
}

uint64_t score_logits(const SamplingRule& rule, const float* logits, const int32_t* counts, int count, float* scores) {
  HWY_EXPORT(score_logits);
  return HWY_DYNAMIC_DISPATCH(score_logits)(rule, logits, counts, count, scores);
}

void weigh_scores(const SamplingRule& rule, const float* scores, float best, int count, float* masses) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(weigh_scores)(rule, scores, best, count, masses);
}

}  // namespace basalt::cpu
#endif
