#include "backends/cpu/levels.h"

#include <algorithm>

namespace basalt::cpu {

Levels::Levels(const Coding& coding, std::span<const int8_t> codebook) {
  if (coding.codes == Codes::kLevels) {
    std::ranges::copy(codebook, integers.begin());
    return;
  }

  auto* known_end = integers.begin();
  for (size_t i = 0; i < codebook.size(); ++i) {
    auto* known = std::find(integers.begin(), known_end, codebook[i]);
    if (known == known_end) *known_end++ = codebook[i];
    const size_t weight = i % coding.code_width;
    const auto index = static_cast<uint32_t>(known - integers.begin());
    patterns[i / coding.code_width] |= index << (weight % 4 * 8 + weight / 4 * 4);
  }

  const bool nudged = coding.codes == Codes::kNudgedGrid;
  const int top_bit = 1 << (index_bits(coding) - 1);
  for (int i = 0; i < top_bit; ++i) {
    integers[top_bit + i] = static_cast<int8_t>(nudged ? integers[i] - 1 : -integers[i]);
    if (nudged) ++integers[i];
  }
  const size_t num_entries = codebook.size() / coding.code_width;
  for (size_t i = 0; i < num_entries && nudged; ++i) patterns[num_entries + i] = patterns[i] | top_bit * 0x11111111U;
  for (size_t i = 0; i < num_entries && !nudged; ++i) {
    const uint32_t both = patterns[i] | patterns[i] >> (16 - fold_shift(coding));
    folded[0].at(i) = both & 255;
    folded[1].at(i) = both >> 8 & 255;
  }
}

}  // namespace basalt::cpu
