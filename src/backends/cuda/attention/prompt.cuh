#pragma once

// What a prompt's kernels of attention share. A warp has 16 rows, in the layout of mma_half.

#include "backends/cuda/attention/job.cuh"
#include "backends/cuda/fragments.cuh"

namespace basalt::cuda::attention {

struct Prompt : Job {
  half* queries = nullptr;  // [KV head][row][head_width], prepared.

  // Warpgroup products are so much faster than gathering that they take the tokens before this position, and mask what
  // a token has not selected.
  int end_of_flash = 0;
  uint32_t* masks = nullptr;  // [token][end_of_flash / 32]: a bit for each position that it sees.

  BASALT_DEVICE half* query(int kv_head, int row) const {
    return queries + (static_cast<size_t>(kv_head) * step.num_tokens * group + row) * op.head_width;
  }

  // The same for all rows. With one, there is nothing to join.
  BASALT_DEVICE int num_splits() const { return Job::num_splits(*step.position + step.num_tokens); }

  // The part of a list of `count` positions that falls to the block, in whole tiles.
  BASALT_DEVICE RowRange share_of(int count, int tile_size) const {
    const int span = round_up(ceil_div(count, num_splits()), tile_size);
    return {static_cast<int>(blockIdx.z) * span, min((static_cast<int>(blockIdx.z) + 1) * span, count)};
  }

  // Starts to copy the warp's run of the queries. Rows past the end repeat the last.
  template <int kWarps, int kWidth>
  BASALT_DEVICE void fetch_queries(Tile<kWidth, 16 * kWarps>& tile, int kv_head, RowRange rows) const {
    const int first = rows.first + warp_index() % kWarps * 16;
    tile.template for_each_piece<kWarps, 8>([&](auto chunk_at, int own, int column) {
      copy_16_async(chunk_at(column / 8), query(kv_head, min(first + own, rows.end - 1)) + column);
    });
  }
};

// For any count, from none to all.
BASALT_DEVICE uint32_t lowest_bits(int count) { return __funnelshift_lc(~0U, 0, max(count, 0)); }

// What a warp's rows have gathered so far.
template <int kWidth>
struct Softmax {
  float sums[kWidth / 8][4] = {};
  float best[2] = {kNoScore, kNoScore};
  float total[2] = {};
  float fade[2] = {};

  // Turns products of queries and keys into weights. `fade_sums` must follow before they are used.
  template <int kTiles>
  BASALT_DEVICE void weigh(float (&scores)[kTiles][4]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float highest = -INFINITY;
#pragma unroll
      for (const auto& four : scores) highest = fmaxf(highest, fmaxf(four[2 * h], four[2 * h + 1]));
      highest = fmaxf(best[h], reduce_lanes<4>(highest, Max{}) * kScoreScale<kWidth>);
      fade[h] = quick_exp2(best[h] - highest);
      best[h] = highest;
      total[h] *= fade[h];
    }
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      float& score = scores[i / 4][i % 4];
      total[i % 4 / 2] += score = quick_exp2(fmaf(score, kScoreScale<kWidth>, -best[i % 4 / 2]));
    }
  }

  BASALT_DEVICE void fade_sums() {
    if (!__any_sync(kAllLanes, fade[0] != 1 || fade[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i / 4][i % 4] *= fade[i % 4 / 2];
  }

  // `rows` begins with the warp's first.
  BASALT_DEVICE void write(const Prompt& job, int kv_head, RowRange rows) const {
    constexpr int kBatch = 8;  // Gates are read so many at a time.
    const float totals[] = {reduce_lanes<4>(total[0], Sum{}), reduce_lanes<4>(total[1], Sum{})};
    const bool odd = lane_index() % 2 != 0;
    Gathered own = {{}, odd ? best[1] : best[0], odd ? totals[1] : totals[0]};
    const bool has_row = rows.first + quad_row() < rows.end;
    const size_t head = job.head_of(kv_head, min(rows.first + quad_row(), rows.end - 1));
    const bool is_whole = job.num_splits() == 1;
    const float* gate = is_whole ? job.gate(head, quad_column()) : nullptr;
    if (has_row && !is_whole && quad_column() == 0) job.store_total(head, blockIdx.z, own.best, own.total);
#pragma unroll
    for (int first = 0; first < kWidth / 8; first += kBatch) {
      float4 gates[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) gates[i] = load_gate(gate != nullptr ? gate + (first + i) * 8 : nullptr);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = (first + i) * 8 + quad_column();
        own.sum = trade_for_quad(sums[first + i]);
        if (has_row && is_whole) write_out(job.out(head, column), own, gates[i]);
        if (has_row && !is_whole) job.store_sum(head, blockIdx.z, column, own.sum);
      }
    }
  }
};

inline constexpr int kFlashRows = 128;

// The tokens before `end_of_flash`, on warpgroup products.
void flash(Queue& queue, const Prompt& job);

}  // namespace basalt::cuda::attention
