#pragma once

// Reductions in a fixed order. Every thread takes part, and every thread gets the result.

#include "backends/cuda/ptx.cuh"

namespace basalt::cuda {

struct Sum {
  template <class T>
  BASALT_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  BASALT_DEVICE T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Over each run of kLanes lanes.
template <int kLanes = kWarpSize, class T, class Combine>
BASALT_DEVICE T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Zero must be the identity.
template <class T, class Combine>
BASALT_DEVICE T reduce_block(T value, Combine combine) {
  __shared__ T of_warp[kWarpSize];
  value = reduce_lanes(value, combine);
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  value = lane_index() < num_warps() ? of_warp[lane_index()] : T{};
  __syncthreads();
  return reduce_lanes(value, combine);
}

struct Scan {
  int before;  // The sum over the lower lanes or threads.
  int total;
};

BASALT_DEVICE Scan scan_warp(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int lower = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_index() >= distance) sum += lower;
  }
  return {sum - value, __shfl_sync(kAllLanes, sum, kWarpSize - 1)};
}

BASALT_DEVICE Scan scan_block(int value) {
  __shared__ int of_warp[kWarpSize];
  const Scan lanes = scan_warp(value);
  if (lane_index() == 0) of_warp[warp_index()] = lanes.total;
  __syncthreads();
  const Scan warps = scan_warp(lane_index() < num_warps() ? of_warp[lane_index()] : 0);
  __syncthreads();
  return {lanes.before + __shfl_sync(kAllLanes, warps.before, warp_index()), warps.total};
}

// The factor of an RMS norm.
BASALT_DEVICE float inverse_rms(float sum_of_squares, int size, float epsilon) {
  return rsqrtf(__fdividef(sum_of_squares, static_cast<float>(size)) + epsilon);
}

}  // namespace basalt::cuda
