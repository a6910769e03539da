#pragma once

// A warp's fp16 products with a matrix in shared memory, 16 inner values at a time. Sums are [column / 8][4], as
// mma_half leaves them. The matrix is any type with `chunk(row, index)`, the address of eight values of a row.

#include "backends/cuda/ptx.cuh"

namespace basalt::cuda {

// Rows `first_row` to `first_row` + 15, and inner values 16k to 16k + 15, as the left operand.
template <class Rows>
BASALT_DEVICE uint4 left_operand(const Rows& rows, int first_row, int k) {
  return load_matrices(rows.chunk(first_row + lane_index() % 16, 2 * k + lane_index() / 16));
}

// Columns 16k to 16k + 15 of an earlier product, rounded, as the left operand.
template <int kTiles>
BASALT_DEVICE uint4 left_operand(const float (&sums)[kTiles][4], int k) {
  const auto pair = [&](int tile, int i) { return bits_of(__floats2half2_rn(sums[tile][i], sums[tile][i + 1])); };
  return {pair(2 * k, 0), pair(2 * k, 2), pair(2 * k + 1, 0), pair(2 * k + 1, 2)};
}

// sums += a * rows^T, over the rows' values 16k to 16k + 15.
template <int kTiles, class Rows>
BASALT_DEVICE void add_times_transposed(float (&sums)[kTiles][4], uint4 a, const Rows& rows, int k) {
  const int lane = lane_index();
#pragma unroll
  for (int n = 0; n < kTiles; n += 2) {
    const uint4 b = load_matrices(rows.chunk((n + lane / 16) * 8 + lane % 8, 2 * k + lane / 8 % 2));
    mma_half(sums[n], a, b.x, b.y);
    mma_half(sums[n + 1], a, b.z, b.w);
  }
}

// sums += a * (rows 16k to 16k + 15)
template <int kTiles, class Rows>
BASALT_DEVICE void add_times(float (&sums)[kTiles][4], uint4 a, const Rows& rows, int k) {
  const int lane = lane_index();
#pragma unroll
  for (int n = 0; n < kTiles; n += 2) {
    const uint4 b = load_matrices_transposed(rows.chunk(k * 16 + lane % 16, n + lane / 16));
    mma_half(sums[n], a, b.x, b.y);
    mma_half(sums[n + 1], a, b.z, b.w);
  }
}

// Calls `visit(sum, row, column)` for each of the lane's sums.
template <int kTiles, class Visit>
BASALT_DEVICE void for_each_sum(float (&sums)[kTiles][4], Visit visit) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i)
    visit(sums[i / 4][i % 4], lane_index() / 4 + i % 4 / 2 * 8, i / 4 * 8 + lane_index() % 4 * 2 + i % 2);
}

}  // namespace basalt::cuda
