#pragma once

// A multiplying warp's way through its items.
//
// The warps of a block take its items in turn, and each fetches its own weights, into its own slots of the ring.
// Bookkeeping costs a warp about ten cycles an instruction, so it is done for a *page* of turns at a time, a turn in
// each lane. A few warps write everyone's first page, before the input is there.

#include "backends/cuda/window/job.cuh"
#include "backends/cuda/window/segment.cuh"

namespace basalt::cuda::window {

class Page {
 public:
  BASALT_DEVICE Page(const RingPlan& ring, int warp) : ring_(ring), warp_(warp) {}

  // Among the block's items, that of the warp's turn number `turn`.
  BASALT_DEVICE int number_of(int turn) const {
    return warp_ < ring_.num_warps ? warp_ + turn * ring_.num_warps : kNoItem;
  }

  // Writes the page's entry number `index`. It is that of `turn`, whose item belongs to `task`.
  BASALT_DEVICE void write(int index, int turn, const Item& item, int task, int num_tasks, int num_turns) const {
    const bool exists = task < num_tasks;
    source(index) = {item.source, static_cast<uint16_t>(exists ? item.size_bytes : 0),
                     static_cast<int16_t>(exists ? item.group : -1), item.expert_bytes};
    if (index > kPageItems) return;

    const int slot = warp_ + turn % depth() * ring_.num_warps;
    const int own_task = task / ring_.spread;
    const int round = own_task / ring_.tasks_per_round;
    const bool sends = ring_.spread.value() > 1;
    ClusterPlace partials =
        ClusterPlace::here(dynamic_shared() + partials_offset(ring_, own_task) + item.partial * kPartialBytes,
                           board().summed[sends && exists ? round : 0]);
    if (sends) partials = partials.in_block(task % ring_.spread);
    const int next = index + depth().value();
    const int next_offset = offsetof(Board, sources) + (warp_ * kPageTurns + next) * sizeof(Source);

    // A cluster's warps do not meet between rounds.
    const uint32_t format = index == kPageItems ? Work::kEndOfPage : item.format;
    work(index) = {{exists ? format | (sends ? 0 : round << 8) : end(num_tasks), item.row_stride,
                    static_cast<uint8_t>(slot), static_cast<uint8_t>(turn / depth() & 1), item.num_steps,
                    item.num_columns, static_cast<uint16_t>(item.partials_per_column * kPartialBytes),
                    static_cast<uint16_t>(next < num_turns ? next_offset : 0)},
                   {weights_offset(slot), item.numbers, item.scales, item.rows},
                   partials};
  }

  // Gives the items their groups, of which there may be fewer than the page was written for.
  BASALT_DEVICE void route(const GroupTable& table, int num_tasks, int num_turns) const {
    if (const int index = lane_index(); index < num_turns) {
      const Source own = source(index);
      if (own.size_bytes == 0 || own.group >= table.count()) {
        source(index).size_bytes = 0;
        if (index <= kPageItems) work(index).head.format_and_round = end(num_tasks);
      } else if (own.group >= 0) {
        const Group group = table.groups()[own.group];
        source(index).data = own.data + int64_t{group.expert} * own.expert_bytes;
        if (index <= kPageItems) work(index).head.num_columns = group.size;
        if (index <= kPageItems) work(index).operands.rows = group.tokens;
      }
    }
    __syncwarp();
  }

  // Fills the warp's slots from the first page: with the items that need no routes, or with the others, which follow
  // them. The first are asked for while the earlier kernels run, and a flood of requests would hold up their loads and
  // stores, so each waits for one before it.
  BASALT_DEVICE void fill(bool routed) const {
#pragma unroll 1
    for (int turn = 0, slot = warp_; slot < ring_.num_slots; ++turn, slot += ring_.num_warps) {
      const Source next = source(turn);
      if (__any_sync(kAllLanes, next.size_bytes == 0 || (!routed && next.group >= 0))) return;
      if (routed && __any_sync(kAllLanes, next.group < 0)) continue;
      if (!routed && slot >= ring_.pace_items && !__any_sync(kAllLanes, board().woken.has_passed(0)))
        board().landed[slot - ring_.pace_items].wait(0);
      copy_once(dynamic_shared() + weights_offset(slot), next.data, next.size_bytes, board().landed[slot], ring_.bulk);
    }
  }

 private:
  static constexpr int kNoItem = 1 << 22;

  BASALT_DEVICE Work& work(int index) const { return board().pages[warp_][index]; }
  BASALT_DEVICE Source& source(int index) const { return board().sources[warp_][index]; }
  BASALT_DEVICE const Divisor& depth() const { return ring_.depths[warp_ < ring_.num_deep_warps]; }

  // It belongs to the round after the last.
  BASALT_DEVICE uint32_t end(int num_tasks) const {
    const int num_rounds = (num_tasks + ring_.tasks_per_round.value() - 1) / ring_.tasks_per_round;
    return Work::kEnd | (ring_.spread.value() > 1 ? 0 : num_rounds << 8);
  }

  BASALT_DEVICE int weights_offset(int slot) const { return ring_.offset + slot * ring_.slot_bytes; }

  const RingPlan& ring_;
  int warp_;
};

// Multiplies an item, and gives its slot to a later one. kRows is that of LaneInput: 1 suits up to four columns.
template <class Format, int kRows>
BASALT_DEVICE void multiply(const Work& work, uint4 head, const RingPlan& ring, Owner owner, const Codebook& grid) {
  const Work::Head fields = at<Work::Head>(&head);
  const Work::Operands operands = work.operands;
  const int g = owner.pair;
  const int t = owner.lane % 4;
  Barrier& landed = board().landed[fields.slot];
  landed.wait(fields.parity);
  int first = 0;
#pragma unroll 1
  do {
    const auto row_offset = [&](int column) {
      const int row =
          kRows == 1 ? permute(operands.rows, 0, 0x4440 + column) : min(first + column, fields.num_columns - 1);
      return row * fields.row_stride;
    };
    int numbers = operands.numbers + row_offset(kRows == 1 ? owner.lane / 8 : g) + t * 16;
    // The zeros are read from other banks than the neighbours' codes.
    if (kPairsHalves<Format, kRows> && !feeds_its_half(owner.lane))
      numbers = offsetof(Board, zeros) + (numbers + 64 & 127);
    LaneInput<kRows> input{dynamic_shared() + numbers};
#pragma unroll
    for (int r = 0; r < kRows; ++r) input.scales[r] = dynamic_shared() + operands.scales + row_offset(t * kRows + r);

    const LaneSums<kRows> sums =
        multiply_segment<Format>(dynamic_shared() + operands.weights, fields.num_steps, input, owner, grid);
    const ClusterPlace partials = work.partials;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int column = first + t * kRows + r;
      partials.put(column * fields.partial_stride + g * sizeof(float2), sums.of_row[r], column < fields.num_columns,
                   ring.spread.value() > 1);
    }
    first += 4 * kRows;
  } while (kRows == 2 && __all_sync(kAllLanes, first < fields.num_columns));

  if (__all_sync(kAllLanes, fields.next == 0)) return;
  const Source next = at<Source>(dynamic_shared() + fields.next);
  __syncwarp();
  if (__any_sync(kAllLanes, next.size_bytes > 0))
    copy_once(dynamic_shared() + work.operands.weights, next.data, next.size_bytes, landed, ring.bulk);
}

}  // namespace basalt::cuda::window
