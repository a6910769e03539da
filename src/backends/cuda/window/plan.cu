#include "backends/cuda/window/plan.cuh"

#include <algorithm>

#include "basalt/error.h"

namespace basalt::cuda::window {
namespace {

constexpr int kPartialsPerRound = 200;
constexpr int kMaxItemSegments = 5;
constexpr int kMinRingBytes = 32 << 10;
constexpr int kReservedBytes = kMinRingBytes + (20 << 10);  // With the slots, codebooks and routes.
constexpr int kPrepareWarps = 4;

template <class Rows>
struct Preparing {
  Rows rows;
  PreparedInput input;
};

// It lets the next kernel in at once, since it is over too soon for that one to stage its weights meanwhile.
template <class Rows>
__global__ void __launch_bounds__(kPrepareWarps* kWarpSize)
    prepare_kernel(const __grid_constant__ Preparing<Rows> job) {
  allow_next_kernel();
  const int stream = blockIdx.y;
  const auto row = [&](const Form& form, int token) {
    return form.global + stream * form.size_bytes + token * form.layout.stride;
  };
  prepare_items(job.input, job.rows, stream, blockIdx.x * kPrepareWarps + warp_index(), gridDim.x * kPrepareWarps, row);
}

}  // namespace

int BlockPlan::take(int size_bytes) {
  const int offset = size_bytes_;
  size_bytes_ += round_up(size_bytes, 128);
  return offset;
}

Form BlockPlan::place(Form form) {
  form.offset = take(form.size_bytes);
  return form;
}

// A block that leaves no room for a second may as well have all the memory.
int BlockPlan::ring_budget_bytes() const {
  const int most = queue_.device().shared_bytes_per_block() - size_bytes_;
  const int wanted = (queue_.tuning().window_shared_kib << 10) - size_bytes_;
  return wanted < kMinRingBytes ? most : std::min(wanted, most);
}

// Longer items cost less to start, and shorter ones share out more evenly.
int BlockPlan::item_segments(const PackedMatrix& matrix, int num_tiles) const {
  constexpr int kStartCost = 1;  // In steps.
  const Tuning& tuning = queue_.tuning();
  int best = 1;
  int least = INT_MAX;
  for (int segments = 1; segments <= std::min(matrix.num_segments(), kMaxItemSegments); ++segments) {
    const int steps = std::min(segments * kSegmentSteps, matrix.num_steps());
    const int warps = std::min(tuning.window_warps, (ring_budget_bytes() - (8 << 10)) / (steps * matrix.step_bytes));
    if (warps < 4) break;
    const int num_items = num_tiles * ceil_div(matrix.num_segments(), segments);
    const int cost = tuning.item_segments != 0 ? std::abs(segments - tuning.item_segments)
                                               : ceil_div(num_items, warps) * (steps + kStartCost);
    if (cost < least) std::tie(best, least) = std::pair(segments, cost);
  }
  return best;
}

Operand BlockPlan::operand(const PackedMatrix& matrix, const Form& input, int item_segments) {
  if (matrix.data == nullptr) return {};
  Operand operand{.matrix = matrix,
                  .input = input.layout,
                  .input_offset = input.offset,
                  .segment_shift = std::countr_zero(unsigned{kSegmentSteps}),
                  .item_steps = std::min(item_segments * kSegmentSteps, matrix.num_steps()),
                  .items_per_tile = Divisor(ceil_div(matrix.num_segments(), item_segments)),
                  .num_partials = item_segments >= matrix.num_segments() ? 1 : matrix.num_segments()};
  if (matrix.grid != nullptr) {
    const auto twin = std::ranges::find(operands_, matrix.grid, [](const Operand& other) { return other.matrix.grid; });
    operand.grid_offset = twin != operands_.end() ? twin->grid_offset : take(matrix.grid_bytes);
    if (twin != operands_.end()) operand.matrix.grid_bytes = 0;  // Nothing more to copy.
  }
  slot_bytes_ = std::max(slot_bytes_, operand.item_steps * matrix.step_bytes);
  operands_.push_back(operand);
  return operand;
}

Operand BlockPlan::halved_operand(const PackedMatrix& matrix, const Form& input) {
  Operand halved = operand(matrix, input, 1);
  halved.item_steps = 1 << --halved.segment_shift;
  halved.num_partials = ceil_div(matrix.num_steps(), halved.item_steps);
  halved.items_per_tile = Divisor(halved.num_partials);
  slot_bytes_ = halved.item_steps * matrix.step_bytes;
  return halved;
}

RingPlan BlockPlan::ring(int num_tasks, int items_per_task, int partials_per_task, int min_partial_bytes) {
  RingPlan plan{.slot_bytes = slot_bytes_,
                .partial_bytes_per_task = partials_per_task * kPartialBytes,
                .bulk = queue_.device().modern()};
  // Two rounds' partial sums are kept, so that one is finished while the next is multiplied.
  plan.tasks_per_round = Divisor(std::clamp(kPartialsPerRound / partials_per_task, 1, num_tasks));
  if (num_tasks * partials_per_task <= 2 * kPartialsPerRound)
    plan.tasks_per_round = Divisor(std::max(plan.tasks_per_round.value(), ceil_div(num_tasks, 2)));
  plan.partials_offset = take(
      std::max(std::min(2 * plan.tasks_per_round.value(), num_tasks) * plan.partial_bytes_per_task, min_partial_bytes));

  const int warps = queue_.tuning().window_warps;
  const int wanted =
      std::min({ring_budget_bytes() / slot_bytes_, round_up(num_tasks * items_per_task, warps), kMaxSlots});
  if (wanted < 1) throw Error("a matrix is too wide for this GPU's shared memory");
  // Every warp takes part, unless doing without a few stages many more items.
  const int depth = ceil_div(wanted, warps);
  const bool all_warps = wanted / warps * warps * 100 >= wanted / depth * depth * 70;
  plan.num_warps = all_warps ? warps : wanted / depth;
  plan.num_slots = wanted / plan.num_warps * plan.num_warps;
  plan.pace = std::max((queue_.tuning().prefetch_kib << 10) / slot_bytes_, 2);
  plan.offset = take(plan.num_slots * slot_bytes_);
  return plan;
}

bool fills_gpu(const Queue& queue, int num_blocks, bool follows_preparation) {
  return queue.device().modern() && !follows_preparation &&
         num_blocks * 16 >= queue.device().num_multiprocessors() * 15;
}

Grid grid_of(const Queue& queue, int num_blocks, const RingPlan& ring, int shared_bytes) {
  return {ring.fills_gpu ? std::max(num_blocks, queue.device().num_multiprocessors()) : num_blocks, kThreads,
          shared_bytes};
}

template <class Rows>
PreparedInput prepare(Queue& queue, const Rows& rows, int num_tokens, int num_streams,
                      std::span<const PackedMatrix> matrices) {
  PreparedInput input{.num_tokens = Divisor(num_tokens),
                      .num_segments = Divisor(ceil_div(rows.width, kSegmentSize)),
                      .padded_width = round_up(rows.width, kStepColumns)};
  const bool apart = num_tokens * rows.width > queue.tuning().fused_input_size;
  for (const PackedMatrix& matrix : matrices) {
    const RowLayout layout = RowLayout::of(matrix);
    Form& form =
        input.forms[input.forms[0].layout.stride == 0 || input.forms[0].layout.step_bytes == layout.step_bytes ? 0 : 1];
    if (layout.stride == 0 || form.layout.stride != 0) continue;
    form = {.layout = layout, .size_bytes = num_tokens * layout.stride};
    if (apart) form.global = queue.scratch<std::byte>(static_cast<size_t>(num_streams) * form.size_bytes);
  }
  const Grid grid{dim3(ceil_div(num_tokens * input.num_segments.value(), kPrepareWarps), num_streams),
                  kPrepareWarps * kWarpSize};
  if (apart) queue.launch(prepare_kernel<Rows>, grid, {rows, input});
  return input;
}

template PreparedInput prepare(Queue&, const PlainRows&, int, int, std::span<const PackedMatrix>);
template PreparedInput prepare(Queue&, const LowRankRows&, int, int, std::span<const PackedMatrix>);

const Form& form_for(const PreparedInput& input, const PackedMatrix& matrix) {
  return input.forms[input.forms[0].layout.has_codes() == matrix.quantized ? 0 : 1];
}

int tokens_per_launch(const Queue& queue, int num_tokens, int input_bytes, int num_partials) {
  const int room_bytes = queue.device().shared_bytes_per_block() - kReservedBytes;
  const int most = std::max(1, room_bytes / (input_bytes + 2 * num_partials * kPartialBytes));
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
