// The expert layer for a prompt. Routes get slots, sorted by expert, and each expert's slots are cut into tiles. The
// grid has a block for every tile that there could be, so however the routing is skewed, the work is spread evenly.

#include <algorithm>

#include "backends/cuda/prompt/tiled.h"
#include "backends/cuda/reduce.cuh"
#include "backends/cuda/rows.cuh"

namespace basalt::cuda::prompt {
namespace {

struct Grouping {
  const int32_t* experts;
  int num_routes;
  int32_t* slots;
  TokenTile* tiles;
  int max_tiles;
};

// One block, with a thread for each expert. The order within an expert's slots varies, and changes no result.
__global__ void __launch_bounds__(kMaxExperts) group_kernel(const Grouping job) {
  __shared__ int counts[kMaxExperts];
  const int expert = threadIdx.x;
  counts[expert] = 0;
  take_turn();
  __syncthreads();
#pragma unroll 8
  for (int route = threadIdx.x; route < job.num_routes; route += kMaxExperts)
    atomicAdd(&counts[__ldcg(job.experts + route)], 1);
  __syncthreads();

  const int count = counts[expert];
  const int first_slot = counts[expert] = scan_block(round_up(count, kSlotAlignment)).before;
  const Scan tiles = scan_block(ceil_div(count, kTileTokens));
  for (int first = 0; first < count; first += kTileTokens) {
    job.tiles[tiles.before + first / kTileTokens] = {expert, first_slot + first, min(kTileTokens, count - first)};
  }
  for (int i = tiles.total + threadIdx.x; i < job.max_tiles; i += kMaxExperts) job.tiles[i] = {};

  constexpr int kAhead = 8;
  for (int first = threadIdx.x; first < job.num_routes; first += kAhead * kMaxExperts) {
    int experts[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) experts[i] = job.experts[min(first + i * kMaxExperts, job.num_routes - 1)];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i * kMaxExperts < job.num_routes)
        job.slots[first + i * kMaxExperts] = atomicAdd(&counts[experts[i]], 1);
    }
  }
}

constexpr int kThreads = 128;

struct Combination {
  const float* routed;  // [slot][row]
  const int32_t* slots;
  Routes routes;
  const float* shared;  // [token][row]
  const float* shared_gate;
  Output output;
  int rows;
};

template <class Value>
__global__ void __launch_bounds__(kThreads) combine_kernel(const Combination job) {
  take_turn();
  const size_t token = blockIdx.x;
  const int row = (blockIdx.y * kThreads + threadIdx.x) * (sizeof(Value) / sizeof(float));
  if (row >= job.rows) return;
  Value y{};
#pragma unroll 4
  for (int i = 0; i < job.routes.per_token; ++i) {
    const size_t route = token * job.routes.per_token + i;
    y = scale_add(job.routes.weights[route],
                  at<Value>(job.routed + static_cast<size_t>(job.slots[route]) * job.rows + row), y);
  }
  if (job.shared != nullptr) {
    y = scale_add(job.shared_gate != nullptr ? sigmoid(job.shared_gate[token]) : 1,
                  at<Value>(job.shared + token * job.rows + row), y);
  }
  emit(job.output, job.rows, token, row, y);
}

struct GateAndUp {
  std::array<Target, 2> targets;

  GateAndUp(Queue& queue, const PackedMlp& mlp, size_t num_rows)
      : targets{Target{mlp.gate, {queue.scratch<float>(num_rows * mlp.gate.rows)}},
                Target{mlp.up, {queue.scratch<float>(num_rows * mlp.up.rows)}}} {}

  GatedRows hidden() const { return {targets[0].output.values, targets[1].output.values, targets[0].matrix.rows}; }
};

void run_dense(Queue& queue, int num_tokens, const PlainRows& input, const PackedMlp& mlp, const Output& output) {
  const GateAndUp first(queue, mlp, num_tokens);
  const Target down{mlp.down, output};
  project_rows(queue, num_tokens, input, 1, first.targets);
  project_rows(queue, num_tokens, first.hidden(), 1, {&down, 1});
}

// Fills in `routed` and `slots`.
void run_routed(Queue& queue, int num_tokens, const ExpertLayer& layer, Combination& combination) {
  const PackedMlp& mlp = layer.experts;
  const int num_routes = num_tokens * layer.routes.per_token;
  const int max_groups = std::min(num_routes, layer.num_experts);
  const int num_slots = round_up(num_routes + max_groups * (kSlotAlignment - 1), kSlotAlignment);
  const int max_tiles = max_groups + (num_routes - max_groups) / kTileTokens;
  const Grouping grouping{layer.routes.experts, num_routes, queue.scratch<int32_t>(num_routes),
                          queue.scratch<TokenTile>(max_tiles), max_tiles};
  const TokenTiles tiles{grouping.tiles, max_tiles};
  queue.launch(group_kernel, {1, kMaxExperts}, grouping);

  const HalfRows input = HalfRows::in_scratch(queue, num_slots, layer.input.width);
  const GateAndUp first(queue, mlp, num_slots);
  convert(queue, layer.input, {.num_rows = num_tokens, .slots = grouping.slots, .copies = layer.routes.per_token},
          input);
  multiply(queue, input, tiles, first.targets);

  const HalfRows hidden = HalfRows::in_scratch(queue, num_slots, mlp.down.columns);
  const Target down{mlp.down, {queue.scratch<float>(static_cast<size_t>(num_slots) * mlp.down.rows)}};
  convert(queue, first.hidden(), {.num_rows = num_routes, .slots = grouping.slots, .in_place = true}, hidden);
  multiply(queue, hidden, tiles, {&down, 1});
  combination.routed = down.output.values;
  combination.slots = grouping.slots;
}

}  // namespace

void feed_forward(Queue& queue, int num_tokens, const ExpertLayer& layer) {
  if (!layer.experts && layer.shared_gate == nullptr)
    return run_dense(queue, num_tokens, layer.input, layer.shared, layer.output);

  const int rows = (layer.experts ? layer.experts : layer.shared).down.rows;
  Combination combination{
      .routes = layer.routes, .shared_gate = layer.shared_gate, .output = layer.output, .rows = rows};
  if (layer.experts) run_routed(queue, num_tokens, layer, combination);
  if (layer.shared) {
    const Output shared{queue.scratch<float>(static_cast<size_t>(num_tokens) * rows)};
    run_dense(queue, num_tokens, layer.input, layer.shared, shared);
    combination.shared = shared.values;
  }
  const bool vectors = rows % 4 == 0;
  const Grid grid{dim3(num_tokens, ceil_div(vectors ? rows / 4 : rows, kThreads)), kThreads};
  queue.launch(vectors ? combine_kernel<float4> : combine_kernel<float>, grid, combination);
}

}  // namespace basalt::cuda::prompt
