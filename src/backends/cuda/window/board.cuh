#pragma once

// The warps of the window kernel's block, and what they keep in shared memory. kernel.cu describes their roles.

#include "backends/cuda/window/prepared.cuh"

namespace basalt::cuda::window {

inline constexpr int kMultiplyWarps = 12;
inline constexpr int kMultiplyThreads = kMultiplyWarps * kWarpSize;
inline constexpr int kLeastFinishingThreads = 3 * kWarpSize;

inline constexpr int kPartialBytes = kTileRows * sizeof(float);  // A partial sum has a float for each row of a tile.
inline constexpr int kMaxDepth = 8;                              // The slots that a warp has in the ring.
inline constexpr int kPageItems = 8;                             // The items that a warp works out at a time.
inline constexpr int kSourceBytes = 16;
inline constexpr int kMaxClusterRounds = 4;

// An item, with nothing left to work out. Places are offsets in shared memory.
struct Work {
  // In place of a format.
  static constexpr int kEndOfPage = 254;
  static constexpr int kEnd = 255;

  struct alignas(16) Head {
    uint32_t format_and_round;  // The format is in the low byte.
    int row_stride;
    uint8_t slot;
    uint8_t parity;  // Of the phase in which the weights land.
    uint8_t num_steps;
    uint8_t num_columns;
    uint16_t partial_stride;  // From one column's partial sum to the next's.
    uint16_t next_bytes;      // Of the item that gets the slot next, if any does.
  };
  struct alignas(16) Operands {
    int weights;
    int numbers;  // Of the input's first row, at the item's first step.
    int scales;
    uint32_t rows;  // With four columns or fewer, a byte for each of four that names its input row.
  };
  struct alignas(16) Tail {
    ClusterPlace partials;  // Of the first column.
    const std::byte* next_source;
  };

  Head head;
  Operands operands;
  Tail tail;
};

// It comes first in shared memory.
struct Board {
  std::byte zeros[128 + kSegmentSize];
  Work pages[kMultiplyWarps][kPageItems + 1];
  Barrier landed[kMaxDepth * kMultiplyWarps];  // For each slot.
  Barrier woken;                               // The earlier kernels have ended.
  Barrier has_squares;                         // Those of the input's norm.
  Barrier received[kMaxClusterRounds];         // The partial sums that the cluster sends to this block.
};

BASALT_DEVICE Board& board() { return at<Board>(dynamic_shared()); }

BASALT_DEVICE int finishing_thread() { return threadIdx.x - kMultiplyThreads; }
BASALT_DEVICE int num_finishing_threads() { return blockDim.x - kMultiplyThreads; }

}  // namespace basalt::cuda::window
