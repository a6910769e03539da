#pragma once

// The first half of a window's expert layer: gate, up and the activation. A task is one unit of a group's hidden rows,
// so that it can quantize them: two tiles of gate and two of up.

#include "backends/cuda/window/job.cuh"

namespace basalt::cuda::window {

struct GateUp {
  static constexpr int kTiles = 4;

  SharedGroups shared;
  Divisor units[2];  // In the hidden row of each kind of expert, padding included.
  Divisor items_per_tile;
  Divisor items;  // Of a task.
  Divisor num_blocks;
  int max_groups;
  Router router;
  Form hidden[2];       // A row for each column.
  Operand matrices[4];  // Gate and up of each kind, all cut into items alike.

  struct Unit {
    int kind;
    int group;
    int index;
  };

  // The shared expert's units go to the last blocks, which have the fewest others.
  constexpr int num_shared_units() const { return shared.count * units[kShared].value(); }
  BASALT_DEVICE int num_shared_tasks(const Block& block) const {
    return (num_shared_units() + block.index) / num_blocks;
  }
  BASALT_DEVICE int num_tasks_with(const Block& block, int num_groups) const {
    return num_shared_tasks(block) +
           (num_groups * units[kRouted].value() + num_blocks.value() - 1 - block.index) / num_blocks;
  }

  BASALT_DEVICE Unit unit_of(const Block& block, int task) const {
    const int routed = task - num_shared_tasks(block);
    const int kind = routed < 0 ? kShared : kRouted;
    const int number =
        routed < 0 ? (task + 1) * num_blocks.value() - 1 - block.index : routed * num_blocks.value() + block.index;
    return {kind, number / units[kind], number % units[kind]};
  }

  BASALT_DEVICE int num_tasks(const Block& block) const { return num_tasks_with(block, max_groups); }
  BASALT_DEVICE Divisor items_per_task(const Block& /*block*/) const { return items; }

  BASALT_DEVICE Item item(const Block& block, int task, int index) const {
    const Unit unit = unit_of(block, task);
    const int tile = index / items_per_tile;
    const Operand& operand = matrices[2 * unit.kind + tile / 2];
    const Group group = shared.group(unit.group);
    Item item = Item::of(operand, operand.matrix.tile(min(2 * unit.index + tile % 2, operand.matrix.num_tiles() - 1)),
                         index % items_per_tile, {group.size, 0, group.tokens}, index, items.value());
    item.group = unit.kind == kRouted ? unit.group : -1;
    item.expert_bytes = operand.matrix.matrix_bytes();
    return item;
  }

  // A warp finishes a unit for one column, a row in each lane.
  BASALT_DEVICE void finish(const Block& block, const Round& round) const {
    struct Expected {
      UnitPlace place;  // Null if the group has no such column.
      Partials partials;
      float factor;
      bool is_padding;
    };
    const int num_partials = opaque(items_per_tile.value());
    // Every task's first column comes first, since most groups have no other.
    const Divisor& num_tasks = block.part.ring.tasks_per_round;
    const auto expect = [&](int i) {
      const int task = i % num_tasks;
      const int column = i / num_tasks;
      if (task >= round.num_tasks) return Expected{};
      const Unit unit = unit_of(block, round.task(task));
      const Group group = unit.kind == kShared ? shared.group(unit.group) : block.table.groups()[unit.group];
      if (column >= group.size) return Expected{};
      const Form& form = hidden[unit.kind];
      const int tile = column * kTiles + lane_index() / kTileRows;
      const int token = unit.kind == kShared ? group.first + column : group.tokens >> 8 * column & 0xFF;
      UnitPlace place = form.layout.place_of(form.global + (group.first + column) * form.layout.stride,
                                             unit.index * kUnitSize + lane_index());
      compute_now(place.number);
      compute_now(place.scale);
      return Expected{place, round.partials(task, tile * num_partials, lane_index() % kTileRows), block.factor(token),
                      opaque(unit.index * kUnitSize >= matrices[2 * unit.kind].matrix.rows) != 0};
    };
    round.for_each<kWarpSize>(num_tasks.value() * shared.size, expect, [&](const Expected& output) {
      if (output.place.number == nullptr) return;
      float gate = 0;
      float up = 0;
      constexpr int kBatch = 10;
      int done = 0;
#pragma unroll 1
      do {
        gate = add_few<float, kTileRows, kBatch>(gate, output.partials.from(done), num_partials - done);
        up = add_few<float, kTileRows, kBatch>(up, output.partials.from(2 * num_partials + done), num_partials - done);
      } while ((done += kBatch) < num_partials);
      const float value = silu(gate * output.factor) * (up * output.factor);
      output.place.store(output.is_padding ? 0 : value);
    });
  }
};

}  // namespace basalt::cuda::window
