#include "backends/cpu/kernels/levels.h"

#include <algorithm>

namespace basalt::cpu {

Levels::Levels(const Coding& coding, std::span<const int8_t> codebook) : patterns{} {
  if (coding.codes == Codes::kLevels) {
    std::ranges::copy(codebook, integers.begin());
    return;
  }

  const bool nudged = coding.codes == Codes::kNudgedGrid;
  auto* known_end = integers.begin();
  for (size_t i = 0; i < size_t{1} * coding.code_width << coding.code_bits; ++i) {
    const int nudge = !nudged ? 0 : i < codebook.size() ? 1 : -1;
    const auto integer = static_cast<int8_t>(codebook[i % codebook.size()] + nudge);
    auto* known = std::find(integers.begin(), known_end, integer);
    if (known == known_end) *known_end++ = integer;

    const size_t weight = i % coding.code_width;
    patterns[i / coding.code_width] |= static_cast<uint32_t>(known - integers.begin()) << (weight % 4 * 8 + weight / 4 * 4);
  }
  if (nudged) return;
  for (int i = 0; i < kNegated; ++i) integers[kNegated + i] = static_cast<int8_t>(-integers[i]);
}

}  // namespace basalt::cpu
