#include "backends/cuda/route.cuh"

#include "backends/cuda/operations.h"

namespace basalt::cuda {
namespace {

constexpr int kWarps = 4;

struct Routing {
  Route op;
  int num_tokens;
};

__global__ void __launch_bounds__(kWarps* kWarpSize) route_kernel(const Routing job) {
  take_turn();
  const Route& op = job.op;
  const size_t token = blockIdx.x * kWarps + warp_index();
  if (token >= job.num_tokens) return;
  const int count = op.routes.per_token;
  const float* logits = op.logits + token * op.num_experts;
  int32_t* experts = op.routes.experts + token * count;
  choose_experts(logits, op.num_experts, count,
                 &at<uint64_t>(dynamic_shared()) + warp_index() * candidate_room(op.num_experts), experts);
  weigh_experts(logits, count, experts, op.routes.weights + token * count);
}

}  // namespace

void enqueue(Queue& queue, const Step& step, const Route& op) {
  const int shared_bytes = kWarps * candidate_room(op.num_experts) * sizeof(uint64_t);
  queue.launch(route_kernel, {ceil_div(step.num_tokens, kWarps), kWarps * kWarpSize, shared_bytes},
               {op, step.num_tokens});
}

}  // namespace basalt::cuda
