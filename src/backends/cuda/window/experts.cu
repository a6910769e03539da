// The expert layer for a window: the launches of gate_up.cuh and down.cuh, on as many tokens at a time as fit.

#include "backends/cuda/window/kernel.cuh"
#include "basalt/error.h"

namespace basalt::cuda::window {
namespace {

ExpertLayer from_token(ExpertLayer layer, int first) {
  layer.input = window::from_token(layer.input, first);
  layer.output = window::from_token(layer.output, (layer.experts ? layer.experts : layer.shared).down.rows, first);
  if (layer.logits != nullptr) layer.logits += first * layer.num_experts;
  if (layer.shared_gate != nullptr) layer.shared_gate += first;
  layer.routes.experts += first * layer.routes.per_token;
  layer.routes.weights += first * layer.routes.per_token;
  return layer;
}

// The rows that pass from the first launch to the second, one for each column.
struct Hidden {
  Form forms[2];
  int max_groups;
  GroupTable table;  // Without a place in shared memory.
};

GroupTable place(GroupTable table, BlockPlan& block) {
  table.offset = block.take(table.size_bytes());
  return table;
}

void launch_gate_up(Queue& queue, int num_tokens, const ExpertLayer& layer, const Hidden& hidden) {
  const std::array matrices = {layer.experts.gate, layer.experts.up, layer.shared.gate, layer.shared.up};
  Part part{.input = plan_input(queue, layer.input, num_tokens, matrices)};
  const int num_blocks = std::min(queue.device().num_multiprocessors(), kMaxBlocks);
  const int num_items = GateUp::kTiles * part.input.num_segments;
  if (num_items * kPartialBytes > UINT16_MAX) throw Error("a matrix is too wide for this GPU's shared memory");
  GateUp job{.shared = SharedGroups::of(layer, num_tokens),
             .units = {Divisor(2 * layer.experts.down.num_steps()), Divisor(2 * layer.shared.down.num_steps())},
             .items_per_tile = Divisor(part.input.num_segments),
             .items = Divisor(num_items),
             .num_blocks = Divisor(num_blocks),
             .max_groups = hidden.max_groups,
             .hidden = {hidden.forms[kRouted], hidden.forms[kShared]}};

  BlockPlan block(queue);
  for (size_t i = 0; i < matrices.size(); ++i) job.matrices[i] = block.operand(matrices[i], kSegmentSteps);
  const GroupTable table = place(hidden.table, block);
  job.router = Router(layer, num_tokens, block);
  for (Form& form : part.input.forms) form = block.place(form);
  for (size_t i = 0; i < matrices.size(); ++i) connect(job.matrices[i], form_for(part.input, matrices[i]));
  const int num_tasks = ceil_div(job.num_shared_units(), num_blocks) +
                        ceil_div(hidden.max_groups * job.units[kRouted].value(), num_blocks);
  part.ring = block.ring(
      {num_blocks, num_tasks, num_items, job.shared.size * num_items, (layer.experts ? 1 : num_tokens) * kWarpSize});

  Launch plan{.rows = layer.input, .table = table, .job = Job(job), .parts = {part, part}};
  if (layer.experts) {
    // Blocks without a share of the shared expert, whose format is often wider, have slots for the routed ones alone.
    const int routed_bytes = std::max(job.matrices[0].item_bytes(), job.matrices[1].item_bytes());
    const int ring_bytes = std::min(part.ring.num_slots * part.ring.slot_bytes,
                                    std::max(queue.tuning().routed_kib << 10, kMultiplyWarps * routed_bytes));
    plan.parts[1].ring.cut_into_slots(ring_bytes, routed_bytes);
    std::fill_n(plan.part_of_block, std::max(num_blocks - job.num_shared_units(), 0), 1);
  }
  launch(queue, plan, num_blocks, block.size_bytes(), job.shared.size);
}

// Pairs of blocks, if that shares the tiles out more evenly, each block is sure of an item, and all the partial sums
// of a pair fit at once.
int choose_spread(const Queue& queue, int num_tiles, int least_items, int partials_per_task) {
  constexpr int kMaxPartialBytes = 32 << 10;
  const Device& device = queue.device();
  if (device.num_clusters(2) == 0 || least_items < 2) return 1;
  const int tasks = ceil_div(num_tiles, device.num_clusters(2));
  if (ceil_div(tasks, 2) * partials_per_task * kPartialBytes > kMaxPartialBytes) return 1;
  if (queue.tuning().spread != 0) return std::min(queue.tuning().spread, 2);
  return tasks < 2 * ceil_div(num_tiles, device.num_multiprocessors()) ? 2 : 1;
}

void launch_down(Queue& queue, int num_tokens, const ExpertLayer& layer, const Hidden& hidden) {
  const PackedMatrix& main = (layer.experts ? layer.experts : layer.shared).down;
  BlockPlan block(queue);
  Down job{.shared = SharedGroups::of(layer, num_tokens),
           .rows = main.rows,
           .per_token = layer.routes.per_token,
           .route_weights = layer.routes.weights,
           .shared_gate = layer.shared_gate,
           .output = layer.output,
           .matrices = {block.operand(layer.experts.down, item_steps(layer.experts.down)),
                        block.operand(layer.shared.down, item_steps(layer.shared.down))}};
  const GroupTable table = place(hidden.table, block);
  Part part{.input = {.num_tokens = Divisor(num_tokens)}};
  for (const int kind : {kRouted, kShared}) {
    part.input.forms[kind] = block.place(hidden.forms[kind]);
    connect(job.matrices[kind], part.input.forms[kind]);
  }

  const int routed_items = job.matrices[kRouted].items_per_tile.value();
  const int shared_items = job.matrices[kShared].items_per_tile.value();
  const auto items_with = [&](int num_groups) { return num_groups * routed_items + job.shared.count * shared_items; };
  const int partials_per_task = table.num_routes * routed_items + num_tokens * shared_items;
  const int spread = choose_spread(queue, main.num_tiles(), items_with(layer.routes.per_token), partials_per_task);
  job.tasks_per_cluster =
      ceil_div(main.num_tiles(), std::min(queue.device().num_clusters(spread), kMaxBlocks / spread));
  const int num_blocks = ceil_div(main.num_tiles(), job.tasks_per_cluster) * spread;
  part.ring = block.ring({num_blocks, job.tasks_per_cluster, ceil_div(items_with(hidden.max_groups), spread),
                          partials_per_task, num_tokens * kTileRows, spread});
  launch(queue, {.table = table, .job = Job(job), .parts = {part}}, num_blocks, block.size_bytes(), job.shared.size);
}

}  // namespace

void feed_forward(Queue& queue, int num_tokens, const ExpertLayer& layer) {
  const int per_token = layer.routes.per_token;
  const RowLayout routed = RowLayout::of(layer.experts.down);
  const RowLayout shared = RowLayout::of(layer.shared.down);
  int input_bytes[2] = {};
  for (const PackedMatrix& matrix : {layer.experts.gate, layer.experts.up, layer.shared.gate, layer.shared.up}) {
    if (matrix.data != nullptr) input_bytes[matrix.quantized ? 0 : 1] = RowLayout::of(matrix).stride;
  }
  const int most =
      std::min(tokens_per_launch(queue, num_tokens, input_bytes[0] + input_bytes[1],
                                 4 * ceil_div(layer.input.width, kSegmentSize)),
               tokens_per_launch(queue, num_tokens, per_token * routed.stride + shared.stride,
                                 per_token * layer.experts.down.num_segments() + layer.shared.down.num_segments()));

  for (int first = 0; first < num_tokens; first += most) {
    const int count = std::min(most, num_tokens - first);
    const auto form = [&](const RowLayout& layout, int num_rows) {
      return Form{.layout = layout,
                  .global = queue.scratch<std::byte>(num_rows * layout.stride),
                  .size_bytes = num_rows * layout.stride};
    };
    GroupTable table{count * per_token};
    table.global = queue.scratch<std::byte>(table.size_bytes());
    const Hidden hidden{{form(routed, count * per_token), form(shared, count)},
                        std::min(count * per_token, layer.num_experts + count * per_token / kMaxGroupSize),
                        table};
    launch_gate_up(queue, count, from_token(layer, first), hidden);
    launch_down(queue, count, from_token(layer, first), hidden);
  }
}

}  // namespace basalt::cuda::window
