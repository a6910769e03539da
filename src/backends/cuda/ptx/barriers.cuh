#pragma once

// How kernels, warps and the blocks of a cluster wait for each other.

#include "backends/cuda/ptx/threads.cuh"

namespace basalt::cuda {

// Ordering between kernels. The next kernel starts once every block of this one has allowed it.

BASALT_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

BASALT_DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel is let in only when all earlier ones have ended, so it may read their results before it waits.
BASALT_DEVICE void take_turn() {
  await_earlier_kernels();
  allow_next_kernel();
}

// A barrier for some of a block's warps. `sync` waits until `num_threads` have called it or `arrive`. Barrier 0 is that
// of __syncthreads.
struct NamedBarrier {
  int id;
  int num_threads;

  BASALT_DEVICE void sync() const { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(num_threads) : "memory"); }
  BASALT_DEVICE void arrive() const { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(num_threads) : "memory"); }
};

// Waits for all threads of the cluster that have not ended.
BASALT_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// The same in two halves, which order no access to memory.
BASALT_DEVICE void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}
BASALT_DEVICE void await_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// Returns how many have arrived before, and leaves zero after the last of `count`. It publishes what the thread has
// seen, and sees what they published.
BASALT_DEVICE unsigned count_arrival(unsigned* counter, unsigned count) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(count - 1)
               : "memory");
  return before;
}

// Orders this thread's earlier use of shared memory before later bulk copies.
BASALT_DEVICE void fence_bulk_copies() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// A barrier in shared memory whose phases alternate between even and odd.
class Barrier {
 public:
  BASALT_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  // For a barrier whose phases end with a copy.
  BASALT_DEVICE void init_for_copies(bool bulk) {
    init(bulk ? 1 : kWarpSize + 1);
    fence_bulk_copies();
  }

  BASALT_DEVICE void init_for_warp_copies(bool bulk) { init(bulk ? 1 : kWarpSize); }

  // For a barrier whose one phase ends when so many bytes have been sent to it: see ClusterPlace.
  BASALT_DEVICE void init_for_bytes(int size_bytes) {
    init(1);
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(
                     shared_address(this)),
                 "r"(size_bytes)
                 : "memory");
#endif
  }

  BASALT_DEVICE void arrive() {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(this)) : "memory");
  }

  // At the same barrier in one of the cluster's blocks.
  BASALT_DEVICE void arrive_in_block(int rank) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a];}" ::"r"(
                     shared_address(this)),
                 "r"(rank)
                 : "memory");
#endif
  }

  BASALT_DEVICE void wait(int parity) {
    uint32_t done;
    do {
#if __CUDA_ARCH__ >= 900
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
#else
      asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
#endif
                   : "=r"(done)
                   : "r"(shared_address(this)), "r"(parity)
                   : "memory");
    } while (done == 0);
  }

  BASALT_DEVICE bool has_passed(int parity) {
    uint32_t done;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done != 0;
  }

 private:
  uint64_t state_;
};

// A place in the shared memory of any block of the cluster, with the barrier there that counts the bytes sent to it.
struct ClusterPlace {
  uint32_t address;
  uint32_t barrier;

  BASALT_DEVICE static ClusterPlace here(const void* place, const Barrier& barrier) {
    return {shared_address(place), shared_address(&barrier)};
  }

  BASALT_DEVICE ClusterPlace in_block(int rank) const {
    ClusterPlace there = *this;
#if __CUDA_ARCH__ >= 900
    asm("mapa.shared::cluster.u32 %0, %0, %2; mapa.shared::cluster.u32 %1, %1, %2;"
        : "+r"(there.address), "+r"(there.barrier)
        : "r"(rank));
#endif
    return there;
  }

  // If `wanted`, sends a value, or without `is_sent` stores it in this block and leaves the barrier alone.
  BASALT_DEVICE void put(float value, bool wanted, bool is_sent) const {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.shared.f32 [%0], %1;"
#if __CUDA_ARCH__ >= 900
        "setp.ne.u32 p, %4, 0; @p st.async.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
#endif
        "}" ::"r"(address),
        "f"(value), "r"(barrier), "r"(int{wanted && !is_sent}), "r"(int{wanted && is_sent})
        : "memory");
  }

  BASALT_DEVICE void put(int offset, float2 value, bool wanted, bool is_sent) const {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %4, 0; @p st.shared.v2.f32 [%0], {%1, %2};"
#if __CUDA_ARCH__ >= 900
        "setp.ne.u32 p, %5, 0; @p st.async.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
#endif
        "}" ::"r"(address + offset),
        "f"(value.x), "f"(value.y), "r"(barrier), "r"(int{wanted && !is_sent}), "r"(int{wanted && is_sent})
        : "memory");
  }
};

}  // namespace basalt::cuda
