#pragma once

// A window's routes, grouped by expert so that the tokens of a group share one read of its weights. Every block works
// the groups out for itself, which is quicker than waiting for a kernel that does.

#include <algorithm>

#include "backends/cuda/route.cuh"
#include "backends/cuda/window/stream.cuh"

namespace basalt::cuda::window {

// Route r is choice r % per_token of token r / per_token. Sorted by expert, each route gets a *column*.
class Groups {
 public:
  Groups() = default;
  Groups(const ExpertLayer& layer, int num_tokens, BlockPlan& block)
      : logits_(layer.logits),
        routes_(layer.routes),
        per_token_(layer.routes.per_token),
        num_experts_(layer.num_experts),
        num_tokens_(num_tokens),
        num_routes_(num_tokens * layer.routes.per_token),
        offset_(block.take((num_routes_ + num_tokens) * kBytesPerRoute)) {}

  // What routing borrows of the place of the partial sums, of which there are none until it is done.
  int borrowed_bytes() const {
    return logits_ == nullptr ? 0 : std::min(num_tokens_, kHelperWarps) * num_experts_ * sizeof(uint64_t);
  }

  constexpr int num_routes() const { return num_routes_; }
  constexpr int per_token() const { return per_token_.value(); }

  // Of each route.
  BASALT_DEVICE int32_t* experts() const { return &at<int32_t>(dynamic_shared() + offset_); }
  BASALT_DEVICE float* weights() const { return &at<float>(experts() + num_routes_); }
  BASALT_DEVICE uint16_t* columns() const { return &at<uint16_t>(weights() + num_routes_); }
  // Of each column. The tokens of the shared expert's columns follow those of the routes.
  BASALT_DEVICE uint16_t* column_experts() const { return columns() + num_routes_; }
  BASALT_DEVICE uint16_t* starts() const { return column_experts() + num_routes_; }  // Each group's first, and the end.
  BASALT_DEVICE uint8_t* tokens() const { return &at<uint8_t>(starts() + num_routes_ + 1); }

  // The helper warps call this, and get the number of groups. It reads past the L1 cache, so it may run as soon as the
  // kernel that wrote the logits or routes is known to have ended.
  BASALT_DEVICE int build(std::byte* borrowed, bool with_weights) const {
    const int thread = helper_thread();
    if (thread < num_tokens_) tokens()[num_routes_ + thread] = thread;
    if (num_routes_ == 0) {
      sync_helpers();
      return 0;
    }
    find_routes(borrowed, with_weights);
    if (num_tokens_ == 1) {  // Each route is a group, and the first warp has them all.
      __syncwarp();
      if (thread < num_routes_) place(thread, thread);
      if (thread <= num_routes_) starts()[thread] = thread;
      sync_helpers();
      return num_routes_;
    }

    sync_helpers();
#pragma unroll 1
    for (int route = thread; route < num_routes_; route += kHelperWarps * kWarpSize) {
      const int own = experts()[route];
      int earlier = 0;
#pragma unroll 8
      for (int other = 0; other < num_routes_; ++other) earlier += experts()[other] < own + (other < route);
      place(route, earlier);
    }
    sync_helpers();

    int count = 0;
#pragma unroll 1
    for (int first = 0; first <= num_routes_; first += kWarpSize) {
      const int i = first + lane_index();
      const bool begins =
          i == 0 || i == num_routes_ || (i < num_routes_ && column_experts()[i] != column_experts()[i - 1]);
      const uint32_t ballot = __ballot_sync(kAllLanes, begins);
      if (begins && thread < kWarpSize) starts()[count + __popc(ballot & ((1U << lane_index()) - 1))] = i;
      count += __popc(ballot);
    }
    sync_helpers();
    return count - 1;
  }

  // Routes that were worked out here go to their place in global memory too.
  BASALT_DEVICE void publish(int thread, int num_threads) const {
    if (logits_ == nullptr) return;
#pragma unroll 1
    for (int route = thread; route < num_routes_; route += num_threads) {
      routes_.experts[route] = experts()[route];
      routes_.weights[route] = weights()[route];
    }
  }

 private:
  static constexpr int kBytesPerRoute = 16;

  BASALT_DEVICE void place(int route, int column) const {
    columns()[route] = column;
    column_experts()[column] = experts()[route];
    tokens()[column] = route / per_token_;
  }

  BASALT_DEVICE void find_routes(std::byte* borrowed, bool with_weights) const {
    if (logits_ == nullptr) {
#pragma unroll 1
      for (int route = helper_thread(); route < num_routes_; route += kHelperWarps * kWarpSize) {
        experts()[route] = __ldcg(routes_.experts + route);
        if (with_weights) weights()[route] = __ldcg(routes_.weights + route);
      }
      return;
    }
    const int warp = uniform_warp_index() - kMultiplyWarps;
#pragma unroll 1
    for (int token = warp; token < num_tokens_; token += kHelperWarps) {
      const float* logits = logits_ + token * num_experts_;
      int32_t* chosen = experts() + token * per_token();
      choose_experts(logits, num_experts_, per_token(), &at<uint64_t>(borrowed) + warp * num_experts_, chosen);
      if (with_weights) weigh_experts(logits, per_token(), chosen, weights() + token * per_token());
    }
  }

  const float* logits_ = nullptr;  // Without them the routes are given.
  Routes routes_;
  Divisor per_token_;
  int num_experts_ = 0;
  int num_tokens_ = 0;
  int num_routes_ = 0;
  int offset_ = 0;
};

// Arrays have an entry for each kind of expert.
inline constexpr int kRouted = 0;
inline constexpr int kShared = 1;

// A range of columns. The shared expert is one more group, of all the tokens, whose columns count from 0.
struct Group {
  int kind;
  int expert;
  int first;
  int size;

  // A negative `index` is the shared expert.
  BASALT_DEVICE static Group of(const Groups& groups, int index, int num_tokens) {
    if (index < 0) return {kShared, 0, 0, num_tokens};
    const int first = groups.starts()[index];
    return {kRouted, groups.column_experts()[first], first, groups.starts()[index + 1] - first};
  }
};

// The rows that pass from the first kernel of an expert layer to the second, one for each column.
struct Hidden {
  Form forms[2];
  int max_groups;
};

void launch_gate_up(Queue& queue, int num_tokens, const ExpertLayer& layer, const Hidden& hidden);
void launch_down(Queue& queue, int num_tokens, const ExpertLayer& layer, const Hidden& hidden);

}  // namespace basalt::cuda::window
