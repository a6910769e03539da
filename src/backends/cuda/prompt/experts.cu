// The expert layer for a prompt. Routes get slots, sorted by expert, and each expert's slots are cut into tiles. The
// product's blocks take these in turn, so however the routing is skewed, the work is spread evenly.

#include <algorithm>
#include <array>
#include <vector>

#include "backends/cuda/prompt/results.cuh"
#include "backends/cuda/reduce.cuh"

namespace basalt::cuda::prompt {
namespace {

struct Grouping {
  const int32_t* experts;
  int num_tokens;
  int per_token;
  int copies;      // With one more than the routes, each token also goes to the shared expert, in the slot of its own
                   // number.
  int32_t* slots;  // [token][copy]
  TokenTile* tiles;
  int* num_tiles;
  int capacity;
};

// One block, with a thread for each expert. The order within an expert's slots varies, and changes no result.
__global__ void __launch_bounds__(kMaxExperts) group_kernel(const Grouping job) {
  __shared__ int counts[kMaxExperts];
  const int expert = threadIdx.x;
  const int num_routes = job.num_tokens * job.per_token;
  counts[expert] = 0;
  take_turn();
  __syncthreads();
#pragma unroll 8
  for (int route = threadIdx.x; route < num_routes; route += kMaxExperts)
    atomicAdd(&counts[__ldcg(job.experts + route)], 1);
  __syncthreads();

  const int num_shared = job.copies > job.per_token ? job.num_tokens : 0;
  for (int token = threadIdx.x; token < num_shared; token += kMaxExperts) {
    job.slots[token * job.copies + job.per_token] = token;
    if (token % job.capacity == 0)
      job.tiles[token / job.capacity] = {TokenTile::kStandIn, token, min(job.capacity, num_shared - token)};
  }

  const int count = counts[expert];
  const int first_slot = counts[expert] =
      round_up(num_shared, kSlotAlignment) + scan_block(round_up(count, kSlotAlignment)).before;
  const Scan tiles = scan_block(ceil_div(count, job.capacity));
  const int shared_tiles = ceil_div(num_shared, job.capacity);
  TokenTile* tile = job.tiles + shared_tiles + tiles.before;
  for (int first = 0; first < count; first += job.capacity)
    *tile++ = {expert, first_slot + first, min(job.capacity, count - first)};
  if (threadIdx.x == 0) *job.num_tiles = shared_tiles + tiles.total;

  constexpr int kAhead = 8;
  for (int first = threadIdx.x; first < num_routes; first += kAhead * kMaxExperts) {
    int experts[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) experts[i] = job.experts[min(first + i * kMaxExperts, num_routes - 1)];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const unsigned route = first + i * kMaxExperts;
      if (route < num_routes)
        job.slots[route / job.per_token * job.copies + route % job.per_token] = atomicAdd(&counts[experts[i]], 1);
    }
  }
}

constexpr int kThreads = 128;

struct Combination {
  HalfResults routed;  // By slot.
  const int32_t* slots;
  int copies;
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
  for (int i = 0; i < job.routes.per_token; ++i) {
    y = scale_add(job.routes.weights[token * job.routes.per_token + i],
                  load_four(job.routed, job.slots[token * job.copies + i], row), y);
  }
  if (job.shared.values != nullptr)
    y = scale_add(job.shared_gate != nullptr ? quick_sigmoid(job.shared_gate[token]) : 1,
                  load_four(job.shared, token, row), y);
  write_four(job.output, job.rows, token, row, y);
}

// The second half of `targets` are the stand-ins, which count if the tiles have any.
std::vector<HalfResults> multiply_halves(Queue& queue, const HalfRows& input, const TokenTiles& tiles,
                                         std::vector<Target> targets) {
  if (!tiles.has_stand_ins) targets.resize(targets.size() / 2);
  const size_t num_results = targets.size() / (tiles.has_stand_ins ? 2 : 1);
  std::vector<HalfResults> halves;
  for (size_t i = 0; i < targets.size(); ++i)
    halves.push_back(i < num_results ? HalfResults::in_scratch(queue, input, targets[i].matrix)
                                     : halves[i - num_results]);
  multiply(queue, input, tiles, targets, halves);
  return halves;
}

GatedRows multiply_gate_and_up(Queue& queue, const HalfRows& input, const TokenTiles& tiles, const PackedMlp& mlp,
                               const PackedMlp& stand_in = {}) {
  const auto halves = multiply_halves(queue, input, tiles, {{mlp.gate}, {mlp.up}, {stand_in.gate}, {stand_in.up}});
  return {halves[0], halves[1], mlp.gate.rows};
}

HalfResults multiply_down(Queue& queue, const HalfRows& hidden, const TokenTiles& tiles, const PackedMlp& mlp,
                          const PackedMlp& stand_in = {}) {
  return multiply_halves(queue, hidden, tiles, {{mlp.down}, {stand_in.down}})[0];
}

DenseInput shared_hidden(Queue& queue, int num_tokens, const ExpertLayer& layer) {
  const DenseInput input = DenseInput::of(queue, num_tokens, layer.input);
  return DenseInput::of(queue, num_tokens, multiply_gate_and_up(queue, input.rows, input.tiles, layer.shared));
}

// A shared expert as wide as the others is just one more, and needs no kernels of its own. Float weights may leave no
// room for another matrix's codebook.
bool shared_joins_routed(const ExpertLayer& layer) {
  const auto quantized = [](const PackedMlp& mlp) {
    return mlp.gate.quantized && mlp.up.quantized && mlp.down.quantized;
  };
  return layer.shared.gate.rows == layer.experts.gate.rows && quantized(layer.shared) && quantized(layer.experts);
}

// Fills in `routed`, `slots` and `copies`, and `shared` if it joins them.
void run_routed(Queue& queue, int num_tokens, const ExpertLayer& layer, Combination& combination) {
  const bool joined = shared_joins_routed(layer);
  const int copies = layer.routes.per_token + joined;
  const int num_routes = num_tokens * layer.routes.per_token;
  const int max_groups = std::min(num_routes, layer.num_experts);
  const int capacity = tile_capacity(queue, num_routes / max_groups);
  const int num_slots = round_up(num_tokens * copies + (max_groups + joined) * (kSlotAlignment - 1), kSlotAlignment);
  const int max_tiles = max_groups + (num_routes - max_groups) / capacity + joined * ceil_div(num_tokens, capacity);
  const Grouping grouping{layer.routes.experts,
                          num_tokens,
                          layer.routes.per_token,
                          copies,
                          queue.scratch<int32_t>(num_tokens * copies),
                          queue.scratch<TokenTile>(max_tiles),
                          queue.scratch<int>(1),
                          capacity};
  const TokenTiles tiles{capacity, grouping.tiles, grouping.num_tiles, max_tiles, joined};
  queue.launch(group_kernel, {1, kMaxExperts}, grouping);

  const HalfRows input = HalfRows::in_scratch(queue, num_slots, layer.input.width);
  convert(queue, layer.input, {.num_rows = num_tokens, .slots = grouping.slots, .copies = copies}, input);
  const GatedRows gated = multiply_gate_and_up(queue, input, tiles, layer.experts, layer.shared);
  const HalfRows hidden = HalfRows::in_scratch(queue, num_slots, gated.width);
  convert(queue, gated, {.num_rows = num_tokens * copies, .slots = grouping.slots, .in_place = true}, hidden);
  combination.routed = multiply_down(queue, hidden, tiles, layer.experts, layer.shared);
  combination.slots = grouping.slots;
  combination.copies = copies;
  if (joined) combination.shared = combination.routed;
}

}  // namespace

void feed_forward(Queue& queue, int num_tokens, const ExpertLayer& layer) {
  const int rows = (layer.experts ? layer.experts : layer.shared).down.rows;
  Combination combination{
      .routes = layer.routes, .shared_gate = layer.shared_gate, .output = layer.output, .rows = rows};
  if (layer.shared && !shared_joins_routed(layer)) {
    const DenseInput hidden = shared_hidden(queue, num_tokens, layer);
    if (!layer.experts && layer.shared_gate == nullptr)
      return multiply(queue, hidden.rows, hidden.tiles, std::array{Target{layer.shared.down, layer.output}});
    combination.shared = multiply_down(queue, hidden.rows, hidden.tiles, layer.shared);
  }
  if (layer.experts) run_routed(queue, num_tokens, layer, combination);
  queue.launch(combine_kernel, {dim3(num_tokens, ceil_div(rows, 4 * kThreads)), kThreads}, combination);
}

}  // namespace basalt::cuda::prompt
