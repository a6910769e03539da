#pragma once

#include "backends/cuda/reduce.cuh"
#include "ops/feed_forward.h"
#include "ops/sample.h"

namespace basalt::cuda {

// One warp routes one token. `candidates` is shared memory for `num_experts` keys; `experts` may be shared or global.
//
// Taking the best expert `count` times over would be a long chain. Instead, the count-th best of the lanes' own best
// logits bounds the choice from below, which leaves a dozen candidates that can all be ranked at once.
template <int kPerLane>
BASALT_DEVICE void choose_experts(const float* logits, int num_experts, int count, uint64_t* candidates,
                                  int32_t* experts) {
  const int lane = lane_index();
  uint32_t keys[kPerLane];
  uint32_t best = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarpSize + lane;
    keys[i] = expert < num_experts ? rank_key(__ldcg(logits + expert), 0) >> 32 : 0;
    best = max(best, keys[i]);
  }

  uint32_t bound = 0;
  for (int i = 0; i < count; ++i) {
    bound = __reduce_max_sync(kAllLanes, best);
    if (best == bound) best = 0;
  }

  const auto is_candidate = [&](int i) { return keys[i] >= bound && i * kWarpSize + lane < num_experts; };
  int own = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) own += is_candidate(i);
  Scan places = scan_warp(own);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (is_candidate(i))
      candidates[places.before++] = uint64_t{keys[i]} << 32 | ~static_cast<uint32_t>(i * kWarpSize + lane);
  }
  __syncwarp();

  for (int i = lane; i < places.total; i += kWarpSize) {
    const uint64_t key = candidates[i];
    int rank = 0;
#pragma unroll 4
    for (int j = 0; j < places.total; ++j) rank += candidates[j] > key;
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
  const float logit = __ldcg(logits + experts[min(lane_index(), count - 1)]);
  const float weight = exponential(logit - __shfl_sync(kAllLanes, logit, 0));
  float total = 0;
  for (int i = 0; i < count; ++i) total += __shfl_sync(kAllLanes, weight, i);
  if (lane_index() < count) weights[lane_index()] = weight / total;
}

}  // namespace basalt::cuda
