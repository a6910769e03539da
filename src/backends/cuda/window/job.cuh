#pragma once

// What the window kernel asks of a job, and what it offers.
//
// A block has *tasks*, each of which ends in some outputs, and a task has *items*: at most a segment of one tile. Each
// item leaves a partial sum for each of its columns. A job has these members, all of which take the Block:
//
//   - `num_tasks`, those of the whole cluster, and `items_per_task`, those of this block. GateUp's first is a bound,
//     since it is asked before the routes are known.
//   - `item(task, index)`.
//   - `finish(round)`, which adds the partial sums in the order of ops/arithmetic.h and writes the outputs.

#include "backends/cuda/window/groups.cuh"

namespace basalt::cuda::window {

// The plan of some of a launch's blocks.
struct Part {
  RingPlan ring;
  PreparedInput input;
  int stream = 0;
  int first_block = 0;
};

struct Block {
  int index;
  int part_index;
  const Part& part;
  const PlainRows& rows;
  const GroupTable& table;

  BASALT_DEVICE int spread() const { return part.ring.spread.value(); }
  BASALT_DEVICE int rank() const { return index % part.ring.spread; }
  BASALT_DEVICE int cluster() const { return (index - part.first_block) / part.ring.spread; }
  BASALT_DEVICE const Divisor& num_tokens() const { return part.input.num_tokens; }

  // What a token's results must be multiplied by. It waits for the input.
  BASALT_DEVICE float factor(int token) const {
    if (!has_norm(rows)) return 1;
    board().has_squares.wait(0);
    return inverse_rms(add_in_order<float, 1>(part.input.squares(token, 0), part.input.num_segments), rows.width,
                       rows.norm.epsilon);
  }
};

// The input rows that an item multiplies.
struct Columns {
  int count = 0;
  int first_row = 0;
  uint32_t rows = 0x03020100;  // For four or fewer, the rows from there.
};

struct Item {
  const std::byte* source;
  int size_bytes;
  int numbers;  // See Work.
  int scales;
  int row_stride;
  uint32_t rows;
  int format;
  uint8_t num_steps;
  uint8_t num_columns;
  int partial;              // The first column's, among the task's.
  int partials_per_column;  // From there to the next column's.
  int group = -1;           // If it has one, the item is that of expert 0 until the routes are known.
  int expert_bytes = 0;

  // Item `index` of a tile. The block's slice of the input starts at `first_step`.
  BASALT_DEVICE static Item of(const Operand& operand, const std::byte* tile, int index, Columns columns, int partial,
                               int partials_per_column, int first_step = 0) {
    const int step = index * operand.item_steps;
    const int num_steps = min(operand.item_steps, operand.num_steps - step);
    const int row = operand.input_offset + columns.first_row * operand.input.stride;
    return {tile + step * operand.matrix.step_bytes,
            num_steps * operand.matrix.step_bytes,
            row + (step - first_step) * operand.input.step_bytes,
            row + operand.input.scales_offset + (step - first_step) * RowLayout::kScaleStepBytes,
            operand.input.stride,
            permute(columns.rows, 0, 0x3210 & ~(0xFFFF << 4 * min(columns.count, 4))),
            operand.matrix.format,
            static_cast<uint8_t>(num_steps),
            static_cast<uint8_t>(columns.count),
            partial,
            partials_per_column};
  }
};

// A row's partial sums in shared memory, one after another.
struct Partials {
  int offset;

  BASALT_DEVICE const float* from(int index) const {
    return &at<float>(dynamic_shared() + offset + index * kPartialBytes);
  }
};

// A few tasks whose partial sums are on their way.
struct Round {
  int first_task;
  int spread;  // From one of them to the next.
  int num_tasks;
  unsigned offset;
  int bytes_per_task;
  Barrier& summed;
  int parity;

  BASALT_DEVICE int task(int index) const { return first_task + index * spread; }
  // Of row `row` of a task's partial sum number `partial`.
  BASALT_DEVICE Partials partials(int index, int partial, int row) const {
    return {opaque(offset + index * bytes_per_task + partial * kPartialBytes + row * sizeof(float))};
  }

  // The finishing threads share out `count` outputs, kWidth threads to each. `expect(i)` gets ready for one, and
  // `write(expected)` then has the partial sums.
  template <int kWidth = 1, class Expect, class Write>
  BASALT_DEVICE void for_each(int count, Expect expect, Write write) const {
#pragma unroll 1
    for (int i = finishing_thread() / kWidth; i < count; i += kFinishThreads / kWidth) {
      const auto expected = expect(i);
      summed.wait(parity);
      write(expected);
    }
  }
};

}  // namespace basalt::cuda::window
