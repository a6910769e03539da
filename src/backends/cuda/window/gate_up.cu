// The first kernel of a window's expert layer: routing, gate, up and the activation. A task is one unit of a group's
// hidden rows, so that it can quantize them: two tiles of gate and two of up.

#include "backends/cuda/window/groups.cuh"

namespace basalt::cuda::window {
namespace {

constexpr int kTiles = 4;

struct GateUp {
  PlainRows rows;
  Groups groups;
  Operand operands[2][2];  // Gate and up of each kind, all cut into items alike.
  Divisor units[2];        // In an expert's hidden row, padding included.
  Hidden hidden;
  Divisor items_per_task;
  Divisor num_blocks;
  PreparedInput input;
  RingPlan ring;
};

struct GateUpJob {
  static constexpr bool kGathers = true;
  static constexpr bool kRoutes = true;

  const GateUp& layer;

  struct Task {
    Group group;
    int unit;
  };

  BASALT_DEVICE Task task(int index) const {
    const int number = blockIdx.x + index * gridDim.x;
    const int routed = number - layer.units[kShared].value();
    return {Group::of(layer.groups, routed < 0 ? -1 : routed / layer.units[kRouted], layer.input.num_tokens.value()),
            routed < 0 ? number : routed % layer.units[kRouted]};
  }

  BASALT_DEVICE const uint8_t* tokens(const Group& group) const {
    return layer.groups.tokens() + (group.kind == kShared ? layer.groups.num_routes() : group.first);
  }

  // Before the routes are known, the shared expert's tasks are.
  BASALT_DEVICE Schedule schedule(bool whole) const {
    if (whole && layer.groups.num_routes() > 0) await_earlier_kernels();
    const int num_groups = whole ? layer.groups.build(dynamic_shared() + layer.ring.partials_offset, false) : 0;
    const int total = layer.units[kShared].value() + num_groups * layer.units[kRouted].value();
    return {(total + static_cast<int>(gridDim.x - 1 - blockIdx.x)) / layer.num_blocks, layer.items_per_task};
  }

  BASALT_DEVICE void acquire_input() const {
#pragma unroll 1
    for (int i = 0; i < 4; ++i) stage_grid(layer.operands[i / 2][i % 2]);
    acquire(layer.input, layer.rows);
  }

  BASALT_DEVICE Item item(int task_index, int index) const {
    const auto [group, unit] = task(task_index);
    const Divisor& items_per_tile = layer.operands[group.kind][0].items_per_tile;
    const int tile = index / items_per_tile;
    const Operand& operand = layer.operands[group.kind][tile / 2];
    const std::byte* weights =
        operand.matrix.tile(min(2 * unit + tile % 2, operand.matrix.num_tiles() - 1), group.expert);
    Item item = Item::of(operand, weights, index % items_per_tile, 0, group.size, tile * operand.num_partials,
                         kTiles * operand.num_partials);
    item.work.rows = tokens(group) - &at<uint8_t>(dynamic_shared());
    return item;
  }

  // A warp finishes a unit for one column, a row in each lane.
  BASALT_DEVICE void finish(const Round& round) const {
    struct Expected {
      RowLayout layout;
      std::byte* row;  // Null if the group has no such column.
      int column;
      float factor;
      bool is_padding;
    };
    const Divisor& num_tokens = layer.input.num_tokens;
    const auto expect = [&](int i) {
      const auto [group, unit] = task(round.first_task + i / num_tokens);
      const int column = i % num_tokens;
      if (column >= group.size) return Expected{};
      const Form& form = layer.hidden.forms[group.kind];
      return Expected{form.layout, form.global + (group.first + column) * form.layout.stride,
                      unit * kUnitSize + lane_index(), layer.input.factor(tokens(group)[column], layer.rows),
                      unit * kUnitSize >= layer.operands[group.kind][0].matrix.rows};
    };
    const Operand& any = layer.operands[layer.groups.num_routes() > 0 ? kRouted : kShared][0];
    round.for_each<kWarpSize>(round.num_tasks * num_tokens.value(), expect, [&](int i, const Expected& output) {
      if (output.row == nullptr) return;
      const float* sums = round.partials + (i * kTiles + lane_index() / kTileRows) * any.num_partials * kTileRows +
                          lane_index() % kTileRows;
      const float gate = add_partials(sums, any) * output.factor;
      const float up = add_partials(sums + 2 * any.num_partials * kTileRows, any) * output.factor;
      output.layout.store_unit(output.row, output.column, output.is_padding ? 0 : silu(gate) * up);
    });
  }
};

template <int kRows>
__global__ void __launch_bounds__(kThreads, 2) gate_up_kernel(const __grid_constant__ GateUp layer) {
  Stream<kRows, GateUpJob>::run(layer.ring, {layer});
}

}  // namespace

void launch_gate_up(Queue& queue, int num_tokens, const ExpertLayer& layer, const Hidden& hidden) {
  BlockPlan plan(queue);
  GateUp job{.rows = layer.input, .groups = Groups(layer, num_tokens, plan), .hidden = hidden};
  job.units[kRouted] = Divisor(2 * layer.experts.down.num_steps());
  job.units[kShared] = Divisor(2 * layer.shared.down.num_steps());
  const int max_tasks = job.units[kShared].value() + hidden.max_groups * job.units[kRouted].value();
  job.num_blocks = Divisor(queue.device().num_multiprocessors());
  const int tasks_per_block = ceil_div(max_tasks, job.num_blocks.value());

  const std::array matrices = {layer.experts.gate, layer.experts.up, layer.shared.gate, layer.shared.up};
  job.input = prepare(queue, layer.input, num_tokens, 1, matrices);
  for (Form& form : job.input.forms) form = plan.place(form);
  const int item_segments =
      plan.item_segments(std::ranges::max(matrices, {}, &PackedMatrix::step_bytes), tasks_per_block * kTiles);
  for (size_t i = 0; i < matrices.size(); ++i)
    job.operands[i / 2][i % 2] = plan.operand(matrices[i], form_for(job.input, matrices[i]), item_segments);

  const Operand& any = job.operands[layer.experts ? kRouted : kShared][0];
  job.items_per_task = Divisor(kTiles * any.items_per_tile.value());
  job.ring = plan.ring(tasks_per_block, job.items_per_task.value(), num_tokens * kTiles * any.num_partials,
                       job.groups.borrowed_bytes());
  queue.launch(num_tokens <= 4 ? gate_up_kernel<1> : gate_up_kernel<2>,
               {job.num_blocks.value(), kThreads, plan.size_bytes()}, job);
}

}  // namespace basalt::cuda::window
