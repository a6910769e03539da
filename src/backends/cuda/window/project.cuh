#pragma once

// Dense matrices times a window. A task is a tile, and each part of the launch works on one target. The blocks of a
// cluster each take a slice of the columns.

#include "backends/cuda/window/job.cuh"

namespace basalt::cuda::window {

inline constexpr int kMaxParts = 8;

struct Projection {
  Operand operand;
  Output output;
  int tiles_per_cluster;
  Divisor slice_items;
  Divisor last_slice_items;
  bool writes_fours;

  BASALT_DEVICE int first_tile(const Block& block) const { return block.cluster() * tiles_per_cluster; }

  BASALT_DEVICE int num_tasks(const Block& block) const {
    return min(tiles_per_cluster, operand.matrix.num_tiles() - first_tile(block));
  }
  BASALT_DEVICE Divisor items_per_task(const Block& block) const {
    return block.rank() + 1 < block.spread() ? slice_items : last_slice_items;
  }

  BASALT_DEVICE Item item(const Block& block, int task, int index) const {
    const int first = block.rank() * slice_items.value();
    return Item::of(operand, operand.matrix.tile(first_tile(block) + task), first + index, {block.num_tokens().value()},
                    first + index, operand.items_per_tile.value(), first * operand.item_steps);
  }

  BASALT_DEVICE void finish(const Block& block, const Round& round) const {
    writes_fours ? finish<float4>(block, round) : finish<float>(block, round);
  }

  template <class Value>
  BASALT_DEVICE void finish(const Block& block, const Round& round) const {
    constexpr unsigned kWidth = sizeof(Value) / sizeof(float);
    constexpr unsigned kPerColumn = kTileRows / kWidth;
    struct Expected {
      Destination<Value> destination;
      Partials partials;
      float factor;
      bool exists;
    };
    const int num_partials = opaque(operand.items_per_tile.value());
    const int num_rows = operand.matrix.rows;
    const auto expect = [&](unsigned i) {
      const int column = i / kPerColumn;  // Over tasks and tokens.
      const int token = column % block.num_tokens();
      const int within = i % kPerColumn * kWidth;
      const int row = (first_tile(block) + round.task(column / block.num_tokens())) * kTileRows + within;
      const Destination<Value> destination(output, num_rows, token, min(row, num_rows - static_cast<int>(kWidth)));
      const float factor = block.factor(token);
      if (row == 0 && block.rows.factors != nullptr)
        block.rows.factors[token * block.rows.num_streams + block.part.stream] = factor;
      return Expected{destination, round.partials(0, column * num_partials, within), factor, row < num_rows};
    };
    round.for_each(round.num_tasks * block.num_tokens().value() * kPerColumn, expect, [&](const Expected& output) {
      const Value sum = add_in_order<Value, kTileRows>(output.partials.from(0), num_partials);
      if (output.exists) output.destination.write(scale(output.factor, sum));
    });
  }
};

}  // namespace basalt::cuda::window
