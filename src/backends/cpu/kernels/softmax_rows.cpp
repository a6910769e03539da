#include <algorithm>

#include "backends/cpu/kernels/softmax.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/softmax_rows.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/cached_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {
namespace {

// A chunk of positions stays in the cache while the queries take turns, a few at a time. Each of them has kSums sums in
// registers: of as many positions for its scores, and then of as many vectors of its result.
constexpr int kChunkNumbers = 8192;  // Of keys.
constexpr int kMaxChunkSize = kChunkNumbers / 64;
constexpr int kSums = 4;
constexpr int kQueries = kFloatSums / kSums;

template <class Number>
struct Chunk {
  int size;
  ptrdiff_t width;
  ptrdiff_t to_value;                             // From a key.
  std::array<const Number*, kMaxChunkSize> keys;  // Up to a multiple of kSums, the last repeats.

  void pad() { std::fill(keys.data() + size, keys.data() + round_up(size, kSums), keys[size - 1]); }
};

using Weights = std::array<float, kMaxChunkSize + kLanes>;

template <class Tag>
HWY_INLINE hn::Vec128<float> add_blocks(Tag /*tag*/, hn::Vec<Tag> vector) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return vector;
  } else {
    const hn::Half<Tag> half;
    return add_blocks(half, hn::LowerHalf(half, vector) + hn::UpperHalf(half, vector));
  }
}

// The sum of the lanes of each vector.
HWY_INLINE hn::Vec128<float> add_lanes(const std::array<Floats, kSums>& sums) {
  const auto fold = [](Floats a, Floats b)
                        HWY_ATTR { return hn::InterleaveLower(kF32, a, b) + hn::InterleaveUpper(kF32, a, b); };
  return add_blocks(kF32, fold(fold(sums[0], sums[2]), fold(sums[1], sums[3])));
}

template <int kCount, class Number>
HWY_INLINE void score(const Chunk<Number>& chunk, const float* queries, Weights* scores) {
  const ptrdiff_t width = chunk.width;
  for (int first = 0; first < chunk.size; first += kSums) {
    Registers<Floats, kCount, kSums> sums{};
    clear(sums);
    for (ptrdiff_t i = 0; i < width; i += kLanes) {
      HWY_UNROLL(4)
      for (int p = 0; p < kSums; ++p) {
        const Floats key = load_floats(chunk.keys[first + p] + i);
        for (int q = 0; q < kCount; ++q) sums[q][p] = hn::MulAdd(key, load_floats(queries + q * width + i), sums[q][p]);
      }
    }
    for (int q = 0; q < kCount; ++q) hn::StoreU(add_lanes(sums[q]), hn::Full128<float>(), &scores[q][first]);
  }
}

// Turns scores into weights, and returns the factor of what has been gathered before.
HWY_INLINE float weigh(Weights& scores, int size, Gathered& gathered) {
  const int end = round_up(size, kLanes);
  hn::StoreU(splat(-INFINITY), kF32, &scores[size]);
  Floats best = splat(gathered.best);
  for (int i = 0; i < end; i += kLanes) best = hn::Max(best, load_floats(&scores[i]));
  best = hn::MaxOfLanes(kF32, best);

  Floats total = hn::Zero(kF32);
  for (int i = 0; i < end; i += kLanes) {
    const Floats weights = exponential(load_floats(&scores[i]) - best);
    total += hn::IfThenElseZero(hn::FirstN(kF32, size - i), weights);
    hn::StoreU(weights, kF32, &scores[i]);
  }
  const float fade = hn::GetLane(exponential(splat(gathered.best) - best));
  gathered.best = hn::GetLane(best);
  gathered.total = gathered.total * fade + hn::ReduceSum(kF32, total);
  return fade;
}

template <int kCount, class Number>
HWY_NOINLINE HWY_FLATTEN void attend_to_chunk(const Chunk<Number>& chunk, const float* queries, Gathered* out) {
  alignas(kLineBytes) std::array<Weights, kCount> weights;
  std::array<float, kCount> fades;
  score<kCount>(chunk, queries, weights.data());
  HWY_UNROLL(1)
  for (int q = 0; q < kCount; ++q) fades[q] = weigh(weights[q], chunk.size, out[q]);

  for (ptrdiff_t i = 0; i < chunk.width; i += kSums * kLanes) {
    Registers<Floats, kCount, kSums> sums{};
    for (int q = 0; q < kCount; ++q) {
      for (int v = 0; v < kSums; ++v) sums[q][v] = load_floats(out[q].sum + i + v * kLanes) * splat(fades[q]);
    }
    for (int p = 0; p < chunk.size; ++p) {
      HWY_UNROLL(4)
      for (int v = 0; v < kSums; ++v) {
        const Floats value = load_floats(chunk.keys[p] + chunk.to_value + i + v * kLanes);
        for (int q = 0; q < kCount; ++q) sums[q][v] = hn::MulAdd(value, splat(weights[q][p]), sums[q][v]);
      }
    }
    for (int q = 0; q < kCount; ++q) {
      for (int v = 0; v < kSums; ++v) hn::StoreU(sums[q][v], kF32, out[q].sum + i + v * kLanes);
    }
  }
}

HWY_INLINE Chunk<Half> chunk_in_place(const CachedHead& head, const Visible& visible, int first, int size) {
  Chunk<Half> chunk{size, head.width, ptrdiff_t{kPageSize} * head.width, {}};
  for (int i = 0; i < size;) {
    const int position = visible[first + i];
    const auto* key = reinterpret_cast<const Half*>(head.key(position));
    const int run_size = first + i < visible.num_blocked ? 1 << visible.block_bits : kPageSize;
    const int end = std::min(size, i + run_size - (position & (run_size - 1)));
    for (; i < end; ++i, key += head.width) chunk.keys[i] = key;
  }
  chunk.pad();
  return chunk;
}

// [position][key, value], with a line between positions.
using WideRows = std::array<float, 2 * kChunkNumbers + kMaxChunkSize * QueryBlock::kPadding>;

HWY_INLINE Chunk<float> widened_chunk(const CachedHead& head, const Visible& visible, int first, int size,
                                      float* rows) {
  Chunk<float> chunk{size, head.width, head.width, {}};
  for (int i = 0; i < size; ++i, rows += 2 * head.width + QueryBlock::kPadding) {
    widen_row(head, head.key(visible[first + i]), rows);
    widen_row(head, head.value(visible[first + i]), rows + head.width);
    chunk.keys[i] = rows;
  }
  chunk.pad();
  return chunk;
}

void attend_by_rows(const CachedHead& head, const float* queries, int num_queries, const Visible& visible, int begin,
                    int end, Gathered* out) {
  const ptrdiff_t width = head.width;
  for (int q = 0; q < num_queries; ++q) {
    std::fill_n(out[q].sum, width, 0);
    out[q].best = hwy::LowestValue<float>();
    out[q].total = 0;
  }
  const auto attend = [&](const auto& chunk) HWY_ATTR {
    for_groups<kQueries>(0, num_queries, [&]<int kCount>(int first) HWY_ATTR {
      attend_to_chunk<kCount>(chunk, queries + first * width, out + first);
    });
  };
  const int chunk_size = kChunkNumbers / head.width;
  for (; begin < end; begin += chunk_size) {
    const int size = std::min(chunk_size, end - begin);
    if (head.type == Type::kF16) {
      attend(chunk_in_place(head, visible, begin, size));
    } else {
      alignas(kLineBytes) WideRows rows;
      attend(widened_chunk(head, visible, begin, size, rows.data()));
    }
  }
}

void round_to_halves(const float* x, int count, Half* out) {
  for (int i = 0; i < count; i += kLanes) {
    const auto halves = hn::DemoteTo(kNarrow<hwy::float16_t>, load_floats(x + i));
    hn::StoreU(hn::BitCast(kNarrow<uint16_t>, halves), kNarrow<uint16_t>, &out[i].bits);
  }
}

}  // namespace
}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace basalt::cpu {

void attend_by_rows(const CachedHead& head, const float* queries, int num_queries, const Visible& visible, int begin,
                    int end, Gathered* out) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(attend_by_rows)(head, queries, num_queries, visible, begin, end, out);
}

void round_to_halves(const float* x, int count, Half* out) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(round_to_halves)(x, count, out);
}

}  // namespace basalt::cpu
#endif
