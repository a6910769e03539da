#pragma once

// Copies from global to shared memory.

#include "backends/cuda/ptx/barriers.cuh"

namespace basalt::cuda {

BASALT_DEVICE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

BASALT_DEVICE void copy_16_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Unless it is `wanted`, the source is not read and zeros arrive.
template <int kBytes>
BASALT_DEVICE void copy_or_zero_async(void* to, const void* from, bool wanted) {
  const int size = wanted ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(kBytes),
                 "r"(size)
                 : "memory");
  }
}

BASALT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPendingGroups>
BASALT_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

// The whole warp starts one copy of a multiple of 16 bytes, whose data is the first to leave the L2 cache. Its end
// completes a phase of `done`, which `init_for_warp_copies` has set up.
BASALT_DEVICE void copy_once(std::byte* to, const std::byte* from, int size_bytes, Barrier& done, bool bulk) {
#if __CUDA_ARCH__ >= 900
  if (bulk) {
    if (!elect_one()) return;
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(
            shared_address(to)),
        "l"(from), "r"(size_bytes), "r"(shared_address(&done)), "l"(policy)
        : "memory");
    return;
  }
#endif
#pragma unroll 1
  for (int i = lane_index() * 16; i < size_bytes; i += kWarpSize * 16) copy_16_async(to + i, from + i);
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&done)) : "memory");
}

}  // namespace basalt::cuda
