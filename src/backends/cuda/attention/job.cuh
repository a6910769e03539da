#pragma once

// What the kernels of attention share.
//
// The rows of their products are the query heads of one KV head, [token][head of the group]. The positions may be split
// between blocks, whose results are then joined.

#include <algorithm>

#include "backends/cuda/attention/cache.cuh"
#include "backends/cuda/operations.h"
#include "backends/cuda/rows.cuh"

namespace basalt::cuda::attention {

inline constexpr float kNoScore = -1e30F;  // Finite, so that the difference of two is.

// Scores are kept as exponents of 2.
template <int kWidth>
inline constexpr float kScoreScale = Exponential::kLog2E * (kWidth == 256  ? 0.0625F
                                                            : kWidth == 64 ? 0.125F
                                                                           : 0.0883883476F);

// Four values of what a head has gathered from some positions, with weights 2^(score - best).
struct Gathered {
  float4 sum = {};
  float best = kNoScore;
  float total = 0;  // Of the weights.
};

// Joins `part(0)` to `part(count - 1)`. Parts that have gathered nothing change no bit.
template <class GetPart>
BASALT_DEVICE Gathered join(int count, GetPart part) {
  constexpr int kBatch = 8;
  Gathered all;
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    Gathered parts[kBatch];
    float best = all.best;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < count) parts[i] = part(first + i);
    }
#pragma unroll
    for (const Gathered& one : parts) best = fmaxf(best, one.best);
    const float fade = quick_exp2(all.best - best);
    all = {scale(fade, all.sum), best, fade * all.total};
#pragma unroll
    for (const Gathered& one : parts) {
      const float weight = quick_exp2(one.best - best);
      all = {scale_add(weight, one.sum, all.sum), best, fmaf(weight, one.total, all.total)};
    }
  }
  return all;
}

struct RowRange {
  int first;
  int end;
};

// A gate's logits. Without one, they let all pass.
BASALT_DEVICE float4 load_gate(const float* gate) {
  return gate != nullptr ? at<float4>(gate) : float4{INFINITY, INFINITY, INFINITY, INFINITY};
}

BASALT_DEVICE void write_out(float* out, const Gathered& all, float4 gate) {
  const float total = all.total;
  at<float4>(out) =
      map([=](float x, float logit) { return __fdividef(x, total) * quick_sigmoid(logit); }, all.sum, gate);
}

// A head as its projection leaves it, and what is to be done to it.
struct Source {
  const float* raw;
  Norm norm = {};
  Rope rope = {};

  template <int kWidth>
  BASALT_DEVICE Head<kWidth> prepared(int position) const {
    return Head<kWidth>::prepared(raw, norm, rope, position);
  }
};

// A `head` counts through the tokens of the step.
struct Job {
  Attend op;
  Step step;
  int group = op.num_heads / op.num_kv_heads;

  int max_splits = 1;
  int least_span = 1;        // So many positions are worth a split.
  float* sums = nullptr;     // [head][split][head_width]
  float2* totals = nullptr;  // [head][split]: the best score and the total.

  void reserve_splits(Queue& queue) {
    const size_t num_parts = static_cast<size_t>(step.num_tokens) * op.num_heads * max_splits;
    sums = queue.scratch<float>(num_parts * op.head_width);
    totals = queue.scratch<float2>(num_parts);
  }

  int max_visible() const {
    const int selected = (op.selection.budget + 1) * op.selection.block_size - 1;
    return op.selection.blocks == nullptr ? op.pages.capacity() : std::min(op.pages.capacity(), selected);
  }

  // The rows in runs of up to `size`. Tokens that have positions of their own share no run.
  int num_runs(int size, bool by_token) const {
    return by_token ? step.num_tokens * ceil_div(group, size) : ceil_div(step.num_tokens * group, size);
  }
  BASALT_DEVICE RowRange run(int index, int size, bool by_token) const {
    if (!by_token) return {index * size, min((index + 1) * size, step.num_tokens * group)};
    const int token = index / ceil_div(group, size);
    const int first = token * group + index % ceil_div(group, size) * size;
    return {first, min(first + size, (token + 1) * group)};
  }

  BASALT_DEVICE int num_splits(int num_positions) const { return min(max_splits, ceil_div(num_positions, least_span)); }

  BASALT_DEVICE size_t head_of(int kv_head, int row) const {
    return static_cast<size_t>(row / group) * op.num_heads + kv_head * group + row % group;
  }
  BASALT_DEVICE const float* raw_query(size_t head) const {
    return op.queries + head * (op.gated ? 2 : 1) * op.head_width;
  }

  BASALT_DEVICE Source query_source(size_t head) const { return {raw_query(head), op.query_norm, op.rope}; }
  BASALT_DEVICE Source source(Part part, size_t token, int kv_head) const {
    const size_t first = (token * op.num_kv_heads + kv_head) * op.head_width;
    return part == Part::kKey ? Source{op.keys + first, op.key_norm, op.rope} : Source{op.values + first};
  }

  // Half a warp appends one of the step's keys and values, [token][KV head][key, value].
  template <int kWidth>
  BASALT_DEVICE void append(int item, Type cache_type) const {
    const int token = item / 2 / op.num_kv_heads;
    const int kv_head = item / 2 % op.num_kv_heads;
    const auto part = static_cast<Part>(item % 2);
    const int position = *step.position + token;
    const Cache<kWidth> cache(op, kv_head, cache_type);
    cache.store(source(part, token, kv_head).template prepared<kWidth>(position), part, cache.row_of(position));
  }
  BASALT_PORTABLE int num_appended() const { return step.num_tokens * op.num_kv_heads * 2; }

  // Null without a gate.
  BASALT_DEVICE const float* gate(size_t head, int column) const {
    return op.gated ? raw_query(head) + op.head_width + column : nullptr;
  }
  BASALT_DEVICE float* out(size_t head, int column) const { return op.out + head * op.head_width + column; }

  BASALT_DEVICE void store_sum(size_t head, int split, int column, float4 sum) const {
    at<float4>(sums + (head * max_splits + split) * op.head_width + column) = sum;
  }
  BASALT_DEVICE void store_total(size_t head, int split, float best, float total) const {
    totals[head * max_splits + split] = {best, total};
  }
  BASALT_DEVICE Gathered join_splits(size_t head, int column, int count) const {
    return join(count, [&](int split) -> Gathered {
      const size_t part = head * max_splits + split;
      const float2 total = __ldcg(totals + part);
      return {__ldcg(&at<float4>(sums + part * op.head_width + column)), total.x, total.y};
    });
  }
};

// A lane's four sums of mma_half become four columns of one row: the upper row in even lanes, the lower in odd ones.
BASALT_DEVICE float4 trade_for_quad(const float (&sums)[4]) {
  const bool odd = lane_index() % 2 != 0;
  const float a = __shfl_xor_sync(kAllLanes, odd ? sums[0] : sums[2], 1);
  const float b = __shfl_xor_sync(kAllLanes, odd ? sums[1] : sums[3], 1);
  return odd ? float4{a, b, sums[2], sums[3]} : float4{sums[0], sums[1], a, b};
}
BASALT_DEVICE int quad_row() { return lane_index() / 4 + lane_index() % 2 * 8; }
BASALT_DEVICE int quad_column() { return lane_index() % 4 / 2 * 4; }

// Calls `body.template operator()<head_width>()`.
template <class Body>
void with_head_width(const Attend& op, Body body) {
  if (op.head_width == 256) return body.template operator()<256>();
  if (op.head_width == 128) return body.template operator()<128>();
  body.template operator()<64>();
}

// Joins the splits that earlier kernels have stored, and writes the output.
void join_splits(Queue& queue, const Job& job);

}  // namespace basalt::cuda::attention
