#pragma once

namespace basalt::cuda {

// The choices that change how fast the products run, and never a bit of their results. Zero leaves a choice to the
// plan.
struct Tuning {
  // Windows.
  int window_warps = 12;        // Those that multiply.
  int item_segments = 0;        // How many a warp takes at a time.
  int window_shared_kib = 112;  // Two blocks fit a Hopper multiprocessor: one computes while the next stages weights.
  int prefetch_kib = 16;        // What a block has in flight while it first fills its ring.
  int fused_input_size = 8192;  // Up to so many values, each block prepares the input itself, saving a kernel.

  // Prompts.
  int prompt_tokens = 0;  // In a tile: 128, or on Hopper 192.
  int prompt_warps = 0;   // 8, 12 or 16, each with 16 rows.
};

}  // namespace basalt::cuda
