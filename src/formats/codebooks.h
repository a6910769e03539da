#pragma once

// The tables that GGUF fixes for the IQ formats. They are ggml's, by its authors, under the MIT licence.
// A grid holds its entries one after another, a byte for each weight.

#include <array>
#include <cstddef>
#include <cstdint>

namespace basalt::formats {

template <size_t kEntries, size_t kWidth>
struct alignas(64) Grid : std::array<int8_t, kEntries * kWidth> {};

inline constexpr std::array<int8_t, 16> kIq4Levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                      1,    13,   25,  38,  53,  69,  89,  113};

extern const Grid<256, 8> kIq2XxsGrid;  // Magnitudes 8, 25 and 43, as in the next two.
extern const Grid<512, 8> kIq2XsGrid;
extern const Grid<1024, 8> kIq2SGrid;
extern const Grid<256, 4> kIq3XxsGrid;  // Magnitudes 4, 12, ... 52 and 62.
extern const Grid<512, 4> kIq3SGrid;    // Magnitudes 1, 3, ... 15.
extern const Grid<2048, 8> kIq1Grid;    // -8, 0 and 8: eighths, so that the nudge is an integer.

}  // namespace basalt::formats
