// The second kernel of a window's expert layer: down and the weighted sum. A task is a tile of the output, from every
// group; its partial sums are those of each routed column, then of each token. The first kernel lets this one in only
// when the routes are known, so it can stage the right weights before it waits.

#include "backends/cuda/window/groups.cuh"

namespace basalt::cuda::window {
namespace {

struct Down {
  Groups groups;
  Operand operands[2];
  Form inputs[2];
  const float* shared_gate;
  Output output;
  Divisor num_tokens;
  int rows;
  int tasks_per_block;
  RingPlan ring;
};

struct DownJob {
  static constexpr bool kGathers = false;
  static constexpr bool kRoutes = false;

  const Down& layer;

  BASALT_DEVICE int first_tile() const { return blockIdx.x * layer.tasks_per_block; }
  BASALT_DEVICE int first_partial(int kind, int column) const {
    return (kind == kShared ? layer.groups.num_routes() * layer.operands[kRouted].num_partials : 0) +
           column * layer.operands[kind].num_partials;
  }

  BASALT_DEVICE Schedule schedule(bool /*whole*/) const {
    const int num_groups = layer.groups.build(dynamic_shared() + layer.ring.partials_offset, true);
    return {min(layer.tasks_per_block, ceil_div(layer.rows, kTileRows) - first_tile()),
            Divisor(layer.operands[kShared].items_per_tile.value() +
                    num_groups * layer.operands[kRouted].items_per_tile.value())};
  }

  BASALT_DEVICE void acquire_input() const {
    for (const Operand& operand : layer.operands) stage_grid(operand);
    await_earlier_kernels();
    for (const Form& form : layer.inputs) stage_form(form);
  }

  BASALT_DEVICE Item item(int task, int index) const {
    const Divisor& per_group = layer.operands[kRouted].items_per_tile;
    const int routed = index - layer.operands[kShared].items_per_tile.value();
    const Group group = Group::of(layer.groups, routed < 0 ? -1 : routed / per_group, layer.num_tokens.value());
    const Operand& operand = layer.operands[group.kind];
    return Item::of(operand, operand.matrix.tile(first_tile() + task, group.expert),
                    routed < 0 ? index : routed % per_group, group.first, group.size,
                    first_partial(group.kind, group.first), operand.num_partials);
  }

  BASALT_DEVICE void finish(const Round& round) const {
    struct Expected {
      const float* partials;
      int token;
      float shared_weight;
      bool exists;
      Destination<float> destination;
    };
    const Groups& groups = layer.groups;
    if (blockIdx.x == 0 && round.first_task == 0) groups.publish(helper_thread(), kFinishThreads);
    const auto expect = [&](unsigned i) {
      const int task = static_cast<int>(i / kTileRows) / layer.num_tokens;
      const int token = static_cast<int>(i / kTileRows) % layer.num_tokens;
      const int row = (first_tile() + round.first_task + task) * kTileRows + i % kTileRows;
      const Destination<float> destination(layer.output, layer.rows, token, min(row, layer.rows - 1));
      return Expected{round.partials + task * layer.ring.partial_bytes_per_task / sizeof(float) + i % kTileRows, token,
                      layer.shared_gate != nullptr ? sigmoid(layer.shared_gate[token]) : 1, row < layer.rows,
                      destination};
    };
    round.for_each(round.num_tasks * layer.num_tokens.value() * kTileRows, expect, [&](int, const Expected& output) {
      const auto result = [&](int kind, int column) {
        return add_partials(output.partials + first_partial(kind, column) * kTileRows, layer.operands[kind]);
      };
      const int first = output.token * groups.per_token();
      float y = 0;
      if (layer.operands[kRouted].num_partials ==
          1) {  // The usual case, in which the loads need not wait for each other.
#pragma unroll 4
        for (int route = first; route < first + groups.per_token(); ++route)
          y = fmaf(groups.weights()[route], output.partials[groups.columns()[route] * kTileRows], y);
      } else {
#pragma unroll 1
        for (int route = first; route < first + groups.per_token(); ++route)
          y = fmaf(groups.weights()[route], result(kRouted, groups.columns()[route]), y);
      }
      if (layer.operands[kShared].num_partials > 0) y = fmaf(output.shared_weight, result(kShared, output.token), y);
      if (output.exists) output.destination.write(y);
    });
  }
};

template <int kRows>
__global__ void __launch_bounds__(kThreads, 2) down_kernel(const __grid_constant__ Down layer) {
  if (blockIdx.x * layer.tasks_per_block * kTileRows >= layer.rows) return stand_by();
  Stream<kRows, DownJob>::run(layer.ring, {layer});
}

}  // namespace

void launch_down(Queue& queue, int num_tokens, const ExpertLayer& layer, const Hidden& hidden) {
  BlockPlan plan(queue);
  const PackedMatrix& main = (layer.experts ? layer.experts : layer.shared).down;
  Down job{.groups = Groups(layer, num_tokens, plan),
           .shared_gate = layer.shared_gate,
           .output = layer.output,
           .num_tokens = Divisor(num_tokens),
           .rows = main.rows};
  job.tasks_per_block = ceil_div(main.num_tiles(), queue.device().num_multiprocessors());
  for (const int kind : {kRouted, kShared}) job.inputs[kind] = plan.place(hidden.forms[kind]);

  // A shared expert's items are no larger than the routed ones, if they can be, since all slots are of one size.
  const int main_segments =
      plan.item_segments(main, job.tasks_per_block * (hidden.max_groups + (layer.shared ? 1 : 0)));
  int max_items = 0;
  int partials_per_task = 0;
  for (const int kind : {kRouted, kShared}) {
    const PackedMatrix& down = (kind == kRouted ? layer.experts : layer.shared).down;
    if (down.data == nullptr) continue;
    job.operands[kind] =
        plan.operand(down, job.inputs[kind], std::max(main_segments * main.step_bytes / down.step_bytes, 1));
    max_items += (kind == kRouted ? hidden.max_groups : 1) * job.operands[kind].items_per_tile.value();
    partials_per_task += (kind == kRouted ? job.groups.num_routes() : num_tokens) * job.operands[kind].num_partials;
  }
  job.ring = plan.ring(job.tasks_per_block, max_items, partials_per_task, job.groups.borrowed_bytes());
  const int num_blocks = ceil_div(main.num_tiles(), job.tasks_per_block);
  job.ring.fills_gpu = fills_gpu(queue, num_blocks, false);
  queue.launch(num_tokens <= 4 ? down_kernel<1> : down_kernel<2>,
               grid_of(queue, num_blocks, job.ring, plan.size_bytes()), job);
}

}  // namespace basalt::cuda::window
