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
  int prompt_tokens = 0;   // In a tile, as far as the warps have room for them.
  int prompt_warps = 0;    // Those that multiply: 8, or on Hopper 16.
  int prompt_cluster = 0;  // Blocks that share their activations: 1, or on Hopper 2.
};

}  // namespace basalt::cuda
