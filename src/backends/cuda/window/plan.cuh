#pragma once

// The host's part of a window kernel: how its work is cut up, and what lies where in a block's shared memory.

#include <vector>

#include "backends/cuda/window/prepared.cuh"

namespace basalt::cuda::window {

inline constexpr int kMaxWarps = 12;
inline constexpr int kMaxThreads = kMaxWarps * kWarpSize;
inline constexpr int kMaxDepth = 8;

struct InputPlan {
  PreparedLayout layout;              // Of one stream.
  const std::byte* global = nullptr;  // Null if each block prepares the input itself.
  int offset = 0;                     // In shared memory; 0 if it stays in global memory.
  Divisor num_tokens;
};

// A matrix, and where its input lies within the prepared rows.
struct Operand {
  PackedMatrix matrix;
  int num_steps = 0;
  int grid_offset = 0;  // In shared memory.
  int item_steps = 0;
  Divisor items_per_tile;
  // An item that is a whole tile adds up its own segments, and leaves one partial sum for a row. Others leave one for
  // each segment.
  int num_partials = 0;

  int numbers_offset = 0;  // Of codes or bfloat16, as the matrix needs.
  int numbers_stride = 0;
  int numbers_step_bytes = 0;
  int scale_offset = 0;
  int scale_stride = 0;
};

struct RingPlan {
  int offset = 0;
  int slot_bytes = 0;
  int num_warps = 0;  // Those that take items.
  int depth = 0;
  int partials_offset = 0;
  int partials_per_task = 0;  // Each has a float for each row of a tile.
  Divisor tasks_per_round;
  bool bulk = false;
};

class BlockPlan {
 public:
  explicit BlockPlan(Queue& queue) : queue_(queue) {}

  int size_bytes() const { return size_bytes_; }
  int num_threads() const { return queue_.tuning().window_warps * kWarpSize; }

  int take(int size_bytes);

  // An input that some kernel prepares at `global`, or with none, each block for itself.
  InputPlan input(const PreparedLayout& layout, int num_tokens, const std::byte* global);

  // The best number of segments for an item, if the block has `num_segments` of each of `num_tiles`.
  int item_segments(const PackedMatrix& matrix, int num_tiles, int num_segments) const;

  // The block works on `num_segments` of each tile.
  Operand operand(const PackedMatrix& matrix, const PreparedLayout& input, int item_segments, int num_segments);

  // Takes the partial sums, and the rest of the memory for the ring, or as much as `num_tasks` can use.
  RingPlan ring(int num_tasks, int items_per_task, int partials_per_task, int min_bytes = 0);

 private:
  Queue& queue_;
  int size_bytes_ = kMaxWarps * kMaxDepth * sizeof(Barrier);  // The barriers come first.
  int slot_bytes_ = 0;
  std::vector<Operand> operands_;
};

// Adds the kernel that prepares `rows`, unless they are so few that each block had better do it, or its own one of
// `split` slices. Returns their place.
template <class Rows>
const std::byte* prepare(Queue& queue, const Rows& rows, const PreparedLayout& layout, int num_tokens, int num_streams,
                         int split = 1);

// How many of a window's tokens one launch takes, given the partial sums that a task may need for each.
int tokens_per_launch(int num_tokens, int partials_per_token);

// The part of an operand that belongs to the tokens from `first` on.
PlainRows from_token(PlainRows rows, int first);
Output from_token(Output output, int num_rows, int first);

}  // namespace basalt::cuda::window
