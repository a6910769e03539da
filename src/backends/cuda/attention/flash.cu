// Flash attention on Hopper's warpgroup products.
//
// One warpgroup copies tiles of keys and values into a ring. Two others have 64 rows each. Each weighs a tile's scores
// while its tensor cores sum the values of the tile before, and they take turns to start their products, so that one
// weighs while the other multiplies.

#include "backends/cuda/attention/prompt.cuh"
#include "backends/cuda/wgmma.cuh"

namespace basalt::cuda::attention {
namespace {

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr int kThreads = 3 * kGroupThreads;

template <int kWidth>
struct Shared {
  static constexpr int kTile = kWidth == 256 ? 64 : 128;
  static constexpr int kSlots = kWidth == 256 ? 5 : 6;

  Tile<kWidth, kFlashRows / 2> queries[2];
  Tile<kWidth, kTile> slots[kSlots];
  Barrier full[kSlots];
  Barrier empty[kSlots];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A place in the ring. Its items come in the order of their use: keys 0, keys 1, values 0, keys 2, values 1, and so on.
template <int kSlots>
struct Cursor {
  int slot = 0;
  int parity = 0;

  BASALT_DEVICE Cursor take() {
    const Cursor taken = *this;
    if (++slot == kSlots) *this = {0, parity ^ 1};
    return taken;
  }
};

template <int kWidth>
class Block {
 public:
  BASALT_DEVICE static void run(const Prompt& job) {
    auto& shared = at<Shared<kWidth>>(dynamic_shared());
    if (threadIdx.x < kSlots) {
      shared.full[threadIdx.x].init(kGroupWarps);
      shared.empty[threadIdx.x].init(2 * kGroupWarps);
    }
    __syncthreads();
    take_turn();

    // Later tokens have more to do, so they start first.
    const int start = *job.step.position;
    RowRange rows = job.run(gridDim.x - 1 - blockIdx.x, kFlashRows, false);
    rows.end = min(rows.end, std::clamp(job.end_of_flash - start, 0, job.step.num_tokens) * job.group);
    if (rows.first >= rows.end || blockIdx.z >= job.num_splits()) return;
    const Block block{job, shared, start, rows, job.share_of(start + (rows.end - 1) / job.group + 1, kTile)};
    const int group = uniform_warp_index() / kGroupWarps;
    if (group == 2) {
      wgmma::shrink_registers<72>();
      block.copy();
    } else {
      wgmma::grow_registers<216>();
      block.attend(group);
    }
  }

  const Prompt& job;
  Shared<kWidth>& shared;
  int start;
  RowRange rows;
  RowRange positions;

 private:
  static constexpr int kTile = Shared<kWidth>::kTile;
  static constexpr int kSlots = Shared<kWidth>::kSlots;

  using Scores = float[kTile / 8][4];
  using Weights = uint4[kTile / 16];
  using Mask = uint32_t[2][kTile / 32];

  BASALT_DEVICE static void arrive_as_warp(Barrier& barrier) {
    __syncwarp();
    if (lane_index() == 0) barrier.arrive();
  }

  // An item is handed over once the next one is under way.
  BASALT_DEVICE void copy() const {
    if (positions.first >= positions.end) return;
    const Cache<kWidth> cache(job.op, blockIdx.y, job.op.cache_type);
    const int num_items = 2 * ceil_div(positions.end - positions.first, kTile);
    Cursor<kSlots> to_fill;
    Cursor<kSlots> to_hand_over;
#pragma unroll 1
    for (int item = 0; item <= num_items; ++item) {
      if (item < num_items) {
        const bool is_keys = item == 0 || (item % 2 == 1 && item < num_items - 1);
        const int first = positions.first + (is_keys ? item + 1 : item - 1) / 2 * kTile;
        const unsigned first_row = cache.row_of(first);
        const auto [slot, parity] = to_fill.take();
        shared.empty[slot].wait(parity ^ 1);
        cache.template fetch_run<kGroupWarps>(shared.slots[slot], is_keys ? Part::kKey : Part::kValue, first_row,
                                              positions.end - first);
      }
      commit_copies();
      if (item == 0) continue;
      const int slot = to_hand_over.take().slot;
      await_copies<1>();
      cache.template expand<kGroupWarps>(shared.slots[slot]);
      fence_bulk_copies();
      arrive_as_warp(shared.full[slot]);
    }
  }

  BASALT_DEVICE void start_scores(Scores& scores, int group, Cursor<kSlots> keys) const {
    const uint64_t a = wgmma::describe(&at<std::byte>(&shared.queries[group]));
    const uint64_t b = wgmma::describe(&at<std::byte>(&shared.slots[keys.slot]));
    wgmma::begin();
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      const auto offset = [&](int panel_bytes) { return (k / 4 * panel_bytes + k % 4 * 32) >> 4; };
      wgmma::multiply_shared<kTile>(scores[0], a + offset(shared.queries[0].kPanelBytes),
                                    b + offset(shared.slots[0].kPanelBytes), k > 0);
    }
    wgmma::commit();
  }

  BASALT_DEVICE void start_sums(Softmax<kWidth>& softmax, Weights& weights, Cursor<kSlots> values) const {
    const uint64_t b = wgmma::describe_rows(&at<std::byte>(&shared.slots[values.slot]), shared.slots[0].kPanelBytes);
    shared.full[values.slot].wait(values.parity);
    wgmma::begin();
#pragma unroll
    for (int k = 0; k < kTile / 16; ++k)
      wgmma::multiply_by_rows<kWidth>(softmax.sums[0], weights[k], b + (k * 16 * 128 >> 4));
    wgmma::commit();
  }

  template <int kTiles>
  BASALT_DEVICE static void pin(float (&sums)[kTiles][4]) {
    for_each_sum(sums, [](float& sum, int /*row*/, int /*column*/) { wgmma::pin(sum); });
  }

  BASALT_DEVICE void attend(int group) const {
    Softmax<kWidth> softmax;
    const RowRange own = {rows.first + group * 64, rows.end};
    const int first_row = own.first + warp_index() % kGroupWarps * 16;
    if (positions.first < positions.end) {
      job.fetch_queries<kGroupWarps>(shared.queries[group], blockIdx.y, own);
      commit_copies();
      await_copies<0>();
      fence_bulk_copies();
      NamedBarrier{3 + group, kGroupThreads}.sync();
      gather(softmax, group, first_row);
    }
    softmax.write(job, blockIdx.y, {first_row, rows.end});
  }

  BASALT_DEVICE void gather(Softmax<kWidth>& softmax, int group, int first_row) const {
    int tokens[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) tokens[h] = min(first_row + lane_index() / 4 + 8 * h, rows.end - 1) / job.group;
    const int seen_by_all = job.masks != nullptr ? 0 : start + rows.first / job.group + 1;

    Scores scores;
    Weights weights;
    Mask mask;
    const auto load_mask = [&](int first) {
      if (first + kTile <= seen_by_all) return;
#pragma unroll
      for (int i = 0; i < 2 * kTile / 32; ++i) {
        const int position = first + i / 2 * 32;
        mask[i % 2][i / 2] =
            job.masks != nullptr
                ? job.masks[static_cast<size_t>(tokens[i % 2]) * (job.end_of_flash / 32) + position / 32]
                : lowest_bits(start + tokens[i % 2] + 1 - position);
      }
    };
    const auto weigh = [&](int first, Cursor<kSlots> keys) {
      pin(scores);
      arrive_as_warp(shared.empty[keys.slot]);
      if (first + kTile > seen_by_all) {
#pragma unroll
        for (int i = 0; i < kTile / 2; ++i) {
          const uint32_t bits = mask[i % 4 / 2][i / 16] >> lane_index() % 4 * 2;
          if ((bits & 1U << (i / 4 % 4 * 8 + i % 2)) == 0) scores[i / 4][i % 4] = -INFINITY;
        }
      }
      softmax.weigh(scores);
    };
    const auto round_weights = [&] {
#pragma unroll
      for (int k = 0; k < kTile / 16; ++k) wgmma::pin(weights[k] = left_operand(scores, k));
    };
    const auto finish_sums = [&](Cursor<kSlots> values) {
      wgmma::await<0>();
      pin(softmax.sums);
#pragma unroll
      for (uint4& operand : weights) wgmma::pin(operand);
      arrive_as_warp(shared.empty[values.slot]);
    };

    const NamedBarrier own_turn{1 + group, 2 * kGroupThreads};
    const NamedBarrier other_turn{2 - group, 2 * kGroupThreads};
    if (group == 1) other_turn.arrive();

    Cursor<kSlots> next;
    const Cursor first_keys = next.take();
    load_mask(positions.first);
    shared.full[first_keys.slot].wait(first_keys.parity);
    start_scores(scores, group, first_keys);
    wgmma::await<0>();
    weigh(positions.first, first_keys);
    round_weights();
#pragma unroll 1
    for (int first = positions.first + kTile; first < positions.end; first += kTile) {
      const Cursor keys = next.take();
      const Cursor values = next.take();
      load_mask(first);
      shared.full[keys.slot].wait(keys.parity);
      own_turn.sync();
      start_scores(scores, group, keys);
      start_sums(softmax, weights, values);
      other_turn.arrive();
      wgmma::await<1>();
      weigh(first, keys);
      finish_sums(values);
      round_weights();
      softmax.fade_sums();
      pin(softmax.sums);
    }
    if (group == 0) own_turn.sync();
    start_sums(softmax, weights, next);
    finish_sums(next);
  }
};

#endif

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 1) flash_kernel(const __grid_constant__ Prompt job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Block<kWidth>::run(job);
#endif
}

}  // namespace

void flash(Queue& queue, const Prompt& job) {
  with_head_width(job.op, [&]<int kWidth> {
    queue.launch(
        flash_kernel<kWidth>,
        {dim3(job.num_runs(kFlashRows, false), job.op.num_kv_heads, job.max_splits), kThreads, sizeof(Shared<kWidth>)},
        job);
  });
}

}  // namespace basalt::cuda::attention
