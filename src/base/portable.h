#pragma once

// Small helpers that both host code and device kernels use.

#include <cstdint>

#ifdef __CUDACC__
#define BASALT_PORTABLE __host__ __device__ __forceinline__
#else
#define BASALT_PORTABLE inline
#endif

namespace basalt {

template <class T, class U>
BASALT_PORTABLE constexpr T ceil_div(T value, U divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T, class U>
BASALT_PORTABLE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * static_cast<T>(multiple);
}

// SplitMix64's finalizer: a bijection whose outputs look independent.
BASALT_PORTABLE constexpr uint64_t mix_bits(uint64_t z) {
  z += 0x9E3779B97F4A7C15;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

}  // namespace basalt
