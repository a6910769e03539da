#pragma once

#include "backends/cuda/ptx.cuh"

namespace basalt::cuda::prompt {

// The copies that fill a stage of shared memory, which end a phase of its barrier together. The barrier is set up by
// `init_for_copies`. A whole warp makes these calls, with the same arguments in all lanes; sizes are multiples of 16.
class Fill {
 public:
  BASALT_DEVICE Fill(Barrier& done, bool bulk) : done_(done), bulk_(bulk) {}

  // Data that is `read_once` is the first to leave the L2 cache.
  BASALT_DEVICE void copy(void* to, const void* from, int size_bytes, bool read_once = false) {
    total_bytes_ += size_bytes;
#if __CUDA_ARCH__ >= 900
    if (bulk_) {
      uint64_t policy;
      if (read_once) {
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
      } else {
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
      }
      asm volatile(
          "{.reg .pred p; elect.sync _|p, -1;"
          "@p cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
          "%4;}" ::"r"(shared_address(to)),
          "l"(from), "r"(size_bytes), "r"(shared_address(&done_)), "l"(policy)
          : "memory");
      return;
    }
#endif
    constexpr int kRowBytes = kWarpSize * 16;
    constexpr int kRows = 8;
    std::byte* own_to = &at<std::byte>(to) + lane_index() * 16;
    const std::byte* own_from = &at<std::byte>(from) + lane_index() * 16;
#pragma unroll 1
    for (int left = size_bytes - lane_index() * 16; left > 0; left -= kRows * kRowBytes) {
#pragma unroll
      for (int i = 0; i < kRows * kRowBytes; i += kRowBytes) {
        if (i < left) copy_16_async(own_to + i, own_from + i);
      }
      own_to += kRows * kRowBytes;
      own_from += kRows * kRowBytes;
    }
  }

  // For a cluster of two blocks that want the same copy: each fetches one half for both.
  BASALT_DEVICE void copy_shared(void* to, const void* from, int size_bytes) {
    total_bytes_ += size_bytes;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const int offset = blockIdx.x % 2 * (size_bytes / 2);
    asm volatile(
        "{.reg .pred p; elect.sync _|p, -1;"
        "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
        "%4;}" ::"r"(shared_address(to) + offset),
        "l"(&at<std::byte>(from) + offset), "r"(size_bytes / 2), "r"(shared_address(&done_)), "h"(uint16_t{3})
        : "memory");
#endif
  }

  // Also publishes what lane 0 wrote before.
  BASALT_DEVICE void finish() {
#if __CUDA_ARCH__ >= 900
    if (bulk_) {
      if (lane_index() == 0) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&done_)),
                     "r"(total_bytes_)
                     : "memory");
      }
      return __syncwarp();
    }
#endif
    if (lane_index() == 0) done_.arrive();
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&done_)) : "memory");
  }

 private:
  Barrier& done_;
  bool bulk_;
  int total_bytes_ = 0;
};

}  // namespace basalt::cuda::prompt
