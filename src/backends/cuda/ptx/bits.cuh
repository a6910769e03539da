#pragma once

// Arithmetic on the bits of words and numbers.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>

#include "backends/cuda/ptx/threads.cuh"

namespace basalt::cuda {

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

}  // namespace basalt::cuda
