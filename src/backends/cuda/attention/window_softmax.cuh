#pragma once

// How a block of a window's attention takes in a tile of positions. Its warps share the positions to score them, the
// rows to weigh them, and the columns to sum the values, with a barrier between each two stages.

#include "backends/cuda/attention/job.cuh"
#include "backends/cuda/fragments.cuh"

namespace basalt::cuda::attention::window {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kCluster = kWarps;  // Warp i has the columns that block i joins.

template <int kWidth>
inline constexpr int kTileSize = kWidth == 256 ? 64 : 128;

template <int kWidth, int kRows>
struct Shared {
  static constexpr int kTile = kTileSize<kWidth>;

  // What one block of a cluster has gathered in the columns that another joins.
  struct Message {
    float2 totals[kRows];
    float4 sums[kRows][kWidth / kCluster / 4];
  };

  // Messages take the place of what the last tile no longer needs.
  union {
    struct {
      Tile<kWidth, kTile> keys;
      Tile<kWidth, kRows> queries;
    };
    Message inbox[kCluster];
  };
  union {
    struct {
      Tile<kWidth, kTile> values;
      Tile<kTile, kRows> weights;
    };
    Message outbox[kCluster];
  };
  float scores[kRows][kTile + 8];
  float fades[kRows];
  int first_spoiled;  // The first of the window's positions in the tile whose key or value is not finite.
  Barrier received;
};

// What a block's rows have gathered so far.
template <int kWidth, int kRowTiles>
class BlockSoftmax {
 public:
  static constexpr int kTile = kTileSize<kWidth>;
  static constexpr int kOwnPositions = kTile / kWarps;
  static constexpr int kOwnColumns = kWidth / kWarps;

  BASALT_DEVICE explicit BlockSoftmax(Shared<kWidth, 16 * kRowTiles>& shared) : shared_(shared) {
#pragma unroll
    for (float& best : best_) best = kNoScore;
  }

  BASALT_DEVICE void score() {
    constexpr int kTiles = kOwnPositions / 8;
    const int lane = lane_index();
    const int first = warp_index() * kOwnPositions;
    float dots[kRowTiles][kTiles][2][4] = {};  // Two chains of sums halve the wait.
#pragma unroll
    for (int k = 0; k < kWidth / 32; ++k) {
      uint4 keys[kTiles];
#pragma unroll
      for (int n = 0; n < kTiles; ++n)
        keys[n] = load_matrices(shared_.keys.chunk(first + lane % 8, lane / 8, n * 8, 4 * k));
      for_each_left_operand(shared_.queries, k, [&](int m, uint4 even, uint4 odd) {
#pragma unroll
        for (int n = 0; n < kTiles; ++n) {
          mma_half(dots[m][n][0], even, keys[n].x, keys[n].y);
          mma_half(dots[m][n][1], odd, keys[n].z, keys[n].w);
        }
      });
    }
#pragma unroll
    for (int i = 0; i < kRowTiles * kTiles * 2; ++i) {
      const auto& [even, odd] = dots[i / 2 / kTiles][i / 2 % kTiles];
      const int h = i % 2 * 2;
      at<float2>(&shared_.scores[i / 2 / kTiles * 16 + h * 4 + lane / 4][first + i / 2 % kTiles * 8 + lane % 4 * 2]) = {
          even[h] + odd[h], even[h + 1] + odd[h + 1]};
    }
  }

  // Half a warp turns a row's scores into weights. The tile starts at entry `first` of a list, of which the thread's
  // rows see `num_seen`. Those that see row `first_spoiled` of the tile become NaN.
  BASALT_DEVICE void weigh(const int (&num_seen)[kRowTiles], int first, int first_spoiled) {
    constexpr int kQuads = kTile / (4 * kHeadLanes);
    const auto column = [](int quad) { return 4 * (quad * kHeadLanes + static_cast<int>(threadIdx.x % kHeadLanes)); };
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      const int row = m * 16 + threadIdx.x / kHeadLanes;
      alignas(16) float scores[kQuads][4];
      float best = best_[m];
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) {
        if (i % 4 == 0) at<float4>(scores[i / 4]) = at<float4>(&shared_.scores[row][column(i / 4)]);
        float& score = scores[i / 4][i % 4];
        score = column(i / 4) + i % 4 < num_seen[m] - first ? score * kScoreScale<kWidth> : -INFINITY;
        best = fmaxf(best, score);
      }
      best = reduce_lanes<kHeadLanes>(best, Max{});
      const float fade = quick_exp2(best_[m] - best);
      shared_.fades[row] = fade;
      best_[m] = best;
      total_[m] *= min(num_seen[m] - first, kTile) > first_spoiled ? NAN : fade;
#pragma unroll
      for (int q = 0; q < kQuads; ++q) {
#pragma unroll
        for (float& score : scores[q]) total_[m] += score = quick_exp2(score - best);
        shared_.weights.quad(row, column(q)) = round_to_halves(scores[q]);
      }
    }
  }

  BASALT_DEVICE void add_values() {
    constexpr int kTiles = kOwnColumns / 8;
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m)
      for_each_sum(sums_[m], [&](float& sum, int row, int /*column*/) { sum *= shared_.fades[m * 16 + row]; });
#pragma unroll
    for (int k = 0; k < kTile / 32; ++k) {
      uint4 values[kTiles];
#pragma unroll
      for (int n = 0; n < kTiles; ++n)
        values[n] = load_matrices_transposed(shared_.values.chunk(lane_index(), warp_index() * kTiles, 32 * k, n));
      for_each_left_operand(shared_.weights, k, [&](int m, uint4 even, uint4 odd) {
#pragma unroll
        for (int n = 0; n < kTiles; ++n) mma_half(sums_[m][n], even, values[n].x, values[n].y);
#pragma unroll
        for (int n = 0; n < kTiles; ++n) mma_half(sums_[m][n], odd, values[n].z, values[n].w);
      });
    }
  }

  // Calls `on_sum(row, column of the warp's, sum)` and, in all the row's lanes, `on_total(row, best, total)`.
  template <class OnSum, class OnTotal>
  BASALT_DEVICE void hand_over(OnSum on_sum, OnTotal on_total) const {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
#pragma unroll
      for (int n = 0; n < kOwnColumns / 8; ++n)
        on_sum(m * 16 + quad_row(), n * 8 + quad_column(), trade_for_quad(sums_[m][n]));
      on_total(m * 16 + threadIdx.x / kHeadLanes, best_[m], reduce_lanes<kHeadLanes>(total_[m], Sum{}));
    }
  }

 private:
  // Inner values 32k to 32k + 31 of each 16 rows.
  template <class Rows, class Visit>
  BASALT_DEVICE static void for_each_left_operand(Rows& rows, int k, Visit visit) {
    const auto load = [&](int first_row, int index) {
      return load_matrices(rows.chunk(lane_index() % 16, lane_index() / 16, first_row, index));
    };
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) visit(m, load(m * 16, 4 * k), load(m * 16, 4 * k + 2));
  }

  Shared<kWidth, 16 * kRowTiles>& shared_;
  float sums_[kRowTiles][kOwnColumns / 8][4] = {};
  float best_[kRowTiles];  // Of the rows that the thread weighs.
  float total_[kRowTiles] = {};
};

}  // namespace basalt::cuda::attention::window
