#pragma once

// The skeleton of every window kernel.
//
// A block has *tasks*, each of which ends in some outputs, and a task has *items*: a few segments of one tile. Warps
// take items in turn. Each warp copies its own items' weights into its own ring in shared memory, several ahead, and
// starts before the previous kernel has ended. Items leave partial sums in shared memory; after a round of tasks the
// block adds them up in the order of ops/arithmetic.h.
//
// These kernels last microseconds, and every instruction that all warps run shows. So the lanes of a warp work out its
// next 32 items at once, one each, and the loop only fetches the answer.
//
// A job describes a block's work:
//
//     int num_tasks; Divisor items_per_task
//     Item item(int task, int index)
//     const Operand& operand(const Work&);  const std::byte* input(const Work&)
//     Column column(const Work&, int index)
//     void finish(int first_task, int count, const float* partials)

#include "backends/cuda/window/plan.cuh"
#include "backends/cuda/window/segment.cuh"

namespace basalt::cuda::window {

// What a warp needs to know of an item, in two words that pass between lanes.
class Work {
 public:
  Work() = default;
  // `partial` is where the item's sums go, before a column's place is added.
  BASALT_DEVICE Work(int first_step, int num_steps, int partial)
      : steps_(first_step << 16 | num_steps << 8), columns_(partial << 17) {}

  // Operands and columns are in the job's own numbering.
  BASALT_DEVICE void assign(int operand, int first_column, int num_columns) {
    steps_ |= operand;
    columns_ |= first_column << 7 | num_columns;
  }
  BASALT_DEVICE void move_partial(int distance) { columns_ += distance << 17; }

  BASALT_DEVICE int first_step() const { return steps_ >> 16; }
  BASALT_DEVICE int num_steps() const { return steps_ >> 8 & 0xFF; }
  BASALT_DEVICE int operand() const { return steps_ & 0xFF; }
  BASALT_DEVICE int partial() const { return columns_ >> 17; }
  BASALT_DEVICE int first_column() const { return columns_ >> 7 & 0x3FF; }
  BASALT_DEVICE int num_columns() const { return columns_ & 0x7F; }

  BASALT_DEVICE Work of_lane(int lane) const {
    Work work;
    work.steps_ = __shfl_sync(kAllLanes, steps_, lane);
    work.columns_ = __shfl_sync(kAllLanes, columns_, lane);
    return work;
  }

 private:
  uint32_t steps_;
  uint32_t columns_;
};

// A column of the tensor cores' product.
struct Column {
  int input_row;
  int partial;
};

struct Item {
  const std::byte* source;
  int size_bytes;
  Work work;

  // Item `index` of a tile, whose row of partial sums starts at `partial`. The block's share of the tile is the steps
  // from `first_step` to `end_step`.
  BASALT_DEVICE static Item of(const Operand& operand, const std::byte* tile, int index, int partial,
                               int first_step = 0, int end_step = INT_MAX) {
    const int step = first_step + index * operand.item_steps;
    const int num_steps = min(operand.item_steps, min(end_step, operand.num_steps) - step);
    return {tile + step * operand.matrix.step_bytes, num_steps * operand.matrix.step_bytes,
            Work(step, num_steps, partial + step / kSegmentSteps)};
  }
};

// Starts to copy to shared memory. The caller awaits the copies and synchronizes.
BASALT_DEVICE void stage(int offset, const void* from, int size_bytes) {
#pragma unroll 1
  for (int i = threadIdx.x * 16; i < size_bytes; i += blockDim.x * 16)
    copy_16_async(dynamic_shared() + offset + i, static_cast<const std::byte*>(from) + i);
}

// Shared memory beats the cache for every codebook, and the copy is made while earlier kernels run.
BASALT_DEVICE void stage_grid(const Operand& operand) {
  stage(operand.grid_offset, operand.matrix.grid.entries, operand.matrix.grid_bytes);
}

// Returns where the block reads an input that an earlier kernel prepared.
BASALT_DEVICE const std::byte* stage_input(const InputPlan& input, int stream = 0) {
  const std::byte* global = input.global + stream * input.layout.size_bytes;
  if (input.offset == 0) return global;
  stage(input.offset, global, input.layout.size_bytes);
  return dynamic_shared() + input.offset;
}

BASALT_DEVICE void await_staged() {
  commit_copies();
  await_copies<0>();
  __syncthreads();
}

// Awaits the earlier kernels and returns the block's prepared input. `meanwhile` runs as soon as they have ended.
template <class Rows, class Meanwhile>
BASALT_DEVICE const std::byte* acquire_input(const InputPlan& input, const Rows& rows, const Slice& slice,
                                             Meanwhile meanwhile) {
  // The last warps go first, since the first may have routing to do.
  Preparation<Rows> preparation(rows, slice, input.global == nullptr ? input.num_tokens.value() : 0,
                                num_warps() - 1 - uniform_warp_index(), num_warps());
  take_turn();
  meanwhile();
  preparation.run(input.layout, dynamic_shared() + input.offset);
  const std::byte* prepared =
      input.global == nullptr ? dynamic_shared() + input.offset : stage_input(input, slice.stream);
  await_staged();
  return prepared;
}

// A row's result, from the first of its partial sums.
BASALT_DEVICE float add_partials(const float* first, const Operand& operand) {
  return add_in_order<kTileRows>(first, operand.num_partials);
}

// kRows is that of LaneInput: 1 suits groups of up to four tokens.
template <int kRows>
class Stream {
 public:
  BASALT_DEVICE explicit Stream(const RingPlan& plan) : plan_(plan), warp_(uniform_warp_index()) {
    if (lane_index() < plan.depth) barrier(lane_index()).init_for_copies(plan.bulk);
    __syncwarp();
  }

  // Starts the first copies.
  template <class Job>
  BASALT_DEVICE void fill(const Job& job) {
    if (warp_ >= plan_.num_warps) return;
    look_up(job, lane_index());
#pragma unroll 1
    for (int turn = 0; turn < plan_.depth && request(turn, turn); ++turn) {
    }
  }

  // In a cluster, the partial sums of all blocks go to the first, which alone finishes.
  template <class Job>
  BASALT_DEVICE void run(const Job& job, bool clustered = false) {
    float* own_partials = &at<float>(dynamic_shared() + plan_.partials_offset);
    float* partials = (clustered ? in_first_block(own_partials) : own_partials) + lane_index() / 4 * 2;
    const auto sync = [&] { clustered ? sync_cluster() : __syncthreads(); };
    int index = warp_ < plan_.num_warps ? warp_ : INT_MAX;
    int turn = 0;
    int slot = 0;
    int parity = 0;
#pragma unroll 1
    for (int first_task = 0; first_task < job.num_tasks; first_task += plan_.tasks_per_round.value()) {
      const int count = min(plan_.tasks_per_round.value(), job.num_tasks - first_task);
      if (first_task > 0) sync();
#pragma unroll 1
      for (; index < (first_task + count) * job.items_per_task.value(); index += plan_.num_warps) {
        const Work work = item_.work.of_lane(turn);
        barrier(slot).wait(parity);
        multiply(job, work, weights(slot), partials);
        request(turn + plan_.depth, slot);
        if (++slot == plan_.depth) {
          slot = 0;
          parity ^= 1;
        }
        // Half the lanes' items are done, so they move on.
        if (++turn % 16 == 0 && (lane_index() ^ turn) & 16) look_up(job, turn + 16 + lane_index() % 16);
      }
      sync();
      job.finish(first_task, count, own_partials);
    }
  }

 private:
  BASALT_DEVICE Barrier& barrier(int slot) const { return (&at<Barrier>(dynamic_shared()))[warp_ * kMaxDepth + slot]; }

  BASALT_DEVICE std::byte* weights(int slot) const {
    return dynamic_shared() + plan_.offset + (warp_ * plan_.depth + slot) * plan_.slot_bytes;
  }

  template <class Job>
  BASALT_DEVICE void look_up(const Job& job, int turn) {
    const int index = warp_ + turn * plan_.num_warps;
    const int task = index / job.items_per_task;
    item_.size_bytes = 0;
    if (task >= job.num_tasks) return;
    item_ = job.item(task, index % job.items_per_task);
    item_.work.move_partial(task % plan_.tasks_per_round * plan_.partials_per_task);
  }

  // Returns whether there is such an item.
  BASALT_DEVICE bool request(int turn, int slot) {
    const int size_bytes = __shfl_sync(kAllLanes, item_.size_bytes, turn);
    if (size_bytes == 0) return false;
    const uint64_t source = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(item_.source), turn);
    __syncwarp();
    barrier(slot).copy(weights(slot), reinterpret_cast<const std::byte*>(source), size_bytes, plan_.bulk, true);
    return true;
  }

  template <class Job>
  BASALT_DEVICE void multiply(const Job& job, const Work& work, const std::byte* weights, float* partials) {
    const Operand& operand = job.operand(work);
    const int t = lane_index() % 4;
    int first = 0;
    do {
      const auto column = [&](int index) { return job.column(work, min(first + index, work.num_columns() - 1)); };
      LaneInput<kRows> input;
      float* sums[kRows];
      input.numbers = job.input(work) + (operand.numbers_offset +
                                         column(lane_index() / 4 * kRows / 2).input_row * operand.numbers_stride +
                                         work.first_step() * operand.numbers_step_bytes + t * 16);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const Column own = column(t * kRows + r);
        input.scales[r] = job.input(work) + (operand.scale_offset + own.input_row * operand.scale_stride +
                                             work.first_step() * PreparedLayout::kScaleStepBytes);
        sums[r] = partials + (work.partial() + own.partial) * kTileRows;
      }
      const int num_results = work.num_columns() - first - t * kRows;
      const Codebook grid = {&at<uint32_t>(dynamic_shared() + operand.grid_offset), operand.matrix.grid.levels};
      dispatch(operand.matrix.format, [&]<class Format> {
        multiply_item<Format>(weights, work.num_steps(), input, grid, operand.num_partials == 1, sums, num_results);
      });
      first += 4 * kRows;
    } while (kRows == 2 && first < work.num_columns());
  }

  const RingPlan& plan_;
  int warp_;
  Item item_;  // Of the warp's turn that equals this lane modulo 32.
};

}  // namespace basalt::cuda::window
