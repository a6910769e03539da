#pragma once

// How a prompt's product is cut into pieces of work, and how a block's shared memory is divided.

#include <algorithm>
#include <array>

#include "backends/cuda/prompt/tiled.h"

namespace basalt::cuda::prompt {

inline constexpr int kGroupWarps = 4;  // Each has one tile of rows, and they work as one.
inline constexpr int kMaxStages = 8;
inline constexpr int kMaxSplits = 8;
inline constexpr int kControlBytes = 1024;
inline constexpr int kWarpStageBytes = 2304;  // Smaller copies of weights would be too many.

// A compiled form of the kernel.
struct BlockShape {
  int warps;  // Those that multiply.
  // A tile of tokens costs as much as the first of these that holds it.
  std::array<int, 5> widths;
  int stage_steps;  // In a stage of activations.
  bool wgmma;

  constexpr int max_tokens() const { return widths.back(); }
  constexpr int step_bytes() const { return max_tokens() * kSlotBytes; }
  constexpr int threads() const { return (warps + (wgmma ? kGroupWarps : 2)) * 32; }

  // The steps that a warp decodes without a pause, which are whole slabs.
  constexpr int run_steps(int slab_steps, int step_bytes) const {
    return wgmma && step_bytes <= kWarpStageBytes ? std::max(2, slab_steps) : slab_steps;
  }

  constexpr bool operator==(const BlockShape&) const = default;
};

// A decoded weight serves a tile's tokens. With many, the tensor cores set the pace, and the sums fill the registers of
// few warps. With few, decoding sets it, and needs many warps to hide its latency; that shape takes no float weights.
inline constexpr BlockShape kWide = {8, {64, 128, 160, 192, 256}, 1, true};
inline constexpr BlockShape kTall = {16, {16, 32, 48, 64, 64}, 2, true};
inline constexpr BlockShape kPortable = {8, {32, 64, 96, 128, 128}, 1, false};

struct RingPlan {
  int offset = 0;  // In shared memory.
  int stage_bytes = 0;
  int num_stages = 0;

  constexpr int end() const { return offset + stage_bytes * num_stages; }
};

// A piece of work is one tile of tokens times one *band* of a target's rows, which has up to a tile for each warp, over
// one *split* of the steps. The results of split s are those of tokens s * num_tokens and on.
struct Product {
  struct Part {
    Target target;
    HalfResults halves;
    int first_band = 0;
    int num_bands = 0;
    int stage_steps = 0;  // In a stage of weights: whole runs.
  };

  HalfRows input;
  TokenTiles tiles = {};
  int num_parts = 0;  // Without the stand-ins.
  std::array<Part, kMaxTargets> parts = {};
  int num_bands = 0;
  int num_steps = 0;
  int num_splits = 1;
  int split_steps = 0;  // Whole runs.
  int warp_bytes = 0;   // A warp's part of a stage of weights.
  int cluster = 1;      // Blocks that take neighbouring bands, and each fetch a share of the activations for all.
  bool bulk = false;
  RingPlan activations = {};
  RingPlan weights = {};  // The codebook follows.
};

using ProductKernel = void (*)(Product);
ProductKernel wide_product();
ProductKernel tall_product();
ProductKernel portable_product();

// Adds up the splits of each of `partial`, which are [split][token][row], into the output of its target.
void sum_splits(Queue& queue, int num_tokens, int num_splits, std::span<const Target> partial,
                std::span<const Target> targets);

}  // namespace basalt::cuda::prompt
