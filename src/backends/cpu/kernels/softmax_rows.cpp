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
constexpr int kChunkSize = 32;
constexpr int kSums = 4;
constexpr int kQueries = kFloatSums / kSums;

template <class Number>
struct Chunk {
  int size;
  ptrdiff_t width;
  std::array<const Number*, kChunkSize> keys;  // Past the size, the last repeats.
  std::array<const Number*, kChunkSize> values;
};

using Weights = std::array<float, kChunkSize>;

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
  Floats best = splat(gathered.best);
  for (int i = 0; i < size; i += kLanes) best = hn::Max(best, hn::LoadNOr(best, kF32, &scores[i], size - i));
  best = hn::MaxOfLanes(kF32, best);

  Floats total = hn::Zero(kF32);
  for (int i = 0; i < size; i += kLanes) {
    const Floats weights = exponential(hn::LoadN(kF32, &scores[i], size - i) - best);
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
  std::array<Weights, kCount> weights;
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
        const Floats value = load_floats(chunk.values[p] + i + v * kLanes);
        for (int q = 0; q < kCount; ++q) sums[q][v] = hn::MulAdd(value, splat(weights[q][p]), sums[q][v]);
      }
    }
    for (int q = 0; q < kCount; ++q) {
      for (int v = 0; v < kSums; ++v) hn::StoreU(sums[q][v], kF32, out[q].sum + i + v * kLanes);
    }
  }
}

HWY_INLINE Chunk<Half> chunk_in_place(const CachedHead& head, const Visible& visible, int first, int size) {
  Chunk<Half> chunk{size, head.width, {}, {}};
  for (int i = 0; i < kChunkSize; ++i) {
    const int position = visible[first + std::min(i, size - 1)];
    chunk.keys[i] = reinterpret_cast<const Half*>(head.key(position));
    chunk.values[i] = reinterpret_cast<const Half*>(head.value(position));
  }
  return chunk;
}

struct alignas(kLineBytes) WideRows {
  std::array<std::array<float, kMaxHeadWidth + QueryBlock::kPadding>, kChunkSize> keys, values;
};

HWY_INLINE Chunk<float> widened_chunk(const CachedHead& head, const Visible& visible, int first, int size,
                                      WideRows& rows) {
  Chunk<float> chunk{size, head.width, {}, {}};
  for (int i = 0; i < size; ++i) {
    widen_row(head, head.key(visible[first + i]), rows.keys[i].data());
    widen_row(head, head.value(visible[first + i]), rows.values[i].data());
  }
  for (int i = 0; i < kChunkSize; ++i) {
    chunk.keys[i] = rows.keys[std::min(i, size - 1)].data();
    chunk.values[i] = rows.values[std::min(i, size - 1)].data();
  }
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
  for (; begin < end; begin += kChunkSize) {
    const int size = std::min(kChunkSize, end - begin);
    if (head.type == Type::kF16) {
      attend(chunk_in_place(head, visible, begin, size));
    } else {
      WideRows rows;
      attend(widened_chunk(head, visible, begin, size, rows));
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
