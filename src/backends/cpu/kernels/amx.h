#pragma once

// Intel's matrix unit, as far as products of bfloat16 need it. A register holds 16 lines of 64 bytes.

#include <array>
#include <cstdint>

namespace basalt::cpu::amx {

inline constexpr int kLines = 16;

// Gives the calling thread its eight registers while it lives. Afterwards the core may sleep deeply again.
class Session {
 public:
  Session() {
    struct alignas(64) Configuration {
      std::array<uint8_t, 16> palette = {1};
      std::array<uint16_t, 16> line_bytes = {64, 64, 64, 64, 64, 64, 64, 64};
      std::array<uint8_t, 16> lines = {kLines, kLines, kLines, kLines, kLines, kLines, kLines, kLines};
    };
    static constexpr Configuration kConfiguration;
    asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
  }
  ~Session() { asm volatile("tilerelease"); }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
};

template <int kRegister>
void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kRegister));
}

template <int kRegister>
void load(const void* lines) {
  asm volatile("tileloadd (%1,%2), %%tmm%c0" : : "i"(kRegister), "r"(lines), "r"(int64_t{64}) : "memory");
}

// The same for lines that should not displace others from the first-level cache.
template <int kRegister>
void stream(const void* lines) {
  asm volatile("tileloaddt1 (%1,%2), %%tmm%c0" : : "i"(kRegister), "r"(lines), "r"(int64_t{64}) : "memory");
}

template <int kRegister>
void store(void* lines, int64_t stride_bytes) {
  asm volatile("tilestored %%tmm%c0, (%1,%2)" : : "i"(kRegister), "r"(lines), "r"(stride_bytes) : "memory");
}

// sums[i][j] += sum over k of a[i][k] * b[k / 2][j][k % 2], in float32.
template <int kSums, int kA, int kB>
void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}

}  // namespace basalt::cpu::amx
