#!/usr/bin/env python3
"""Write src/formats/codebooks.cpp from the grids of the `gguf` package."""

import textwrap
from pathlib import Path

from gguf import quants

HEAD = """// Written by scripts/make_codebooks.py. The grids are ggml's, by its authors, under the MIT licence.

#include "formats/codebooks.h"

#include <string_view>

namespace basalt::formats {
namespace {

// Each digit picks a level.
template <class Result>
consteval Result expand(std::array<int8_t, 8> levels, std::string_view digits) {
  Result grid{};
  for (size_t i = 0; i < grid.size(); ++i) grid[i] = levels[digits[i] - '0'];
  return grid;
}

}  // namespace

// clang-format off
"""
TAIL = "// clang-format on\n\n}  // namespace basalt::formats\n"
GRIDS = {
    "kIq2XxsGrid": ("IQ2_XXS", 1),
    "kIq2XsGrid": ("IQ2_XS", 1),
    "kIq2SGrid": ("IQ2_S", 1),
    "kIq3XxsGrid": ("IQ3_XXS", 1),
    "kIq3SGrid": ("IQ3_S", 1),
    "kIq1Grid": ("IQ1_S", 8),
}


def definition(name: str, source: str, factor: int) -> str:
    quant = getattr(quants, source)
    quant.init_grid()
    entries, width = quant.grid_shape
    levels = list(quant.grid_map)
    digits = "".join(str(levels.index(value)) for value in quant.grid.flat)
    lines = "\n".join(f'    "{line}"' for line in textwrap.wrap(digits, 112))
    grid = f"Grid<{entries}, {width}>"
    scaled = ", ".join(str(level * factor) for level in levels)
    return f"constinit const {grid} {name} = expand<{grid}>({{{scaled}}},\n{lines});\n"


def main() -> None:
    body = "\n".join(definition(name, *source) for name, source in GRIDS.items())
    (Path(__file__).parent.parent / "src/formats/codebooks.cpp").write_text(HEAD + body + TAIL)


if __name__ == "__main__":
    main()
