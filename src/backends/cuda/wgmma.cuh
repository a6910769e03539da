#pragma once

// Hopper's warpgroup product: four warps multiply their 16 x 16 fp16 fragments of A, laid out as for mma_half, by
// kColumns columns of B in shared memory. A warp's sums are those of kColumns / 8 calls of mma_half, in order.

#include "backends/cuda/ptx.cuh"

namespace basalt::cuda::wgmma {

// Without it, nothing here may be called.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kAvailable = true;
#else
inline constexpr bool kAvailable = false;
#endif

// B has 128 bytes for each column, whose 16-byte chunks are permuted by xor with column % 8. It starts on a multiple
// of 1,024 bytes; an offset of 32 bytes selects the next 16 rows.
BASALT_DEVICE uint64_t describe(const std::byte* b) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kStrideOf8Columns = uint64_t{1024 >> 4} << 32;
  return kSwizzle128 | kStrideOf8Columns | 1 << 16 | (shared_address(b) & 0x3FFFF) >> 4;
}

// Moves a descriptor on by some 16-byte chunks.
BASALT_DEVICE uint64_t offset_by(uint64_t descriptor, uint32_t chunks) {
  return (descriptor & ~uint64_t{0xFFFFFFFF}) | (static_cast<uint32_t>(descriptor) + chunks);
}

// The other way round: B is panels of 64 columns, with 128 bytes for each row, permuted likewise.
BASALT_DEVICE uint64_t describe_rows(const std::byte* b, int panel_bytes) {
  return describe(b) + (static_cast<uint64_t>((panel_bytes >> 4) - 1) << 16);
}

BASALT_DEVICE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

BASALT_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPendingGroups>
BASALT_DEVICE void await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
}

// A whole warpgroup hands registers back to its block, or waits for them, until each thread has kCount.
template <int kCount>
BASALT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
BASALT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Keeps the compiler from moving the use of a register across `begin` or `await`.
BASALT_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
BASALT_DEVICE void pin(uint4& a) { asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory"); }

// clang-format off
#define BASALT_SUMS4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define BASALT_SUMS8(i) BASALT_SUMS4(i), BASALT_SUMS4(i + 4)
#define BASALT_SUMS16(i) BASALT_SUMS8(i), BASALT_SUMS8(i + 8)
#define BASALT_SUMS32(i) BASALT_SUMS16(i), BASALT_SUMS16(i + 16)
#define BASALT_SUMS64(i) BASALT_SUMS32(i), BASALT_SUMS32(i + 32)
#define BASALT_FIRST8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define BASALT_FIRST16 BASALT_FIRST8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define BASALT_FIRST24 BASALT_FIRST16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define BASALT_FIRST32 BASALT_FIRST24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define BASALT_FIRST48 BASALT_FIRST32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define BASALT_FIRST64 BASALT_FIRST48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define BASALT_FIRST80 BASALT_FIRST64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define BASALT_FIRST96 BASALT_FIRST80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define BASALT_FIRST112 BASALT_FIRST96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define BASALT_FIRST128 BASALT_FIRST112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define BASALT_WGMMA(columns, sums, operands, ...)                                                                  \
  if constexpr (kColumns == columns)                                                                                \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" sums "}, " operands ", 1, 1, 1, 0;" \
                 : __VA_ARGS__ : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))

template <int kColumns>
  requires(kColumns % (kColumns < 64 ? 16 : 32) == 0 && kColumns <= 256)
BASALT_DEVICE void multiply(float* c, uint4 a, uint64_t b) {
  BASALT_WGMMA(16, BASALT_FIRST8, "{%8,%9,%10,%11}, %12", BASALT_SUMS8(0));
  BASALT_WGMMA(32, BASALT_FIRST16, "{%16,%17,%18,%19}, %20", BASALT_SUMS16(0));
  BASALT_WGMMA(48, BASALT_FIRST24, "{%24,%25,%26,%27}, %28", BASALT_SUMS16(0), BASALT_SUMS8(16));
  BASALT_WGMMA(64, BASALT_FIRST32, "{%32,%33,%34,%35}, %36", BASALT_SUMS32(0));
  BASALT_WGMMA(96, BASALT_FIRST48, "{%48,%49,%50,%51}, %52", BASALT_SUMS32(0), BASALT_SUMS16(32));
  BASALT_WGMMA(128, BASALT_FIRST64, "{%64,%65,%66,%67}, %68", BASALT_SUMS64(0));
  BASALT_WGMMA(160, BASALT_FIRST80, "{%80,%81,%82,%83}, %84", BASALT_SUMS64(0), BASALT_SUMS16(64));
  BASALT_WGMMA(192, BASALT_FIRST96, "{%96,%97,%98,%99}, %100", BASALT_SUMS64(0), BASALT_SUMS32(64));
  BASALT_WGMMA(224, BASALT_FIRST112, "{%112,%113,%114,%115}, %116",
               BASALT_SUMS64(0), BASALT_SUMS32(64), BASALT_SUMS16(96));
  BASALT_WGMMA(256, BASALT_FIRST128, "{%128,%129,%130,%131}, %132", BASALT_SUMS64(0), BASALT_SUMS64(64));
}

// With A in shared memory too, laid out as B is. Unless it `adds`, the sums start from zero.
#define BASALT_WGMMA_SHARED(columns, sums, operands, adds_operand, ...)                                   \
  if constexpr (kColumns == columns)                                                                      \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " adds_operand ", 0; wgmma.mma_async.sync.aligned.m64n" #columns \
                 "k16.f32.f16.f16 {" sums "}, " operands ", p, 1, 1, 0, 0;}"                               \
                 : __VA_ARGS__ : "l"(a), "l"(b), "r"(int{adds}))

template <int kColumns>
  requires(kColumns == 64 || kColumns == 128)
BASALT_DEVICE void multiply_shared(float* c, uint64_t a, uint64_t b, bool adds) {
  BASALT_WGMMA_SHARED(64, BASALT_FIRST32, "%32, %33", "%34", BASALT_SUMS32(0));
  BASALT_WGMMA_SHARED(128, BASALT_FIRST64, "%64, %65", "%66", BASALT_SUMS64(0));
}

// With B as `describe_rows` has it.
#define BASALT_WGMMA_ROWS(columns, sums, operands, ...)                                                             \
  if constexpr (kColumns == columns)                                                                                \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" sums "}, " operands ", 1, 1, 1, 1;" \
                 : __VA_ARGS__ : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))

template <int kColumns>
  requires(kColumns == 64 || kColumns == 128 || kColumns == 256)
BASALT_DEVICE void multiply_by_rows(float* c, uint4 a, uint64_t b) {
  BASALT_WGMMA_ROWS(64, BASALT_FIRST32, "{%32,%33,%34,%35}, %36", BASALT_SUMS32(0));
  BASALT_WGMMA_ROWS(128, BASALT_FIRST64, "{%64,%65,%66,%67}, %68", BASALT_SUMS64(0));
  BASALT_WGMMA_ROWS(256, BASALT_FIRST128, "{%128,%129,%130,%131}, %132", BASALT_SUMS64(0), BASALT_SUMS64(64));
}
// clang-format on

}  // namespace basalt::cuda::wgmma
