// The expert layer for a window, in two kernels: routing, gate, up and the activation; then down and the weighted sum.
// The shared expert is one more group, of all the tokens.

#include <algorithm>

#include "backends/cuda/window/groups.cuh"
#include "backends/cuda/window/stream.cuh"

namespace basalt::cuda::window {
namespace {

// Arrays have an entry for each kind of expert.
constexpr int kRouted = 0;
constexpr int kShared = 1;

// The columns of an item: a range of Groups::order, or the tokens.
struct Group {
  int expert;
  int first;
  int size;

  BASALT_DEVICE static Group of(const Groups& groups, int kind, int index, int num_tokens) {
    if (kind == kShared) return {0, 0, num_tokens};
    const int first = groups.starts()[index];
    return {groups.experts()[groups.order()[first]], first, groups.starts()[index + 1] - first};
  }

  BASALT_DEVICE Item apply(Item item, int operand) const {
    item.work.assign(operand, first, size);
    return item;
  }
};

struct GateUp {
  PlainRows rows;
  GroupsPlan groups;
  Operand operands[4];  // Gate and up of each kind, all cut into items alike.
  Divisor units[2];     // In an expert's hidden row, padding included.
  PreparedLayout hidden_layouts[2];
  std::byte* hidden[2];  // A row for each route, or for each token.
  Divisor items_per_task;
  Divisor num_blocks;
  InputPlan input;
  RingPlan ring;
};

// A task is one unit of a group's hidden rows, so that it can quantize them: two tiles of gate and two of up.
struct GateUpJob {
  static constexpr int kTiles = 4;

  const GateUp& layer;
  Groups groups;
  const Divisor& items_per_task;
  int num_tasks = 0;
  const std::byte* prepared = nullptr;

  struct Task {
    int kind;
    int unit;
    Group group;
  };

  BASALT_DEVICE void share_out(int num_groups) {
    const int total = layer.units[kShared].value() + num_groups * layer.units[kRouted].value();
    num_tasks = (total + static_cast<int>(gridDim.x - 1 - blockIdx.x)) / layer.num_blocks;
  }

  BASALT_DEVICE Task task(int index) const {
    const int number = blockIdx.x + index * gridDim.x;
    const int routed = number - layer.units[kShared].value();
    const int kind = routed < 0 ? kShared : kRouted;
    return {kind, routed < 0 ? number : routed % layer.units[kRouted],
            Group::of(groups, kind, routed / layer.units[kRouted], layer.groups.num_tokens)};
  }

  BASALT_DEVICE Item item(int task_index, int index) const {
    const Task own = task(task_index);
    const Divisor& items_per_tile = layer.operands[2 * own.kind].items_per_tile;
    const int tile = index / items_per_tile;
    const Operand& operand = layer.operands[2 * own.kind + tile / 2];
    const std::byte* weights =
        operand.matrix.tile(min(2 * own.unit + tile % 2, operand.matrix.num_tiles() - 1), own.group.expert);
    return own.group.apply(Item::of(operand, weights, index % items_per_tile, tile * operand.num_partials),
                           2 * own.kind + tile / 2);
  }

  BASALT_DEVICE const Operand& operand(const Work& work) const { return layer.operands[work.operand()]; }
  BASALT_DEVICE const std::byte* input(const Work& /*work*/) const { return prepared; }
  BASALT_DEVICE Column column(const Work& work, int index) const {
    const int token =
        work.operand() / 2 == kShared ? index : groups.order()[work.first_column() + index] / layer.groups.per_token;
    return {token, index * kTiles * operand(work).num_partials};
  }

  // A warp finishes a unit for one column, a row in each lane.
  BASALT_DEVICE void finish(int first_task, int count, const float* partials) const {
    const int lane = lane_index();
#pragma unroll 1
    for (int i = warp_index(); i < count * layer.groups.num_tokens; i += num_warps()) {
      const Task own = task(first_task + i / layer.input.num_tokens);
      const int column = i % layer.input.num_tokens;
      if (column >= own.group.size) continue;
      const int row = own.kind == kShared ? column : groups.order()[own.group.first + column];
      const float factor =
          layer.input.layout.factor(prepared, own.kind == kShared ? row : row / layer.groups.per_token, layer.rows);
      const Operand& gate = layer.operands[2 * own.kind];
      const float* sums = partials + (i * kTiles + lane / kTileRows) * gate.num_partials * kTileRows + lane % kTileRows;
      float hidden = silu(add_partials(sums, gate) * factor) *
                     (add_partials(sums + 2 * gate.num_partials * kTileRows, gate) * factor);
      if (own.unit * kUnitSize >= gate.matrix.rows) hidden = 0;

      const Octet octet = Octet::from([&](int j) { return __shfl_sync(kAllLanes, hidden, lane % 4 * 8 + j); });
      layer.hidden_layouts[own.kind].store(layer.hidden[own.kind], row, own.unit * kUnitSize + lane % 4 * 8, octet,
                                           lane < 4);
    }
  }
};

template <int kRows>
__global__ void __launch_bounds__(kMaxThreads, 2) gate_up_kernel(const __grid_constant__ GateUp layer) {
  GateUpJob job{layer, Groups(layer.groups), layer.items_per_task};
  Stream<kRows> stream(layer.ring);
  const bool routed = layer.groups.num_routes > 0;
  const auto start = [&](int num_groups) {
    job.share_out(num_groups);
    stream.fill(job);
  };
  if (!routed) {
    start(0);
  }
#pragma unroll 1
  for (const Operand& operand : layer.operands) stage_grid(operand);
  job.prepared = acquire_input(layer.input, layer.rows, {0, 0, layer.input.layout.num_segments}, [&] {
    if (!routed) return;
    start(job.groups.build(dynamic_shared() + layer.ring.offset, false));
  });
  stream.run(job);
}

struct Down {
  GroupsPlan groups;
  Operand operands[2];
  InputPlan inputs[2];
  const float* shared_gate;
  Output output;
  int rows;
  int tasks_per_block;
  RingPlan ring;
};

// A task is a tile of the output, from every group. Its partial sums are those of each route, then of each token.
struct DownJob {
  const Down& layer;
  Groups groups;
  int first_tile;
  int num_tasks;
  Divisor items_per_task;
  const std::byte* routed_input = nullptr;
  const std::byte* shared_input = nullptr;

  BASALT_DEVICE int first_shared_partial() const {
    return layer.groups.num_routes * layer.operands[kRouted].num_partials;
  }

  BASALT_DEVICE Item item(int task, int index) const {
    const Divisor& per_group = layer.operands[kRouted].items_per_tile;
    const int routed = index - layer.operands[kShared].items_per_tile.value();
    const int kind = routed < 0 ? kShared : kRouted;
    const Group group = Group::of(groups, kind, routed / per_group, layer.groups.num_tokens);
    const Operand& operand = layer.operands[kind];
    const std::byte* weights = operand.matrix.tile(first_tile + task, group.expert);
    return group.apply(
        Item::of(operand, weights, routed < 0 ? index : routed % per_group, routed < 0 ? first_shared_partial() : 0),
        kind);
  }

  BASALT_DEVICE const Operand& operand(const Work& work) const { return layer.operands[work.operand()]; }
  BASALT_DEVICE const std::byte* input(const Work& work) const {
    return work.operand() == kShared ? shared_input : routed_input;
  }
  BASALT_DEVICE Column column(const Work& work, int index) const {
    const int row = work.operand() == kShared ? index : groups.order()[work.first_column() + index];
    return {row, row * operand(work).num_partials};
  }

  BASALT_DEVICE void finish(int first_task, int count, const float* partials) const {
    const int per_token = layer.groups.routes.per_token;
    const Divisor& num_tokens = layer.inputs[kRouted].num_tokens;
    const Operand& routed = layer.operands[kRouted];
    const Operand& shared = layer.operands[kShared];
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < count * num_tokens.value() * kTileRows; i += blockDim.x) {
      const int task = static_cast<int>(i / kTileRows) / num_tokens;
      const int token = static_cast<int>(i / kTileRows) % num_tokens;
      const float* sums = partials + task * layer.ring.partials_per_task * kTileRows + i % kTileRows;
      const float* weights = groups.weights() + token * per_token;
      const float* of_routes = sums + token * per_token * routed.num_partials * kTileRows;

      float y = 0;
      if (routed.num_partials == 1) {
#pragma unroll
        for (int j = 0; j < kMaxRoutesPerToken; ++j)
          y = j < per_token ? fmaf(weights[j], of_routes[j * kTileRows], y) : y;
      } else {
#pragma unroll 1
        for (int j = 0; j < per_token; ++j)
          y = fmaf(weights[j], add_partials(of_routes + j * routed.num_partials * kTileRows, routed), y);
      }
      if (shared.num_partials > 0) {
        const float f = add_partials(sums + (first_shared_partial() + token * shared.num_partials) * kTileRows, shared);
        y = fmaf(groups.weights()[layer.groups.num_routes + token], f, y);
      }
      const int row = (first_tile + first_task + task) * kTileRows + i % kTileRows;
      if (row < layer.rows) emit(layer.output, layer.rows, token, row, y);
    }
  }
};

template <int kRows>
__global__ void __launch_bounds__(kMaxThreads, 2) down_kernel(const __grid_constant__ Down layer) {
  Stream<kRows> stream(layer.ring);
  const Groups groups(layer.groups);
  const int num_groups = groups.build(dynamic_shared() + layer.ring.offset, true);
  const int first_tile = blockIdx.x * layer.tasks_per_block;
  const int items_per_task =
      layer.operands[kShared].items_per_tile.value() + num_groups * layer.operands[kRouted].items_per_tile.value();
  DownJob job{layer, groups, first_tile, min(layer.tasks_per_block, ceil_div(layer.rows, kTileRows) - first_tile),
              Divisor(items_per_task)};
  stream.fill(job);
  for (const Operand& operand : layer.operands) stage_grid(operand);

  take_turn();
  const GroupsPlan& plan = layer.groups;
  job.routed_input = stage_input(layer.inputs[kRouted]);
  job.shared_input = stage_input(layer.inputs[kShared]);
  if (threadIdx.x < plan.num_tokens) {
    groups.weights()[plan.num_routes + threadIdx.x] =
        layer.shared_gate != nullptr ? sigmoid(layer.shared_gate[threadIdx.x]) : 1;
  }
  if (blockIdx.x == 0 && plan.logits != nullptr) {
#pragma unroll 1
    for (int route = threadIdx.x; route < plan.num_routes; route += blockDim.x) {
      plan.routes.experts[route] = groups.experts()[route];
      plan.routes.weights[route] = groups.weights()[route];
    }
  }
  await_staged();
  stream.run(job);
}

int down_partials_per_token(const ExpertLayer& layer) {
  return layer.routes.per_token * layer.experts.down.num_segments() + layer.shared.down.num_segments();
}

// The rows that pass from the first kernel to the second.
struct Hidden {
  std::array<PackedMlp, 2> mlps;
  std::array<int, 2> num_rows;
  int max_groups;
  std::array<PreparedLayout, 2> layouts = {};
  std::array<std::byte*, 2> memory = {};

  Hidden(Queue& queue, int num_tokens, const ExpertLayer& layer)
      : mlps{layer.experts, layer.shared},
        num_rows{num_tokens * layer.routes.per_token, num_tokens},
        max_groups(std::min(num_rows[kRouted], layer.num_experts)) {
    for (const int kind : {kRouted, kShared}) {
      layouts[kind] = PreparedLayout::of(num_rows[kind], {&mlps[kind].down, 1});
      memory[kind] = queue.scratch<std::byte>(layouts[kind].size_bytes);
    }
  }
};

void launch_gate_up(Queue& queue, int num_tokens, const ExpertLayer& layer, const Hidden& hidden) {
  BlockPlan plan(queue);
  GateUp job{.rows = layer.input, .groups = GroupsPlan::of(layer, num_tokens, plan)};
  for (const int kind : {kRouted, kShared}) {
    job.units[kind] = Divisor(2 * hidden.mlps[kind].down.num_steps());
    job.hidden_layouts[kind] = hidden.layouts[kind];
    job.hidden[kind] = hidden.memory[kind];
  }
  const int max_tasks = job.units[kShared].value() + hidden.max_groups * job.units[kRouted].value();
  job.num_blocks = Divisor(std::min(max_tasks, queue.device().num_multiprocessors()));
  const int tasks_per_block = ceil_div(max_tasks, job.num_blocks.value());

  const std::array matrices = {layer.experts.gate, layer.experts.up, layer.shared.gate, layer.shared.up};
  const PreparedLayout layout = PreparedLayout::of(num_tokens, matrices);
  const int num_segments = layout.num_segments.value();
  job.input = plan.input(layout, num_tokens, prepare(queue, layer.input, layout, num_tokens, 1));
  const int item_segments = plan.item_segments(std::ranges::max(matrices, {}, &PackedMatrix::step_bytes),
                                               tasks_per_block * GateUpJob::kTiles, num_segments);
  for (size_t i = 0; i < matrices.size(); ++i)
    job.operands[i] = plan.operand(matrices[i], layout, item_segments, num_segments);

  const Operand& any = job.operands[layer.experts ? 0 : 2];
  job.items_per_task = Divisor(GateUpJob::kTiles * any.items_per_tile.value());
  job.ring = plan.ring(tasks_per_block, job.items_per_task.value(), num_tokens * GateUpJob::kTiles * any.num_partials,
                       job.groups.borrowed_bytes());
  queue.launch(num_tokens <= 4 ? gate_up_kernel<1> : gate_up_kernel<2>,
               {job.num_blocks.value(), plan.num_threads(), plan.size_bytes()}, job);
}

void launch_down(Queue& queue, int num_tokens, const ExpertLayer& layer, const Hidden& hidden) {
  BlockPlan plan(queue);
  Down job{.groups = GroupsPlan::of(layer, num_tokens, plan), .shared_gate = layer.shared_gate, .output = layer.output};
  const PackedMatrix& main = (layer.experts ? layer.experts : layer.shared).down;
  job.rows = main.rows;
  job.tasks_per_block = ceil_div(main.num_tiles(), queue.device().num_multiprocessors());
  for (const int kind : {kRouted, kShared})
    job.inputs[kind] = plan.input(hidden.layouts[kind], num_tokens, hidden.memory[kind]);

  // A shared expert's items are no larger than the routed ones, if they can be, since all slots are of one size.
  const int main_segments =
      plan.item_segments(main, job.tasks_per_block * std::max(hidden.max_groups, 1), main.num_segments());
  int max_items = 0;
  int partials_per_task = 0;
  for (const int kind : {kRouted, kShared}) {
    const PackedMatrix& down = hidden.mlps[kind].down;
    if (down.data == nullptr) continue;
    job.operands[kind] =
        plan.operand(down, hidden.layouts[kind], std::max(main_segments * main.step_bytes / down.step_bytes, 1),
                     down.num_segments());
    max_items += (kind == kRouted ? hidden.max_groups : 1) * job.operands[kind].items_per_tile.value();
    partials_per_task += hidden.num_rows[kind] * job.operands[kind].num_partials;
  }
  job.ring = plan.ring(job.tasks_per_block, max_items, partials_per_task, job.groups.borrowed_bytes());
  const Grid grid{ceil_div(main.num_tiles(), job.tasks_per_block), plan.num_threads(), plan.size_bytes()};
  queue.launch(num_tokens <= 4 ? down_kernel<1> : down_kernel<2>, grid, job);
}

ExpertLayer from_token(ExpertLayer layer, int first) {
  layer.input = window::from_token(layer.input, first);
  layer.output = window::from_token(layer.output, (layer.experts ? layer.experts : layer.shared).down.rows, first);
  if (layer.logits != nullptr) layer.logits += first * layer.num_experts;
  if (layer.shared_gate != nullptr) layer.shared_gate += first;
  layer.routes.experts += first * layer.routes.per_token;
  layer.routes.weights += first * layer.routes.per_token;
  return layer;
}

}  // namespace

void feed_forward(Queue& queue, int num_tokens, const ExpertLayer& layer) {
  const int gate_up_partials = GateUpJob::kTiles * ceil_div(layer.input.width, kSegmentSize);
  const int most = tokens_per_launch(num_tokens, std::max(gate_up_partials, down_partials_per_token(layer)));
  for (int first = 0; first < num_tokens; first += most) {
    const int count = std::min(most, num_tokens - first);
    const Hidden hidden(queue, count, layer);
    launch_gate_up(queue, count, from_token(layer, first), hidden);
    launch_down(queue, count, from_token(layer, first), hidden);
  }
}

}  // namespace basalt::cuda::window
