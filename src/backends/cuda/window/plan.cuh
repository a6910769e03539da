#pragma once

// The host's part of a window kernel: how its work is cut up, and what lies where in a block's shared memory.

#include <vector>

#include "backends/cuda/window/prepared.cuh"

namespace basalt::cuda::window {

inline constexpr int kMultiplyWarps = 12;
inline constexpr int kFetchWarps = 2;
inline constexpr int kFinishWarps = 2;
inline constexpr int kThreads = (kMultiplyWarps + kFetchWarps + kFinishWarps) * kWarpSize;
inline constexpr int kPartialBytes = kTileRows * sizeof(float);  // A partial sum has a float for each row of a tile.
inline constexpr int kMaxSlots = 4 * kMultiplyWarps;

// An item, as the warp that multiplies it is told. Places are offsets in shared memory.
struct alignas(16) Work {
  int numbers;  // Of the input's first row, at the item's first step.
  int scales;
  int row_stride;
  int partials;  // Of the first column.
  int partial_stride;
  int grid;
  int rows;  // A byte for each column that names its input row, if the job gathers them.
  uint8_t format;
  uint8_t num_steps;
  uint8_t num_columns;
  bool merged;
};

// What belongs to a place in the ring of weights.
struct Slot {
  Work work;
  Barrier full;
  Barrier empty;
};

struct Schedule {
  int num_tasks;
  Divisor items_per_task;
};

// What a block's warps tell each other. It comes first in shared memory.
struct Board {
  Slot slots[kMaxSlots];
  Schedule schedule;
  Barrier has_input;
};

// A matrix, and its input.
struct Operand {
  PackedMatrix matrix;
  RowLayout input;
  int input_offset = 0;
  int grid_offset = 0;
  int segment_shift = 0;  // A step's number, shifted, is its segment's.
  int item_steps = 0;
  Divisor items_per_tile;
  // An item that is a whole tile adds up its own segments, and leaves one partial sum for a row. Others leave one for
  // each segment.
  int num_partials = 0;
};

struct RingPlan {
  int offset = 0;
  int slot_bytes = 0;
  int num_slots = 0;  // A multiple of the next.
  int num_warps = 0;  // Those that multiply.
  int partials_offset = 0;
  int partial_bytes_per_task = 0;
  Divisor tasks_per_round;
  int pace = 0;  // The first items in flight at a time.
  bool bulk = false;
  bool fills_gpu = false;
};

class BlockPlan {
 public:
  explicit BlockPlan(const Queue& queue) : queue_(queue) {}

  int size_bytes() const { return size_bytes_; }

  int take(int size_bytes);

  // Gives a form its place in shared memory.
  Form place(Form form);

  // The best number of segments for an item, if the block has `num_tiles`.
  int item_segments(const PackedMatrix& matrix, int num_tiles) const;

  Operand operand(const PackedMatrix& matrix, const Form& input, int item_segments);
  // Float matrices have no fixed order of sums, so one that is too small to keep the warps busy gets half segments.
  Operand halved_operand(const PackedMatrix& matrix, const Form& input);

  // Takes the partial sums, and the rest of the memory for the ring, or as much as `num_tasks` can use.
  RingPlan ring(int num_tasks, int items_per_task, int partials_per_task, int min_partial_bytes = 0);

 private:
  int ring_budget_bytes() const;

  const Queue& queue_;
  int size_bytes_ = round_up(sizeof(Board), 128);
  int slot_bytes_ = 0;
  std::vector<Operand> operands_;
};

// A multiprocessor has room for two blocks, and two of one kernel would take twice as long. So the next kernel is
// usually let in only when the one before has left. But if a grid has a block on every multiprocessor, each has one
// place to give, and the next may come at once. A grid that is nearly that large is filled up with idle blocks.
bool fills_gpu(const Queue& queue, int num_blocks, bool follows_preparation);
Grid grid_of(const Queue& queue, int num_blocks, const RingPlan& ring, int shared_bytes);

// The forms that `matrices` need, with no places yet. Adds the kernel that prepares `rows`, unless they are so few that
// each block had better do it.
template <class Rows>
PreparedInput prepare(Queue& queue, const Rows& rows, int num_tokens, int num_streams,
                      std::span<const PackedMatrix> matrices);

// The one of an input's forms that a matrix needs.
const Form& form_for(const PreparedInput& input, const PackedMatrix& matrix);

// How many of a window's tokens one launch takes, given the input and the partial sums that a block may need for each.
int tokens_per_launch(const Queue& queue, int num_tokens, int input_bytes, int num_partials);

// The part of an operand that belongs to the tokens from `first` on.
PlainRows from_token(PlainRows rows, int first);
Output from_token(Output output, int num_rows, int first);

}  // namespace basalt::cuda::window
