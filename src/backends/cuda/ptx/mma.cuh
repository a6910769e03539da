#pragma once

// Tensor cores. With g = lane / 4 and t = lane % 4, a lane holds rows g (a.x, a.z) and g + 8 (a.y, a.w) of A, column g
// of B, and of the result columns 2t and 2t + 1 of row g (entries 0 and 1) and of row g + 8 (entries 2 and 3).

#include "backends/cuda/ptx/threads.cuh"

namespace basalt::cuda {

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
