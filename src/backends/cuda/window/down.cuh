#pragma once

// The second half of a window's expert layer: down and the weighted sum. A task is a tile of the output, from every
// group; its partial sums are those of each route's column, then of each token's. The blocks of a cluster take a task's
// items in turn.

#include "backends/cuda/window/job.cuh"

namespace basalt::cuda::window {

struct Down {
  SharedGroups shared;
  int rows;
  int tasks_per_cluster;
  int per_token;
  const float* route_weights;
  const float* shared_gate;
  Output output;
  Operand matrices[2];

  BASALT_DEVICE int first_tile(const Block& block) const { return block.cluster() * tasks_per_cluster; }
  BASALT_DEVICE int items_per_tile(int kind) const { return matrices[kind].items_per_tile.value(); }
  BASALT_DEVICE int num_shared_items() const { return shared.count * items_per_tile(kShared); }
  BASALT_DEVICE int first_partial(const Block& block, int kind, int column) const {
    return (kind == kShared ? block.table.num_routes * items_per_tile(kRouted) : 0) + column * items_per_tile(kind);
  }

  BASALT_DEVICE int num_tasks(const Block& block) const {
    return min(tasks_per_cluster, ceil_div(rows, kTileRows) - first_tile(block));
  }
  BASALT_DEVICE Divisor items_per_task(const Block& block) const {
    const int num_groups = block.table.num_routes > 0 ? block.table.count() : 0;
    const int num_items = num_shared_items() + num_groups * items_per_tile(kRouted);
    return Divisor((num_items + block.rank()) / block.part.ring.spread);
  }

  BASALT_DEVICE Item item(const Block& block, int task, int own_index) const {
    const int number = (own_index + 1) * block.spread() - 1 - block.rank();
    const int kind = number < num_shared_items() ? kShared : kRouted;
    const Operand& operand = matrices[kind];
    const int of_kind = kind == kShared ? number : number - num_shared_items();
    const int index = of_kind % operand.items_per_tile;
    const int group_index = of_kind / operand.items_per_tile;
    const Group group = kind == kShared ? shared.group(group_index) : block.table.groups()[group_index];
    return Item::of(operand, operand.matrix.tile(first_tile(block) + task, group.expert), index,
                    {group.size, group.first}, first_partial(block, kind, group.first) + index,
                    operand.items_per_tile.value());
  }

  BASALT_DEVICE void finish(const Block& block, const Round& round) const {
    // Usually a token has few routes and experts are narrow. Then all but the partial sums is known in advance.
    constexpr int kFewRoutes = 10;
    constexpr int kFewPartials = 3;
    struct Expected {
      Destination<float> destination;
      Partials partials;
      int first_route;
      int first_shared;
      float shared_weight;
      bool exists;
      uint32_t offsets[kFewRoutes / 2];  // Of each route's partial sums, in halves of words.
      float weights[kFewRoutes];
    };
    const int num_partials = opaque(items_per_tile(kRouted));
    const int num_shared_partials = opaque(items_per_tile(kShared));
    const int num_early = opaque(num_partials <= kFewPartials ? min(per_token, kFewRoutes) : 0);
    const int num_routes = opaque(per_token);
    const auto offset_of = [&](int route) { return block.table.columns()[route] * num_partials; };
    const auto expect = [&](unsigned i) {
      const int task = static_cast<int>(i / kTileRows) / block.num_tokens();
      const int token = static_cast<int>(i / kTileRows) % block.num_tokens();
      const int row = (first_tile(block) + round.task(task)) * kTileRows + i % kTileRows;
      const float logit = shared_gate != nullptr ? shared_gate[token] : 0;
      Expected result{{output, rows, token, min(row, rows - 1)},
                      round.partials(task, 0, i % kTileRows),
                      token * per_token,
                      first_partial(block, kShared, token),
                      1,
                      row < rows};
#pragma unroll
      for (int j = 0; j < kFewRoutes; ++j) {
        if (j >= num_early) continue;
        result.weights[j] = route_weights[result.first_route + j];
        result.offsets[j / 2] |= offset_of(result.first_route + j) << j % 2 * 16;
      }
      if (shared_gate != nullptr) result.shared_weight = opaque(sigmoid(logit));
      return result;
    };
    round.for_each(round.num_tasks * block.num_tokens().value() * kTileRows, expect, [&](const Expected& output) {
      float y = 0;
#pragma unroll
      for (int j = 0; j < kFewRoutes; ++j) {
        const float* first = output.partials.from(half_word(output.offsets[j / 2], j % 2));
        const float next = fmaf(output.weights[j], add_few<float, kTileRows, kFewPartials>(0, first, num_partials), y);
        if (j < num_early) y = next;
      }
#pragma unroll 1
      for (int route = output.first_route + num_early; route < output.first_route + num_routes; ++route) {
        const float sum = add_in_order<float, kTileRows, 4>(output.partials.from(offset_of(route)), num_partials);
        y = fmaf(route_weights[route], sum, y);
      }
      if (num_shared_partials > 0) {
        const float sum =
            add_in_order<float, kTileRows, 4>(output.partials.from(output.first_shared), num_shared_partials);
        y = fmaf(output.shared_weight, sum, y);
      }
      if (output.exists) output.destination.write(y);
    });
  }
};

}  // namespace basalt::cuda::window
