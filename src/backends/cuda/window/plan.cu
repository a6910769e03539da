#include "backends/cuda/window/plan.cuh"

#include <algorithm>

#include "basalt/error.h"

namespace basalt::cuda::window {
namespace {

constexpr int kPartialsPerRound = 384;
constexpr int kMaxPartialsPerTask = 640;
constexpr int kMaxItemSegments = 5;
constexpr int kMinRingBytes = 48 << 10;

constexpr int kPrepareWarps = 4;

template <class Rows>
struct Preparing {
  Rows rows;
  PreparedLayout layout;
  int num_tokens;
  std::byte* out;
};

// Small enough to fit beside two streaming blocks, so it can let the next kernel in at once.
template <class Rows>
__global__ void __launch_bounds__(kPrepareWarps* kWarpSize, 16)
    prepare_kernel(const __grid_constant__ Preparing<Rows> job) {
  allow_next_kernel();
  const int stream = blockIdx.y;
  Preparation<Rows> preparation(job.rows, {stream, 0, job.layout.num_segments}, job.num_tokens,
                                blockIdx.x * kPrepareWarps + warp_index(), gridDim.x * kPrepareWarps);
  await_earlier_kernels();
  preparation.run(job.layout, job.out + stream * job.layout.size_bytes);
}

}  // namespace

int BlockPlan::take(int size_bytes) {
  const int offset = size_bytes_;
  size_bytes_ += round_up(size_bytes, 16);
  return offset;
}

InputPlan BlockPlan::input(const PreparedLayout& layout, int num_tokens, const std::byte* global) {
  const bool in_shared = global == nullptr || layout.size_bytes <= queue_.tuning().shared_input_kib << 10;
  return {layout, global, in_shared ? take(layout.size_bytes) : 0, Divisor(num_tokens)};
}

// Longer items cost less to start, and shorter ones share out more evenly.
int BlockPlan::item_segments(const PackedMatrix& matrix, int num_tiles, int num_segments) const {
  constexpr int kStartCost = 2;  // In steps.
  const Tuning& tuning = queue_.tuning();
  const int ring_bytes =
      std::min(tuning.window_shared_kib << 10, queue_.device().shared_bytes_per_block()) - size_bytes_ - (8 << 10);
  int best = 1;
  int least = INT_MAX;
  for (int segments = 1; segments <= std::min(num_segments, kMaxItemSegments); ++segments) {
    const int steps = std::min(segments * kSegmentSteps, matrix.num_steps());
    const int warps = std::min(tuning.window_warps, ring_bytes / (steps * matrix.step_bytes));
    if (warps < 4) break;
    const int cost = tuning.item_segments != 0
                         ? std::abs(segments - tuning.item_segments)
                         : ceil_div(num_tiles * ceil_div(num_segments, segments), warps) * (steps + kStartCost);
    if (cost < least) std::tie(best, least) = std::pair(segments, cost);
  }
  return best;
}

Operand BlockPlan::operand(const PackedMatrix& matrix, const PreparedLayout& input, int item_segments,
                           int num_segments) {
  if (matrix.data == nullptr) return {};
  Operand operand{
      .matrix = matrix,
      .num_steps = matrix.num_steps(),
      .item_steps = std::min(item_segments * kSegmentSteps, matrix.num_steps()),
      .items_per_tile = Divisor(ceil_div(num_segments, item_segments)),
      .num_partials = item_segments >= matrix.num_segments() ? 1 : matrix.num_segments(),
      .numbers_offset = matrix.quantized ? 0 : input.wide_offset,
      .numbers_stride = matrix.quantized ? input.code_stride : input.wide_stride,
      .numbers_step_bytes = matrix.quantized ? PreparedLayout::kCodeStepBytes : PreparedLayout::kWideStepBytes,
      .scale_offset = input.scale_offset,
      .scale_stride = input.scale_stride};
  if (matrix.grid_bytes > 0) {
    const auto twin = std::ranges::find(operands_, matrix.grid.entries,
                                        [](const Operand& other) { return other.matrix.grid.entries; });
    operand.grid_offset = twin != operands_.end() ? twin->grid_offset : take(matrix.grid_bytes);
    if (twin != operands_.end()) operand.matrix.grid_bytes = 0;  // Nothing more to copy.
  }
  slot_bytes_ = std::max(slot_bytes_, operand.item_steps * matrix.step_bytes);
  operands_.push_back(operand);
  return operand;
}

RingPlan BlockPlan::ring(int num_tasks, int items_per_task, int partials_per_task, int min_bytes) {
  RingPlan plan{.slot_bytes = slot_bytes_, .partials_per_task = partials_per_task, .bulk = queue_.device().modern()};
  const int num_rounds = ceil_div(num_tasks, std::max(kPartialsPerRound / partials_per_task, 1));
  plan.tasks_per_round = Divisor(ceil_div(num_tasks, num_rounds));
  plan.partials_offset = take(plan.tasks_per_round.value() * partials_per_task * kTileRows * sizeof(float));

  size_bytes_ = round_up(size_bytes_, 128);
  const int budget = std::max(queue_.tuning().window_shared_kib << 10, size_bytes_ + kMinRingBytes);
  const int num_slots = (std::min(budget, queue_.device().shared_bytes_per_block()) - size_bytes_) / slot_bytes_;
  if (num_slots < 1) throw Error("a matrix is too wide for this GPU's shared memory");

  // Every warp takes part, unless doing without a few stages many more items.
  const int warps = queue_.tuning().window_warps;
  const int num_items = num_tasks * items_per_task;
  const int wanted = std::min({num_slots, round_up(num_items, warps), warps * kMaxDepth});
  plan.depth = ceil_div(wanted, warps);
  plan.num_warps = wanted / plan.depth;
  if (wanted / warps * warps * 100 >= plan.depth * plan.num_warps * 85) {
    plan.depth = wanted / warps;
    plan.num_warps = warps;
  }
  plan.offset = take(std::max(plan.num_warps * plan.depth * slot_bytes_, min_bytes));
  return plan;
}

template <class Rows>
const std::byte* prepare(Queue& queue, const Rows& rows, const PreparedLayout& layout, int num_tokens, int num_streams,
                         int split) {
  const Tuning& tuning = queue.tuning();
  if (num_tokens * rows.width / split <= tuning.fused_input_size && layout.size_bytes <= tuning.shared_input_kib << 10)
    return nullptr;
  auto* out = queue.scratch<std::byte>(static_cast<size_t>(num_streams) * layout.size_bytes);
  const Grid grid{dim3(ceil_div(num_tokens * layout.num_segments.value(), kPrepareWarps), num_streams),
                  kPrepareWarps * kWarpSize};
  queue.launch(prepare_kernel<Rows>, grid, {rows, layout, num_tokens, out});
  return out;
}

template const std::byte* prepare(Queue&, const PlainRows&, const PreparedLayout&, int, int, int);
template const std::byte* prepare(Queue&, const LowRankRows&, const PreparedLayout&, int, int, int);

int tokens_per_launch(int num_tokens, int partials_per_token) {
  const int most = std::max(1, kMaxPartialsPerTask / partials_per_token);
  return num_tokens <= most ? num_tokens : most < 8 ? most : most / 8 * 8;
}

PlainRows from_token(PlainRows rows, int first) {
  rows.values += static_cast<size_t>(first) * rows.num_streams * rows.width;
  if (rows.factors != nullptr) rows.factors += first * rows.num_streams;
  return rows;
}

Output from_token(Output output, int num_rows, int first) {
  output.values += static_cast<size_t>(first) * output.num_streams * num_rows;
  if (output.weights != nullptr) output.weights += first * output.num_streams;
  return output;
}

}  // namespace basalt::cuda::window
