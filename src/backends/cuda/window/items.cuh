#pragma once

// A multiplying warp's way through its items.
//
// The warps of a block take its items in turn, and each fetches its own weights, into its own slots of the ring.
// Bookkeeping costs a warp about ten cycles an instruction, so it is done for a *page* of items at a time, an item in
// each lane, and mostly before the input is there.

#include "backends/cuda/window/job.cuh"
#include "backends/cuda/window/segment.cuh"

namespace basalt::cuda::window {

// The weights of a lane's item. Without a size there is no item.
struct alignas(16) Source {
  const std::byte* data;
  uint16_t size_bytes;
  int16_t group;  // See Item.
  int expert_bytes;
};
static_assert(sizeof(Source) == kSourceBytes);

class Page {
 public:
  BASALT_DEVICE Page(const RingPlan& ring, int warp) : ring_(ring), warp_(warp) {}

  // Among the block's items, that of the warp's turn number `turn`.
  BASALT_DEVICE int number_of(int turn) const {
    return warp_ < ring_.num_warps ? warp_ + turn * ring_.num_warps : kNoItem;
  }

  // Each lane comes with the item of one turn, which belongs to `task`, and the first lanes' make the page.
  BASALT_DEVICE Source write(int turn, const Item& item, int task, int num_tasks) const {
    const bool exists = task < num_tasks;
    const int slot = warp_ + turn % depth() * ring_.num_warps;
    const int own_task = task / ring_.spread;
    const int round = own_task / ring_.tasks_per_round;
    const bool sends = ring_.spread.value() > 1;
    ClusterPlace partials =
        ClusterPlace::here(dynamic_shared() + partials_offset(ring_, own_task) + item.partial * kPartialBytes,
                           board().received[sends && exists ? round : 0]);
    if (sends) partials = partials.in_block(task % ring_.spread);

    // A cluster's warps do not meet between rounds.
    const uint32_t format = lane_index() == kPageItems ? Work::kEndOfPage : item.format;
    if (is_on_page()) {
      own() = {{exists ? format | (sends ? 0 : round << 8) : end(num_tasks), item.row_stride,
                static_cast<uint8_t>(slot), static_cast<uint8_t>(turn / depth() & 1), item.num_steps, item.num_columns,
                static_cast<uint16_t>(item.partials_per_column * kPartialBytes)},
               {weights_offset(slot), item.numbers, item.scales, item.rows},
               {partials}};
    }
    return {item.source, static_cast<uint16_t>(exists ? item.size_bytes : 0),
            static_cast<int16_t>(exists ? item.group : -1), item.expert_bytes};
  }

  // Gives the items their groups, of which there may be fewer than the page was written for.
  BASALT_DEVICE void route(Source& source, const GroupTable& table, int num_tasks) const {
    if (source.group >= table.count()) source.size_bytes = 0;
    if (source.size_bytes == 0) {
      if (is_on_page()) own().head.format_and_round = end(num_tasks);
    } else if (source.group >= 0) {
      const Group group = table.groups()[source.group];
      source.data += int64_t{group.expert} * source.expert_bytes;
      if (is_on_page()) own().head.num_columns = group.size;
      if (is_on_page()) own().operands.rows = group.tokens;
    }
  }

  // Fills the warp's slots from the first page. While the earlier kernels run, a flood of requests would hold up their
  // loads and stores, so each waits for one before it.
  BASALT_DEVICE void fill(const Source& source) const {
    const int count = min(__popc(__ballot_sync(kAllLanes, source.size_bytes > 0)), depth().value());
#pragma unroll 1
    for (int turn = 0, slot = warp_; turn < count; ++turn, slot += ring_.num_warps) {
      const Copy copy{dynamic_shared() + weights_offset(slot), shuffle(source.data, turn),
                      __shfl_sync(kAllLanes, int{source.size_bytes}, turn), &board().landed[slot]};
      if (slot >= ring_.pace_items && !__any_sync(kAllLanes, board().woken.has_passed(0)))
        board().landed[slot - ring_.pace_items].wait(0);
      copy.start_together(ring_.bulk);
    }
  }

  // Tells each item which gets its slot next.
  BASALT_DEVICE void link(const Source& source) const {
    const int next = lane_index() + depth().value();
    const std::byte* data = shuffle(source.data, next);
    const int size_bytes = __shfl_sync(kAllLanes, int{source.size_bytes}, next);
    if (is_on_page()) own().head.next_bytes = size_bytes;
    if (is_on_page()) own().tail.next_source = data;
    __syncwarp();
  }

 private:
  static constexpr int kNoItem = 1 << 22;

  BASALT_DEVICE static const std::byte* shuffle(const std::byte* pointer, int lane) {
    return reinterpret_cast<const std::byte*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pointer), lane));
  }
  BASALT_DEVICE static bool is_on_page() { return lane_index() <= kPageItems; }
  BASALT_DEVICE Work& own() const { return board().pages[warp_][lane_index()]; }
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
    const ClusterPlace partials = work.tail.partials;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int column = first + t * kRows + r;
      partials.put(column * fields.partial_stride + g * sizeof(float2), sums.of_row[r], column < fields.num_columns,
                   ring.spread.value() > 1);
    }
    first += 4 * kRows;
  } while (kRows == 2 && __all_sync(kAllLanes, first < fields.num_columns));

  if (__any_sync(kAllLanes, fields.next_bytes > 0)) {
    __syncwarp();
    Copy{dynamic_shared() + work.operands.weights, work.tail.next_source, fields.next_bytes, &landed}.start_together(
        ring.bulk);
  }
}

}  // namespace basalt::cuda::window
