#pragma once

namespace basalt::cuda {

// The choices that change how fast the products run, and never a bit of their results. Zero leaves a choice to the
// plan.
struct Tuning {
  // Windows.
  int shared_skew_kib = 4;       // What every other kernel gets beyond half of the shared memory.
  int prefetch_kib = 11;         // What a multiprocessor has in flight while it first fills its ring.
  int routed_kib = 36;           // What it has in flight of experts, which it cannot fetch early.
  int spread = 0;                // The blocks that share the columns of a tile.
  int fused_input_size = 32768;  // Up to so many values, each block prepares the input itself, saving a kernel.

  // Prompts.
  int prompt_tokens = 0;   // In a tile, as far as the warps have room for them.
  int prompt_warps = 0;    // Those that multiply: 8, or on Hopper 16.
  int prompt_cluster = 0;  // Blocks that share their activations: 1, or on Hopper 2.
};

}  // namespace basalt::cuda
