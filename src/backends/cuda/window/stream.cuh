#pragma once

// The skeleton of every window kernel.
//
// A block has *tasks*, each of which ends in some outputs, and a task has *items*: a few segments of one tile. These
// kernels last microseconds, and a lone warp needs about seven cycles for an instruction, so the warps have three roles
// that keep all bookkeeping off the path from the previous kernel's end to this one's:
//
//   - Fetching warps work out the items and copy their weights into a ring in shared memory, a lane to each slot. They
//     start while the previous kernel still runs.
//   - Multiplying warps prepare the input, then take the items in turn and leave partial sums in shared memory.
//   - Finishing warps get ready to write a round of tasks meanwhile, and then add its partial sums in the order of
//     ops/arithmetic.h.
//
// A job describes a block's work:
//
//   - `kGathers`: whether its items list their input rows.
//   - `kRoutes`: whether its schedule depends on the previous kernel.
//   - `schedule(whole)`, which the helper warps call together; with kRoutes, first for the part that is known early.
//   - `acquire_input()`, which the multiplying warps call. It awaits the earlier kernels.
//   - `item(task, index)` and `finish(round)`.

#include "backends/cuda/window/plan.cuh"
#include "backends/cuda/window/segment.cuh"

namespace basalt::cuda::window {

inline constexpr int kMultiplyThreads = kMultiplyWarps * kWarpSize;
inline constexpr int kFinishThreads = kFinishWarps * kWarpSize;
inline constexpr int kHelperWarps = kFetchWarps + kFinishWarps;

// Helpers are the finishing and then the fetching warps, which come after the others.
BASALT_DEVICE int helper_thread() { return threadIdx.x - kMultiplyThreads; }
BASALT_DEVICE void sync_helpers() { NamedBarrier{1, kHelperWarps * kWarpSize}.sync(); }

struct Item {
  const std::byte* source;
  int size_bytes;
  Work work;

  // Item `index` of a tile, for columns from `first_row` of the input. The first column's partial sums start at number
  // `partial` of the task's, and each column's are `partials_per_column` further.
  BASALT_DEVICE static Item of(const Operand& operand, const std::byte* tile, int index, int first_row, int num_columns,
                               int partial, int partials_per_column) {
    const int step = index * operand.item_steps;
    const int num_steps = min(operand.item_steps, operand.matrix.num_steps() - step);
    const int row = operand.input_offset + first_row * operand.input.stride;
    return {tile + step * operand.matrix.step_bytes,
            num_steps * operand.matrix.step_bytes,
            {.numbers = row + step * operand.input.step_bytes,
             .scales = row + operand.input.scales_offset + step * RowLayout::kScaleStepBytes,
             .row_stride = operand.input.stride,
             .partials = (partial + (step >> operand.segment_shift)) * kPartialBytes,
             .partial_stride = partials_per_column * kPartialBytes,
             .grid = operand.grid_offset,
             .format = operand.matrix.format,
             .num_steps = static_cast<uint8_t>(num_steps),
             .num_columns = static_cast<uint8_t>(num_columns),
             .merged = operand.num_partials == 1}};
  }
};

// What a block without work does in a grid that fills the GPU: it holds its place until the next kernel has one on
// every multiprocessor.
BASALT_DEVICE void stand_by() {
  allow_next_kernel();
  await_earlier_kernels();
  __nanosleep(2000);
}

// A few tasks whose partial sums are on their way.
struct Round {
  int first_task;
  int num_tasks;
  const float* partials;
  NamedBarrier ready;

  // The finishing threads share out `count` outputs, `width` threads to each. `expect(i)` gets ready for one, and
  // `write(i, expected)` then has the partial sums.
  template <int kWidth = 1, class Expect, class Write>
  BASALT_DEVICE void for_each(int count, Expect expect, Write write) const {
    const int first = helper_thread() / kWidth;
#pragma unroll 1
    for (int i = first; i == first || i < count; i += kFinishThreads / kWidth) {
      const auto expected = expect(min(i, count - 1));
      if (i == first) {
        __syncwarp();
        ready.sync();
      }
      if (i < count) write(i, expected);
    }
    __syncwarp();
  }
};

// A row's result, or four rows', from the first of the partial sums.
template <class Value = float>
BASALT_DEVICE Value add_partials(const float* first, const Operand& operand) {
  return operand.num_partials == 1 ? at<Value>(first) : add_in_order<Value, kTileRows>(first, operand.num_partials);
}

// The multiplying warps start a copy to shared memory.
BASALT_DEVICE void stage(int offset, const void* from, int size_bytes) {
#pragma unroll 1
  for (int i = threadIdx.x * 16; i < size_bytes; i += kMultiplyThreads * 16)
    copy_16_async(dynamic_shared() + offset + i, static_cast<const std::byte*>(from) + i);
}

// Shared memory beats the cache for every codebook, and the copy is made while earlier kernels run.
BASALT_DEVICE void stage_grid(const Operand& operand) {
  stage(operand.grid_offset, operand.matrix.grid, operand.matrix.grid_bytes);
}

BASALT_DEVICE void stage_form(const Form& form, int stream = 0) {
  stage(form.offset, form.global + stream * form.size_bytes, form.size_bytes);
}

// Awaits the earlier kernels, and prepares one stream of the input or fetches it.
template <class Rows>
BASALT_DEVICE void acquire(const PreparedInput& input, const Rows& rows, int stream = 0) {
  if (input.forms[0].global == nullptr) {
    const auto row = [](const Form& form, int token) { return form.shared_row(token); };
    return prepare_items(input, rows, stream, kMultiplyWarps - 1 - uniform_warp_index(), kMultiplyWarps, row);
  }
  await_earlier_kernels();
  for (const Form& form : input.forms) stage_form(form, stream);
}

// One item. kRows is that of LaneInput: 1 suits groups of up to four tokens.
template <int kRows, bool kGathers>
BASALT_DEVICE void multiply(const Work work, int weights_offset) {
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  int first = 0;
  do {
    const auto row_offset = [&](int column) {
      column = min(first + column, work.num_columns - 1);
      return (kGathers ? at<uint8_t>(dynamic_shared() + work.rows + column) : column) * work.row_stride;
    };
    LaneInput<kRows> input{dynamic_shared() + work.numbers + row_offset(g * kRows / 2) + t * 16};
    float* partials[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      input.scales[r] = dynamic_shared() + work.scales + row_offset(t * kRows + r);
      partials[r] =
          &at<float>(dynamic_shared() + work.partials + (first + t * kRows + r) * work.partial_stride) + 2 * g;
    }
    dispatch(uniform(work.format), [&]<class Format> {
      multiply_item<Format>(dynamic_shared() + weights_offset, work.num_steps, input,
                            &at<uint32_t>(dynamic_shared() + work.grid), work.merged, partials,
                            work.num_columns - first - t * kRows);
    });
    first += 4 * kRows;
  } while (kRows == 2 && first < work.num_columns);
}

template <int kRows, class Job>
class Stream {
 public:
  BASALT_DEVICE static void run(const RingPlan& plan, Job job) {
    if (plan.fills_gpu && !Job::kRoutes) allow_next_kernel();
    const int warp = uniform_warp_index();
    if (threadIdx.x < plan.num_slots) {
      slot(threadIdx.x).full.init_for_copies(plan.bulk);
      slot(threadIdx.x).empty.init(1);
    }
    if (threadIdx.x == 0) board().has_input.init(1);
    __syncthreads();
    if (warp < kMultiplyWarps) return multiply_items(plan, job, warp);

    const bool fetches = warp >= kMultiplyWarps + kFinishWarps;
    Fetcher fetcher;
    Schedule schedule;
#pragma unroll 1
    for (int pass = Job::kRoutes ? 0 : 1; pass < 2; ++pass) {
      schedule = job.schedule(pass == 1);
      if (fetches) fetcher.run(plan, job, schedule, pass == 1);
    }
    if (!fetches) return finish_rounds(plan, job, schedule);
    commit_copies();
    await_copies<0>();
  }

 private:
  static constexpr int kMeeting = kMultiplyThreads + kFinishThreads;

  BASALT_DEVICE static Board& board() { return at<Board>(dynamic_shared()); }
  BASALT_DEVICE static Slot& slot(int index) { return board().slots[index]; }
  BASALT_DEVICE static int weights_offset(const RingPlan& plan, int index) {
    return plan.offset + index * plan.slot_bytes;
  }
  BASALT_DEVICE static NamedBarrier input_ready() { return {2, kMeeting}; }
  BASALT_DEVICE static NamedBarrier partials_ready(int round) { return {3 + (round & 1), kMeeting}; }
  BASALT_DEVICE static NamedBarrier partials_free(int round) { return {5 + (round & 1), kMeeting}; }

  BASALT_DEVICE static int partials_offset(const RingPlan& plan, int task) {
    const int place = task % plan.tasks_per_round + (task / plan.tasks_per_round & 1) * plan.tasks_per_round.value();
    return plan.partials_offset + place * plan.partial_bytes_per_task;
  }

  // A lane looks after one slot.
  struct Fetcher {
    int own = min(lane_index() * kFetchWarps + warp_index() % kFetchWarps, kMaxSlots);
    int index = own;
    int parity = 1;  // Of the phase of `empty` that frees the slot for item `index`.

    BASALT_DEVICE void run(const RingPlan& plan, const Job& job, const Schedule& schedule, bool is_whole) {
      const int num_items = own < plan.num_slots ? min(schedule.num_tasks * schedule.items_per_task.value(),
                                                       is_whole ? INT_MAX : plan.num_slots)
                                                 : 0;
      // A flood of requests would hold up the running kernel's own loads and stores, so early ones follow each other.
      const auto may_start = [&] {
        if (index >= plan.num_slots) return slot(own).empty.has_passed(parity);
        return own < plan.pace || (Job::kRoutes && is_whole) || board().has_input.has_passed(0) ||
               slot(own - plan.pace).full.has_passed(0);
      };
      while (__any_sync(kAllLanes, index < num_items)) {
        Item item;
        if (index < num_items) {
          const int task = index / schedule.items_per_task;
          item = job.item(task, index % schedule.items_per_task);
          item.work.partials += partials_offset(plan, task);
        }
        bool starts;
        while (!__any_sync(kAllLanes, starts = index < num_items && may_start())) __nanosleep(32);
        if (starts) slot(own).work = item.work;
        Copy{dynamic_shared() + weights_offset(plan, own), item.source, item.size_bytes, &slot(own).full}.start(
            starts, plan.bulk, true);
        if (starts) {
          index += plan.num_slots;
          parity ^= 1;
        }
      }
    }
  };

  BASALT_DEVICE static void multiply_items(const RingPlan& plan, const Job& job, int warp) {
    job.acquire_input();
    allow_next_kernel();
    commit_copies();
    await_copies<0>();
    input_ready().sync();
    if (threadIdx.x == 0) board().has_input.arrive();

    const int items_per_task = uniform(board().schedule.items_per_task.value());
    const int num_items = uniform(board().schedule.num_tasks) * items_per_task;
    const int items_per_round = plan.tasks_per_round.value() * items_per_task;
    int index = warp < plan.num_warps ? warp : INT_MAX;
    int place = warp;
    int parity = 0;
#pragma unroll 1
    for (int round = 0; round * items_per_round < num_items; ++round) {
      if (round >= 2) partials_free(round).sync();
#pragma unroll 1
      for (; index < min((round + 1) * items_per_round, num_items); index += plan.num_warps) {
        slot(place).full.wait(parity);
        multiply<kRows, Job::kGathers>(slot(place).work, weights_offset(plan, place));
        __syncwarp();
        if (lane_index() == 0) slot(place).empty.arrive();
        place += plan.num_warps;
        if (place >= plan.num_slots) {
          place = warp;
          parity ^= 1;
        }
      }
      partials_ready(round).arrive();
    }
  }

  BASALT_DEVICE static void finish_rounds(const RingPlan& plan, const Job& job, const Schedule& schedule) {
    if (helper_thread() == 0) board().schedule = schedule;
    await_earlier_kernels();
    input_ready().sync();
    const int per_round = plan.tasks_per_round.value();
#pragma unroll 1
    for (int round = 0; round * per_round < schedule.num_tasks; ++round) {
      const int first = round * per_round;
      job.finish(Round{first, min(per_round, schedule.num_tasks - first),
                       &at<float>(dynamic_shared() + partials_offset(plan, first)), partials_ready(round)});
      if (first + 2 * per_round < schedule.num_tasks) partials_free(round).arrive();
    }
  }
};

}  // namespace basalt::cuda::window
