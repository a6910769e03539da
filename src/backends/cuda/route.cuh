#pragma once

#include "backends/cuda/reduce.cuh"
#include "ops/feed_forward.h"
#include "ops/sample.h"

namespace basalt::cuda {

inline constexpr int kRankBatch = 8;

// The keys that a warp needs room for in shared memory.
constexpr int candidate_room(int num_experts) { return round_up(num_experts, kRankBatch) + kRankBatch; }

// One warp routes one token. `experts` may be in shared or global memory.
//
// Taking the best expert `count` times over would be a long chain. Instead, the count-th best of the lanes' own best
// logits bounds the choice from below, which leaves a dozen candidates that can all be ranked at once.
template <int kPerLane>
BASALT_DEVICE void choose_experts(const float* logits, int num_experts, int count, uint64_t* candidates,
                                  int32_t* experts) {
  const int lane = lane_index();
  const int num_own = (num_experts + kWarpSize - 1 - lane) / kWarpSize;
  float own[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) own[i] = i < num_own ? logits[i * kWarpSize + lane] : -INFINITY;
  float bests[2] = {-INFINITY, -INFINITY};
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) bests[i % 2] = fmaxf(bests[i % 2], own[i]);
  const float best = fmaxf(bests[0], bests[1]);

  float as_good[2] = {};
#pragma unroll
  for (int other = 0; other < kWarpSize; ++other)
    as_good[other % 2] += is_at_least(__shfl_sync(kAllLanes, best, other), best);
  const uint32_t best_key = rank_key(best, 0) >> 32;
  const float bound =
      rank_value(uint64_t{__reduce_max_sync(kAllLanes, as_good[0] + as_good[1] >= count ? best_key : 0)} << 32);

  uint32_t pending = 0;  // A bit for each of the lane's candidates. NaN is one.
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) pending |= own[i] < bound ? 0 : 1U << i;
  pending &= (uint64_t{1} << num_own) - 1;
  int total = 0;
#pragma unroll 1
  for (uint32_t lanes; (lanes = __ballot_sync(kAllLanes, pending != 0)) != 0; total += __popc(lanes)) {
    const int expert = (__ffs(pending) - 1) * kWarpSize + lane;
    if (pending != 0) candidates[total + __popc(lanes & ((1U << lane) - 1))] = rank_key(logits[expert], expert);
    pending &= pending - 1;
  }
  if (lane < kRankBatch) candidates[total + lane] = 0;
  __syncwarp();

#pragma unroll 1
  for (int i = lane; i < total; i += kWarpSize) {
    const uint64_t key = candidates[i];
    int rank = 0;
#pragma unroll 1
    for (int first = 0; first < total; first += kRankBatch) {
#pragma unroll
      for (int j = 0; j < kRankBatch; ++j) rank += candidates[first + j] > key;
    }
    if (rank < count) experts[rank] = rank_index(key);
  }
  __syncwarp();
}

BASALT_DEVICE void choose_experts(const float* logits, int num_experts, int count, uint64_t* candidates,
                                  int32_t* experts) {
  if (num_experts <= 8 * kWarpSize) {
    choose_experts<8>(logits, num_experts, count, candidates, experts);
  } else if (num_experts <= 16 * kWarpSize) {
    choose_experts<16>(logits, num_experts, count, candidates, experts);
  } else {
    choose_experts<kMaxExperts / kWarpSize>(logits, num_experts, count, candidates, experts);
  }
}

// The same warp then weighs them.
BASALT_DEVICE void weigh_experts(const float* logits, int count, const int32_t* experts, float* weights) {
  const float logit = logits[experts[min(lane_index(), count - 1)]];
  const float weight = exponential(logit - __shfl_sync(kAllLanes, logit, 0));
  float total = 0;
  for (int i = 0; i < count; ++i) total += __shfl_sync(kAllLanes, weight, i);
  if (lane_index() < count) weights[lane_index()] = weight / total;
}

}  // namespace basalt::cuda
