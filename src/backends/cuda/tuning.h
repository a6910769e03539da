#pragma once

namespace basalt::cuda {

// The choices that change how fast the products run, and never a bit of their results. Zero leaves a choice to the
// plan.
struct Tuning {
  // Windows.
  int window_warps = 12;
  int item_segments = 0;         // How many a warp takes at a time.
  int window_shared_kib = 112;   // Two blocks fit a Hopper multiprocessor: one computes while the next stages weights.
  int window_split = 0;          // The blocks of a cluster, which share rows and divide the columns.
  int fused_input_size = 12288;  // Up to so many values, each block prepares the input itself, saving a kernel.
  int shared_input_kib = 44;     // A larger prepared input is read through the cache instead.

  // Prompts.
  int prompt_warps = 0;  // 4, 8 or 16, each with 16 rows.
};

}  // namespace basalt::cuda
