#pragma once

// Lanes, warps and their memory, and hints to the compiler about them.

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

}  // namespace basalt::cuda
