#pragma once

// A window's routes, grouped by expert so that the tokens of a group share one read of its weights. Every block of
// GateUp works the groups out for itself, which is quicker than waiting for a kernel that does, and the first one
// passes them on to Down.

#include <algorithm>

#include "backends/cuda/route.cuh"
#include "backends/cuda/window/plan.cuh"

namespace basalt::cuda::window {

inline constexpr int kMaxGroupSize = 4;

// Arrays have an entry for each kind of expert.
inline constexpr int kRouted = 0;
inline constexpr int kShared = 1;

// A range of columns. The shared expert's are the tokens.
struct alignas(16) Group {
  int expert;
  int first;
  int size;
  uint32_t tokens;  // A byte for each of the first four columns. The first token stands in for missing ones.
};

// The shared expert's groups. Beside routed ones they are as narrow as those.
struct SharedGroups {
  int count;
  int size;
  int num_tokens;

  static SharedGroups of(const ExpertLayer& layer, int num_tokens) {
    const int size = layer.experts ? std::min(num_tokens, kMaxGroupSize) : num_tokens;
    return {layer.shared ? ceil_div(num_tokens, size) : 0, size, num_tokens};
  }

  BASALT_DEVICE Group group(int index) const {
    const int first = index * size;
    return {0, first, min(size, num_tokens - first), first * 0x01010101U + 0x03020100};
  }
};

// The groups in a block's shared memory. Route r is choice r % per_token of token r / per_token, and sorted by expert
// each route gets a *column*.
struct GroupTable {
  int num_routes = 0;
  int offset = 0;
  std::byte* global = nullptr;

  constexpr int size_bytes() const { return round_up(16 + num_routes * (sizeof(Group) + sizeof(int)), 16); }

  BASALT_DEVICE int& count() const { return at<int>(dynamic_shared() + offset); }
  BASALT_DEVICE Group* groups() const { return &at<Group>(dynamic_shared() + offset + 16); }
  BASALT_DEVICE int* columns() const { return &at<int>(groups() + num_routes); }  // Of each route.
};

// The finishing warps' work of filling a table.
class Router {
 public:
  Router() = default;
  Router(const ExpertLayer& layer, int num_tokens, BlockPlan& block)
      : logits_(layer.logits),
        routes_(layer.routes),
        per_token_(layer.routes.per_token),
        num_experts_(layer.num_experts),
        num_tokens_(num_tokens),
        offset_(block.take(num_tokens * layer.routes.per_token * 2 * sizeof(int))),
        candidates_offset_(block.take(logits_ == nullptr ? 0
                                                         : std::min(num_tokens, kFinishWarps) *
                                                               candidate_room(num_experts_) * sizeof(uint64_t))) {}

  BASALT_DEVICE void fill(const GroupTable& table) const {
    find_routes(table.num_routes);
    if (num_tokens_ > 1) return sort(table);
    __syncwarp();
    const int route = finishing_thread();
    if (route == 0) table.count() = table.num_routes;
    if (route >= table.num_routes) return;
    table.groups()[route] = {experts()[route], route, 1, 0};
    table.columns()[route] = route;
  }

  // Routes that were worked out here go to global memory, with their weights.
  BASALT_DEVICE void publish() const {
    if (logits_ == nullptr) return;
#pragma unroll 1
    for (int token = finishing_thread() / kWarpSize; token < num_tokens_; token += kFinishWarps) {
      const int first = token * per_token_.value();
      if (lane_index() < per_token_.value()) routes_.experts[first + lane_index()] = experts()[first + lane_index()];
      weigh_experts(logits_ + token * num_experts_, per_token_.value(), experts() + first, routes_.weights + first);
    }
  }

 private:
  BASALT_DEVICE int32_t* experts() const { return &at<int32_t>(dynamic_shared() + offset_); }  // Of each route.
  BASALT_DEVICE static void sync() { NamedBarrier{2, kFinishThreads}.sync(); }

  BASALT_DEVICE void find_routes(int num_routes) const {
    if (logits_ == nullptr) {
#pragma unroll 1
      for (int route = finishing_thread(); route < num_routes; route += kFinishThreads)
        experts()[route] = __ldcg(routes_.experts + route);
      return;
    }
    const int warp = uniform_warp_index() - kMultiplyWarps;
    uint64_t* candidates = &at<uint64_t>(dynamic_shared() + candidates_offset_) + warp * candidate_room(num_experts_);
#pragma unroll 1
    for (int token = warp; token < num_tokens_; token += kFinishWarps) {
      choose_experts(logits_ + token * num_experts_, num_experts_, per_token_.value(), candidates,
                     experts() + token * per_token_.value());
    }
  }

  BASALT_DEVICE void sort(const GroupTable& table) const {
    struct Column {
      uint16_t expert;
      uint8_t token;
      bool begins_group;
    };
    const int num_routes = table.num_routes;
    Column* sorted = &at<Column>(experts() + num_routes);
    sync();
    // Two lanes count the routes that come before one, and those with a lower expert.
#pragma unroll 1
    for (int first = 0; first < num_routes; first += kFinishThreads / 2) {
      const int route = first + finishing_thread() / 2;
      const int own = experts()[min(route, num_routes - 1)];
      uint32_t before = 0;
      uint32_t lower = 0;
#pragma unroll 5
      for (int other = lane_index() % 2; other < num_routes; other += 2) {
        const uint32_t difference = experts()[other] - own;
        lower += difference >> 31;
        before += (difference + ((other - route) >> 31)) >> 31;
      }
      before = reduce_lanes<2>(before, Sum{});
      lower = reduce_lanes<2>(lower, Sum{});
      if (lane_index() % 2 != 0 || route >= num_routes) continue;
      table.columns()[route] = before;
      sorted[before] = {static_cast<uint16_t>(own), static_cast<uint8_t>(route / per_token_),
                        (before - lower) % kMaxGroupSize == 0};
    }
    sync();
    if (finishing_thread() >= kWarpSize) return;

    int count = 0;
#pragma unroll 1
    for (int first = 0; first < num_routes; first += kWarpSize) {
      const int column = first + lane_index();
      const Column own = sorted[min(column, num_routes - 1)];
      Group group{own.expert, column, 1, own.token * 0x01010101U};
#pragma unroll
      for (int i = 1; i < kMaxGroupSize; ++i) {
        const Column next = sorted[min(column + i, num_routes - 1)];
        if (group.size < i || column + i >= num_routes || next.begins_group) continue;
        group.tokens += (next.token - own.token) << 8 * i;
        ++group.size;
      }
      const bool begins = column < num_routes && own.begins_group;
      const uint32_t ballot = __ballot_sync(kAllLanes, begins);
      if (begins) table.groups()[count + __popc(ballot & ((1U << lane_index()) - 1))] = group;
      count += __popc(ballot);
    }
    if (lane_index() == 0) table.count() = count;
  }

  const float* logits_ = nullptr;  // Without them the routes are given.
  Routes routes_;
  Divisor per_token_;
  int num_experts_ = 0;
  int num_tokens_ = 0;
  int offset_ = 0;
  int candidates_offset_ = 0;
};

}  // namespace basalt::cuda::window
