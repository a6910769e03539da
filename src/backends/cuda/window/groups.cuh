#pragma once

// A window's routes, grouped by expert so that the tokens of a group share one read of its weights. Every block works
// the groups out for itself, which is quicker than waiting for a kernel that does.

#include <algorithm>

#include "backends/cuda/route.cuh"
#include "backends/cuda/window/plan.cuh"

namespace basalt::cuda::window {

// Route r is choice r % per_token of token r / per_token.
struct GroupsPlan {
  const float* logits = nullptr;  // Without them the routes are given.
  Routes routes;
  Divisor per_token;
  int num_experts = 0;
  int num_tokens = 0;
  int num_routes = 0;
  int offset = 0;
  int routing_warps = 0;

  static constexpr int kBytesPerRoute = sizeof(int32_t) + sizeof(float) + 2 * sizeof(uint16_t);

  static GroupsPlan of(const ExpertLayer& layer, int num_tokens, BlockPlan& block) {
    constexpr int kCandidateBytes = 32 << 10;
    GroupsPlan plan{layer.logits,      layer.routes, Divisor(layer.routes.per_token),
                    layer.num_experts, num_tokens,   num_tokens * layer.routes.per_token};
    plan.offset = block.take((plan.num_routes + num_tokens) * kBytesPerRoute);
    if (layer.logits != nullptr) {
      plan.routing_warps =
          std::min<int>({num_tokens, block.num_threads() / kWarpSize, kCandidateBytes / (layer.num_experts * 8)});
    }
    return plan;
  }

  // What routing borrows of the ring, which has nothing to hold until the routes are known.
  int borrowed_bytes() const { return routing_warps * num_experts * sizeof(uint64_t); }
};

class Groups {
 public:
  BASALT_DEVICE explicit Groups(const GroupsPlan& plan) : plan_(plan) {}

  BASALT_DEVICE int32_t* experts() const { return &at<int32_t>(dynamic_shared() + plan_.offset); }  // Of each route.
  // Of each route, and then room for one more for each token.
  BASALT_DEVICE float* weights() const { return &at<float>(experts() + plan_.num_routes); }
  // The routes, sorted by expert. Group i is order()[starts()[i]] up to order()[starts()[i + 1]].
  BASALT_DEVICE uint16_t* order() const { return &at<uint16_t>(weights() + plan_.num_routes + plan_.num_tokens); }
  BASALT_DEVICE uint16_t* starts() const { return order() + plan_.num_routes; }

  // The whole block calls this, and gets the number of groups. It reads past the L1 cache, so it may run as soon as the
  // kernel that wrote the logits or routes is known to have ended.
  BASALT_DEVICE int build(std::byte* borrowed, bool with_weights) const {
    const int num_routes = plan_.num_routes;
    if (num_routes == 0) return 0;
    find_routes(borrowed, with_weights);
    if (plan_.num_tokens == 1) {  // Each route is a group.
      if (threadIdx.x < num_routes) order()[threadIdx.x] = threadIdx.x;
      if (threadIdx.x <= num_routes) starts()[threadIdx.x] = threadIdx.x;
      __syncthreads();
      return num_routes;
    }

    __syncthreads();
    for (int route = warp_index(); route < num_routes; route += num_warps()) {
      const int own = experts()[route] * num_routes + route;
      int earlier = 0;
      for (int other = lane_index(); other < num_routes; other += kWarpSize)
        earlier += experts()[other] * num_routes + other < own;
      earlier = __reduce_add_sync(kAllLanes, earlier);
      if (lane_index() == 0) order()[earlier] = route;
    }
    __syncthreads();

    int count = 0;
    for (int first = 0; first <= num_routes; first += kWarpSize) {
      const int i = first + lane_index();
      const bool begins =
          i == 0 || i == num_routes || (i < num_routes && experts()[order()[i]] != experts()[order()[i - 1]]);
      const uint32_t ballot = __ballot_sync(kAllLanes, begins);
      if (begins && warp_index() == 0) starts()[count + __popc(ballot & ((1U << lane_index()) - 1))] = i;
      count += __popc(ballot);
    }
    __syncthreads();
    return count - 1;
  }

 private:
  BASALT_DEVICE void find_routes(std::byte* borrowed, bool with_weights) const {
    if (plan_.logits == nullptr) {
      for (int route = threadIdx.x; route < plan_.num_routes; route += blockDim.x) {
        experts()[route] = __ldcg(plan_.routes.experts + route);
        if (with_weights) weights()[route] = __ldcg(plan_.routes.weights + route);
      }
    } else if (warp_index() < plan_.routing_warps) {
      const int count = plan_.routes.per_token;
      for (int token = warp_index(); token < plan_.num_tokens; token += plan_.routing_warps) {
        const float* logits = plan_.logits + token * plan_.num_experts;
        choose_experts(logits, plan_.num_experts, count, &at<uint64_t>(borrowed) + warp_index() * plan_.num_experts,
                       experts() + token * count);
        if (with_weights) weigh_experts(logits, count, experts() + token * count, weights() + token * count);
      }
      fence_bulk_copies();
    }
  }

  const GroupsPlan& plan_;
};

}  // namespace basalt::cuda::window
