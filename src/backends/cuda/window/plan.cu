#include "backends/cuda/window/plan.cuh"

#include <algorithm>

#include "basalt/error.h"

namespace basalt::cuda::window {
namespace {

constexpr int kMinRingBytes = 32 << 10;
constexpr int kReservedBytes = kMinRingBytes + (24 << 10);  // With the board, codebooks and routes.
constexpr int kPartialsPerRound = 200;
constexpr int kPrepareWarps = 4;

struct Preparing {
  PlainRows rows;
  PreparedInput input;
};

// It lets the next kernel in at once, since it is over too soon for that one to stage its weights meanwhile.
__global__ void __launch_bounds__(kPrepareWarps* kWarpSize) prepare_kernel(const __grid_constant__ Preparing job) {
  allow_next_kernel();
  const int stream = blockIdx.y;
  const auto start = [&](const Form& form) { return form.global + stream * form.size_bytes; };
  const auto keep = [&](int token, int segment) {
    return [=, &job](float squares) {
      const Form& form = job.input.forms[lane_index() % 2];
      if (lane_index() < job.input.num_forms)
        at<float>(start(form) + form.layout.square_offset(token, segment)) = squares;
    };
  };
  const int first = blockIdx.x * kPrepareWarps + uniform_warp_index();
  const Pieces pieces{stream, 0, first, static_cast<int>(gridDim.x) * kPrepareWarps};
  prepare(job.input, job.rows, pieces, start, keep);
  await_earlier_kernels();
}

// Without early launch a block has the multiprocessor to itself.
int shared_bytes_of_half(const Queue& queue) {
  constexpr int kReservedPerBlock = 1 << 10;
  const int all = queue.device().shared_bytes_per_block();
  if (!queue.device().modern()) return all;
  const int larger = (all + kReservedPerBlock) / 2 + (queue.tuning().shared_skew_kib << 10);
  return queue.next_half() == Half::kMemory ? larger : all - kReservedPerBlock - larger;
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

Operand BlockPlan::operand(const PackedMatrix& matrix, int item_steps) {
  if (matrix.data == nullptr) return {};
  Operand operand{.matrix = matrix,
                  .num_steps = matrix.num_steps(),
                  .item_steps = item_steps,
                  .items_per_tile = Divisor(ceil_div(matrix.num_steps(), item_steps))};
  if (matrix.grid != nullptr && std::ranges::count(grids_, matrix.grid, &GridCopy::table) == 0) {
    grids_.push_back({matrix.grid, static_cast<uint16_t>(take(matrix.grid_bytes)),
                      static_cast<uint16_t>(matrix.grid_bytes), matrix.type});
  }
  item_bytes_ = std::max(item_bytes_, operand.item_bytes());
  return operand;
}

void RingPlan::cut_into_slots(int size_bytes, int item_bytes) {
  slot_bytes = item_bytes;
  num_slots = std::min(size_bytes / item_bytes, kMaxDepth * kMultiplyWarps);
  num_warps = std::min(num_slots, kMultiplyWarps);
  num_deep_warps = num_slots % num_warps;
  depths[0] = Divisor(num_slots / num_warps);
  depths[1] = Divisor(num_slots / num_warps + 1);
}

RingPlan BlockPlan::ring(const Load& load) {
  const Device& device = queue_.device();
  const Tuning& tuning = queue_.tuning();
  RingPlan plan{.bulk = device.modern(),
                .partial_bytes_per_task = load.partials_per_task * kPartialBytes,
                .spread = Divisor(load.spread),
                .num_grids = static_cast<int>(grids_.size())};
  std::ranges::copy(grids_, plan.grids);

  // A round is at most what the finishing threads can take at once, since they get ready for that while they wait.
  const int own_tasks = ceil_div(load.num_tasks, load.spread);
  int per_round = std::max(kFinishThreads / load.threads_per_task, 1);
  if (load.spread > 1) {
    per_round = std::max(per_round, ceil_div(own_tasks, kMaxClusterRounds));
  } else if (own_tasks * load.partials_per_task > 2 * kPartialsPerRound) {
    per_round = std::clamp(kPartialsPerRound / load.partials_per_task, 1, per_round);
  }
  plan.tasks_per_round = Divisor(std::min(per_round, own_tasks));
  plan.partials_offset =
      take((load.spread > 1 ? own_tasks : std::min(2 * per_round, own_tasks)) * plan.partial_bytes_per_task);

  // A block that leaves no room for a second may as well have all the memory.
  const auto wanted = static_cast<int>(
      std::min(int64_t{load.num_tasks} * load.items_per_task, int64_t{kMaxDepth * kMultiplyWarps}) * item_bytes_);
  int room = shared_bytes_of_half(queue_) - size_bytes_;
  if (room < std::min(wanted, kMinRingBytes)) room = device.shared_bytes_per_block() - size_bytes_;
  if (room < item_bytes_) throw Error("a matrix is too wide for this GPU's shared memory");
  plan.cut_into_slots(std::min(wanted, room / 128 * 128), item_bytes_);
  const int64_t num_turns = ceil_div(int64_t{load.num_tasks} * load.items_per_task, plan.num_warps) + 1;
  plan.first_turns = static_cast<int>(std::min<int64_t>(num_turns, kPageTurns));
  plan.offset = take(plan.num_slots * item_bytes_);

  const int share = std::min(device.num_multiprocessors() * 1024 / load.num_blocks, 2048);
  // A load that overflows the ring is bound by memory, and gains more from a head start than the kernel ahead loses.
  const int pace_kib = tuning.prefetch_kib * (plan.num_slots * item_bytes_ < wanted ? 3 : 2) / 2;
  plan.pace_items = std::max(ceil_div(pace_kib * share, item_bytes_), 2);
  return plan;
}

Grid grid_of(const Queue& queue, int num_blocks, int spread, int shared_bytes) {
  // Of the 32 warps that a multiprocessor has registers for. Two of the many only take up room.
  constexpr int kFewWarps = kMultiplyWarps + kFinishWarps;
  constexpr int kManyWarps = 17;
  static_assert(kFewWarps + kManyWarps == 32);
  if (queue.next_half() == Half::kRegisters)
    return {num_blocks, kManyWarps * kWarpSize, shared_bytes, spread, Half::kRegisters};
  return {num_blocks, kFewWarps * kWarpSize, std::max(shared_bytes, shared_bytes_of_half(queue)), spread,
          Half::kMemory};
}

int item_steps(const PackedMatrix& matrix) {
  constexpr int kLongRowSteps = 64;
  // Splitting weights into pairs of bfloat16 is slow, so more warps share it.
  const bool splits = !matrix.quantized && matrix.type != Type::kBF16;
  return splits && matrix.num_steps() <= kLongRowSteps ? 1 : std::min(kSegmentSteps, matrix.num_steps());
}

int item_cost(const PackedMatrix& matrix) {
  constexpr int kLeastStepCost = 640;
  return item_steps(matrix) * std::max(matrix.step_bytes, kLeastStepCost);
}

PreparedInput plan_input(Queue& queue, const PlainRows& rows, int num_tokens, std::span<const PackedMatrix> matrices,
                         int spread) {
  PreparedInput input{.num_tokens = Divisor(num_tokens),
                      .num_segments = ceil_div(rows.width, kSegmentSize),
                      .padded_width = round_up(rows.width, kStepColumns)};
  const int slice = ceil_div(input.num_segments, spread);
  const bool apart = spread == 1 && num_tokens * rows.width > queue.tuning().fused_input_size;
  input.slice_segments = Divisor(slice);
  input.piece_tokens = 1;
  while (!apart && input.piece_tokens < std::min(num_tokens, kMaxPieceTokens) &&
         slice * ceil_div(num_tokens, input.piece_tokens) > kMultiplyWarps)
    ++input.piece_tokens;
  input.num_pieces = slice * ceil_div(num_tokens, input.piece_tokens);

  for (const PackedMatrix& matrix : matrices) {
    const RowLayout layout = RowLayout::of(matrix, slice * kSegmentSteps);
    Form& form =
        input.forms[input.forms[0].layout.stride == 0 || input.forms[0].layout.step_bytes == layout.step_bytes ? 0 : 1];
    if (layout.stride == 0 || form.layout.stride != 0) continue;
    ++input.num_forms;
    form = {.layout = layout, .size_bytes = num_tokens * layout.stride};
    if (apart) form.global = queue.scratch<std::byte>(static_cast<size_t>(rows.num_streams) * form.size_bytes);
  }
  const Grid grid{dim3(ceil_div(input.num_pieces, kPrepareWarps), rows.num_streams), kPrepareWarps * kWarpSize};
  if (!apart) return input;
  queue.launch(prepare_kernel, grid, {rows, input});
  input.num_pieces = 0;
  return input;
}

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
