#pragma once

// The instructions that CUDA C++ has no word for. Those of sm_90 do nothing, or have a fallback, before it.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#define BASALT_DEVICE __device__ __forceinline__

namespace basalt::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

BASALT_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }
// The value, computed by now and hidden from the optimizer, which would otherwise derive it anew at each use.
template <class T>
BASALT_DEVICE auto opaque(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    asm volatile("" : "+f"(value));
    return value;
  } else {
    int word = value;
    asm volatile("" : "+r"(word));
    return word;
  }
}
// The lane's index, from which the compiler computes nothing ahead of this point, to be held in registers.
BASALT_DEVICE int fresh_lane_index() {
  const int lane = opaque(lane_index());
  __builtin_assume(lane >= 0 && lane < kWarpSize);
  return lane;
}
BASALT_DEVICE int warp_index() { return threadIdx.x / kWarpSize; }
// The same for a converged warp, in a way that shows the compiler that all lanes agree: what follows from it then takes
// no vector registers and no care for divergence.
BASALT_DEVICE int uniform_warp_index() { return __shfl_sync(kAllLanes, warp_index(), 0); }
// Likewise for a value that all lanes hold.
BASALT_DEVICE int uniform(int value) { return __reduce_max_sync(kAllLanes, value); }
// The same value, which the compiler then holds in a vector register instead of moving it into one before each use.
BASALT_DEVICE uint32_t in_register(uint32_t value) { return value + threadIdx.z; }
// True in one lane of a converged warp, in a way that shows the compiler that the lane is alone.
BASALT_DEVICE bool elect_one() {
#if __CUDA_ARCH__ >= 900
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
#else
  return lane_index() == 0;
#endif
}
BASALT_DEVICE int num_warps() { return blockDim.x / kWarpSize; }

BASALT_DEVICE std::byte* dynamic_shared() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

BASALT_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Keeps the compiler from putting off the work behind a pointer until it is used.
template <class T>
BASALT_DEVICE void compute_now(T*& pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

template <class T>
BASALT_DEVICE T& at(void* pointer) {
  return *static_cast<T*>(pointer);
}
template <class T>
BASALT_DEVICE const T& at(const void* pointer) {
  return *static_cast<const T*>(pointer);
}

BASALT_DEVICE uint32_t bits_of(half2 pair) { return at<uint32_t>(&pair); }
BASALT_DEVICE uint32_t bits_of(nv_bfloat162 pair) { return at<uint32_t>(&pair); }
BASALT_DEVICE half2 as_half2(uint32_t bits) { return at<half2>(&bits); }
BASALT_DEVICE float2 widen_bfloats(uint32_t bits) {
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)};
}

BASALT_DEVICE int exponent_of(float magnitude) { return static_cast<int>(__float_as_uint(magnitude) >> 23) - 127; }
BASALT_DEVICE float power_of_two(int exponent) { return __uint_as_float((127 + exponent) << 23); }

// Each nibble of `selector` picks one of the eight bytes; with its top bit set, that byte's sign fills the result byte.
BASALT_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// The bits of `chosen` where `mask` has ones, and else those of `other`, in one instruction.
BASALT_DEVICE uint32_t select_bits(uint32_t chosen, uint32_t other, uint32_t mask) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(chosen), "r"(other), "r"(mask));
  return result;
}

// Shifts, masks and permutations share one half-rate pipe, which bounds decoding. These take fields apart on the
// multiplier instead: field `index` of a word, times `factor`, plus `addend`.
BASALT_DEVICE uint32_t half_word(uint32_t word, int index, uint32_t factor = 1, uint32_t addend = 0) {
  return __dp2a_lo(word, factor << 8 * index, addend);
}
BASALT_DEVICE uint32_t unsigned_byte(uint32_t word, int index, uint32_t factor = 1, uint32_t addend = 0) {
  return __dp4a(word, factor << 8 * index, addend);
}
BASALT_DEVICE int signed_byte(uint32_t word, int index, int factor = 1, int addend = 0) {
  return __dp4a(static_cast<int>(word), factor << 8 * index, addend);
}

// 1 or 0, in one instruction.
BASALT_DEVICE float is_at_least(float a, float b) {
  float result;
  asm("set.ge.f32.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

BASALT_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

BASALT_DEVICE float quick_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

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

// The next kernel is let in only now, when the one before has left every multiprocessor. Any earlier, its blocks would
// take places as they fell free, often two on one multiprocessor, which doubles its time.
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

// Copies to shared memory.

BASALT_DEVICE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

BASALT_DEVICE void prefetch_range_to_l2(const void* pointer, int size_bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(pointer), "r"(size_bytes));
#endif
}

BASALT_DEVICE void copy_16_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

BASALT_DEVICE void copy_4_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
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

// A copy of a multiple of 16 bytes to shared memory. Its end completes a phase of `done`, which also publishes what the
// lane wrote before.
struct Copy {
  std::byte* to;
  const std::byte* from;
  int size_bytes;
  Barrier* done;

  // The whole warp calls this with one copy, whose data is the first to leave the L2 cache. The barrier is one that
  // `init_for_warp_copies` has set up.
  BASALT_DEVICE void start_together(bool bulk) const {
#if __CUDA_ARCH__ >= 900
    if (bulk) return start(elect_one(), true, true);
#endif
#pragma unroll 1
    for (int i = lane_index() * 16; i < size_bytes; i += kWarpSize * 16) copy_16_async(to + i, from + i);
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(done)) : "memory");
  }

  // The whole warp calls this, and the copies of the lanes that have one start. Data that is `read_once` is the first
  // to leave the L2 cache.
  BASALT_DEVICE void start(bool has_one, bool bulk, bool read_once) const {
#if __CUDA_ARCH__ >= 900
    if (bulk) {
      if (!has_one) return;
      uint64_t policy;
      if (read_once) {
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
      } else {
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
      }
      asm volatile(
          "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
          "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
              "r"(shared_address(to)),
          "l"(from), "r"(size_bytes), "r"(shared_address(done)), "l"(policy)
          : "memory");
      return;
    }
#endif
    if (has_one) done->arrive();
#pragma unroll 1
    for (uint32_t lanes = __ballot_sync(kAllLanes, has_one); lanes != 0; lanes &= lanes - 1) {
      const auto theirs = [&](auto value) { return __shfl_sync(kAllLanes, value, __ffs(lanes) - 1); };
      const uint32_t destination = theirs(shared_address(to));
      const uint64_t source = theirs(reinterpret_cast<uint64_t>(from));
      const int size = theirs(size_bytes);
#pragma unroll 1
      for (int i = lane_index() * 16; i < size; i += kWarpSize * 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination + i), "l"(source + i) : "memory");
      }
      asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(theirs(shared_address(done))) : "memory");
    }
  }
};

// Tensor cores. With g = lane / 4 and t = lane % 4, a lane holds rows g (a.x, a.z) and g + 8 (a.y, a.w) of A, column g
// of B, and of the result columns 2t and 2t + 1 of row g (entries 0 and 1) and of row g + 8 (entries 2 and 3).

struct IntSums {
  int at[4];
};

template <bool kSignedA>
BASALT_DEVICE IntSums mma_int8(uint4 a, uint2 b, IntSums c = {}) {
#define BASALT_MMA(type)                                                                                            \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(c.at[0]), "+r"(c.at[1]), "+r"(c.at[2]), "+r"(c.at[3])                                                  \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (kSignedA) {
    BASALT_MMA("s8");
  } else {
    BASALT_MMA("u8");
  }
#undef BASALT_MMA
  return c;
}

#define BASALT_MMA(types)                                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                            \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
BASALT_DEVICE void mma_half(float* c, uint4 a, uint32_t b0, uint32_t b1) { BASALT_MMA("f16.f16"); }
BASALT_DEVICE void mma_bfloat(float* c, uint4 a, uint32_t b0, uint32_t b1) { BASALT_MMA("bf16.bf16"); }
#undef BASALT_MMA

// Four 8 x 8 matrices of 16-bit numbers. Lane i gives the address of row i % 8 of matrix i / 8.
BASALT_DEVICE uint4 load_matrices(const void* row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(shared_address(row))
               : "memory");
  return r;
}

BASALT_DEVICE uint4 load_matrices_transposed(const void* row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(shared_address(row))
               : "memory");
  return r;
}

}  // namespace basalt::cuda
