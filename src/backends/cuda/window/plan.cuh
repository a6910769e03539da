#pragma once

// The host's part of a window kernel: how its work is cut up, and what lies where in a block's shared memory.

#include <span>
#include <vector>

#include "backends/cuda/window/board.cuh"

namespace basalt::cuda::window {

// A matrix, and its input. An item is `item_steps` of a tile, and leaves one partial sum for each column.
struct Operand {
  PackedMatrix matrix;
  RowLayout input;
  int input_offset = 0;
  int num_steps = 0;
  int item_steps = 0;
  Divisor items_per_tile;

  int item_bytes() const { return item_steps * matrix.step_bytes; }
};

// A codebook, and its place.
struct GridCopy {
  const uint32_t* table;
  uint16_t offset;
  uint16_t size_bytes;
  Type type;
};

struct RingPlan {
  // Slot i belongs to warp i % num_warps.
  int offset = 0;
  int slot_bytes = 0;
  int num_slots = 0;
  int num_warps = 0;       // Those that multiply: all, unless there are fewer slots.
  int num_deep_warps = 0;  // Those with a slot more than the others.
  Divisor depths[2];       // The slots of the others, and theirs.
  int pace_items = 0;      // In flight while the earlier kernels run.
  int first_turns = 0;     // Those of the first page that can hold an item, or the end.
  bool bulk = false;

  // Two rounds' partial sums are kept, so that one is finished while the next is multiplied.
  int partials_offset = 0;
  int partial_bytes_per_task = 0;
  Divisor tasks_per_round;

  // The blocks of a cluster have the same tasks, which they finish in turn. Each multiplies some of a task's items, and
  // sends the partial sums on. They keep all rounds at once.
  Divisor spread;
  int square_bytes = 0;  // The sums of squares that a block is sent, for a norm.

  int num_grids = 0;
  GridCopy grids[4] = {};

  BASALT_DEVICE int grid_offset(Type type) const {
    int offset = grids[0].offset;
#pragma unroll
    for (const GridCopy& grid : grids) offset = grid.type == type ? grid.offset : offset;
    return offset;
  }

  void cut_into_slots(int size_bytes, int item_bytes);
};

// Of the task that a block finishes after `own_task` others.
BASALT_DEVICE unsigned partials_offset(const RingPlan& plan, int own_task) {
  const int round = plan.spread.value() > 1 ? 0 : own_task / plan.tasks_per_round;
  return plan.partials_offset + (own_task - (round & ~1) * plan.tasks_per_round.value()) * plan.partial_bytes_per_task;
}

// The most that a block has to do.
struct Load {
  int num_blocks;
  int num_tasks;
  int items_per_task;
  int partials_per_task;
  int threads_per_task;  // Those that can share in finishing one.
  int spread = 1;
};

class BlockPlan {
 public:
  explicit BlockPlan(const Queue& queue) : queue_(queue) {}

  int size_bytes() const { return size_bytes_; }

  // These come first, since they place the codebooks. The operand has no input yet.
  Operand operand(const PackedMatrix& matrix, int item_steps);

  int take(int size_bytes);

  // Gives a form its place in shared memory.
  Form place(Form form);

  // Takes the partial sums, and the rest of the memory for the ring, or as much as the load can use.
  RingPlan ring(const Load& load);

 private:
  const Queue& queue_;
  int size_bytes_ = round_up(sizeof(Board), 128);
  int item_bytes_ = 0;  // Of the largest.
  std::vector<GridCopy> grids_;
};

// A multiprocessor holds two blocks: one computes while the next kernel's stages its weights. Two of one kernel would
// take twice as long, and the GPU places blocks wherever there is room. So launches take more than half of the shared
// memory and of the registers by turns, and only unlike blocks fit together.
Grid grid_of(const Queue& queue, int num_blocks, int spread, int shared_bytes);

inline void connect(Operand& operand, const Form& input) {
  operand.input = input.layout;
  operand.input_offset = input.offset;
}

// Usually a segment. It fixes the order of a float matrix's sums, so it depends on nothing but the matrix.
int item_steps(const PackedMatrix& matrix);

// What an item costs a multiprocessor, as bytes to read. Decoding a narrow format takes longer than reading it.
int item_cost(const PackedMatrix& matrix);

// The forms that `matrices` need, with no places yet, for blocks that each take one of `spread` slices of the columns.
// Adds the kernel that prepares `rows`, unless they are so few that each block had better do it.
PreparedInput plan_input(Queue& queue, const PlainRows& rows, int num_tokens, std::span<const PackedMatrix> matrices,
                         int spread = 1);

// The one of an input's forms that a matrix needs.
const Form& form_for(const PreparedInput& input, const PackedMatrix& matrix);

// How many of a window's tokens one launch takes, given the input and the partial sums that a block may need for each.
int tokens_per_launch(const Queue& queue, int num_tokens, int input_bytes, int num_partials);

// The part of an operand that belongs to the tokens from `first` on.
PlainRows from_token(PlainRows rows, int first);
Output from_token(Output output, int num_rows, int first);

}  // namespace basalt::cuda::window
