// The expert layer for a prompt. Routes get slots, sorted by expert, and each expert's slots are cut into tiles. The
// grid has a block for every tile that there could be, so however the routing is skewed, the work is spread evenly.

#include <algorithm>
#include <array>

#include "backends/cuda/prompt/results.cuh"
#include "backends/cuda/reduce.cuh"

namespace basalt::cuda::prompt {
namespace {

struct Grouping {
  const int32_t* experts;
  int num_routes;
  int32_t* slots;
  TokenTile* tiles;
  int max_tiles;
  int capacity;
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
  const Scan tiles = scan_block(ceil_div(count, job.capacity));
  for (int first = 0; first < count; first += job.capacity) {
    job.tiles[tiles.before + first / job.capacity] = {expert, first_slot + first, min(job.capacity, count - first)};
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
  HalfResults routed;  // By slot.
  const int32_t* slots;
  Routes routes;
  HalfResults shared;
  const float* shared_gate;
  Output output;
  int rows;
};

__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ Combination job) {
  take_turn();
  const int token = blockIdx.x;
  const int row = (blockIdx.y * kThreads + threadIdx.x) * 4;
  if (row >= job.rows) return;
  float4 y{};
#pragma unroll 5
  for (int route = token * job.routes.per_token; route < (token + 1) * job.routes.per_token; ++route) {
    y = scale_add(job.routes.weights[route], load_four(job.routed, job.slots[route], row), y);
  }
  if (job.shared.values != nullptr)
    y = scale_add(job.shared_gate != nullptr ? quick_sigmoid(job.shared_gate[token]) : 1,
                  load_four(job.shared, token, row), y);
  write_four(job.output, job.rows, token, row, y);
}

GatedRows multiply_gate_and_up(Queue& queue, const HalfRows& input, const TokenTiles& tiles, const PackedMlp& mlp) {
  const std::array halves = {HalfResults::in_scratch(queue, input, mlp.gate),
                             HalfResults::in_scratch(queue, input, mlp.up)};
  multiply(queue, input, tiles, std::array{Target{mlp.gate}, Target{mlp.up}}, halves);
  return {halves[0], halves[1], mlp.gate.rows};
}

HalfResults multiply_down(Queue& queue, const HalfRows& hidden, const TokenTiles& tiles, const PackedMlp& mlp) {
  const HalfResults results = HalfResults::in_scratch(queue, hidden, mlp.down);
  multiply(queue, hidden, tiles, std::array{Target{mlp.down}}, {&results, 1});
  return results;
}

DenseInput shared_hidden(Queue& queue, int num_tokens, const ExpertLayer& layer) {
  const DenseInput input = DenseInput::of(queue, num_tokens, layer.input);
  return DenseInput::of(queue, num_tokens, multiply_gate_and_up(queue, input.rows, input.tiles, layer.shared));
}

// Fills in `routed` and `slots`.
void run_routed(Queue& queue, int num_tokens, const ExpertLayer& layer, Combination& combination) {
  const PackedMlp& mlp = layer.experts;
  const int num_routes = num_tokens * layer.routes.per_token;
  const int max_groups = std::min(num_routes, layer.num_experts);
  const int num_slots = round_up(num_routes + max_groups * (kSlotAlignment - 1), kSlotAlignment);
  const int capacity = tile_capacity(queue, num_routes / max_groups);
  const int max_tiles = max_groups + (num_routes - max_groups) / capacity;
  const Grouping grouping{layer.routes.experts,
                          num_routes,
                          queue.scratch<int32_t>(num_routes),
                          queue.scratch<TokenTile>(max_tiles),
                          max_tiles,
                          capacity};
  const TokenTiles tiles{capacity, grouping.tiles, max_tiles};
  queue.launch(group_kernel, {1, kMaxExperts}, grouping);

  const HalfRows input = HalfRows::in_scratch(queue, num_slots, layer.input.width);
  convert(queue, layer.input, {.num_rows = num_tokens, .slots = grouping.slots, .copies = layer.routes.per_token},
          input);
  const GatedRows gated = multiply_gate_and_up(queue, input, tiles, mlp);
  const HalfRows hidden = HalfRows::in_scratch(queue, num_slots, gated.width);
  convert(queue, gated, {.num_rows = num_routes, .slots = grouping.slots, .in_place = true}, hidden);
  combination.routed = multiply_down(queue, hidden, tiles, mlp);
  combination.slots = grouping.slots;
}

}  // namespace

void feed_forward(Queue& queue, int num_tokens, const ExpertLayer& layer) {
  const int rows = (layer.experts ? layer.experts : layer.shared).down.rows;
  Combination combination{
      .routes = layer.routes, .shared_gate = layer.shared_gate, .output = layer.output, .rows = rows};
  if (layer.shared) {
    const DenseInput hidden = shared_hidden(queue, num_tokens, layer);
    if (!layer.experts && layer.shared_gate == nullptr)
      return multiply(queue, hidden.rows, hidden.tiles, std::array{Target{layer.shared.down, layer.output}});
    combination.shared = multiply_down(queue, hidden.rows, hidden.tiles, layer.shared);
  }
  if (layer.experts) run_routed(queue, num_tokens, layer, combination);
  queue.launch(combine_kernel, {dim3(num_tokens, ceil_div(rows, 4 * kThreads)), kThreads}, combination);
}

}  // namespace basalt::cuda::prompt
