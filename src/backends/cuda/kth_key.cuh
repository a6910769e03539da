#pragma once

#include "backends/cuda/reduce.cuh"

namespace basalt::cuda {

inline constexpr int kKthKeyThreads = 1024;
inline constexpr int kKthKeyBins = 2048;
inline constexpr int kKthKeyPasses = 6;

// A bound that exactly `count` of some distinct 64-bit keys reach, found digit by digit from the top. `count` is at
// least 1 and at most their number. `for_each_key(visit)` visits this thread's keys. If other blocks hold some of the
// keys, `pool(pass, counts)` adds theirs to the two counts that this thread looks after.
template <class ForEachKey, class Pool>
BASALT_DEVICE uint64_t kth_key(int count, ForEachKey for_each_key, Pool pool) {
  __shared__ __align__(8) int histogram[kKthKeyBins];
  __shared__ int3 found;  // The digit, how many more keys are wanted from it, and how many it has.
  uint64_t bound = 0;
  int shift = 64;
  for (int pass = 0; pass < kKthKeyPasses; ++pass) {
    const uint64_t known = pass == 0 ? 0 : ~uint64_t{0} << shift;
    shift -= pass % 3 == 2 ? 10 : 11;
    int2& own = at<int2>(histogram + kKthKeyBins - 2 - 2 * threadIdx.x);
    own = {};
    __syncthreads();
    for_each_key([&](uint64_t key) {
      if ((key & known) == bound) atomicAdd(&histogram[(key & ~known) >> shift], 1);
    });
    __syncthreads();
    pool(pass, own);

    const int2 sizes = own;
    const int wanted = count - scan_block(sizes.x + sizes.y).before;
    const int digit = kKthKeyBins - 1 - 2 * threadIdx.x;
    if (wanted > 0 && wanted <= sizes.y) found = {digit, wanted, sizes.y};
    if (wanted > sizes.y && wanted <= sizes.y + sizes.x) found = {digit - 1, wanted - sizes.y, sizes.x};
    __syncthreads();
    bound |= static_cast<uint64_t>(found.x) << shift;
    count = found.y;
    if (count == found.z) break;
  }
  return bound;
}

}  // namespace basalt::cuda
