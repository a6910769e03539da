#pragma once

// The warps of the window kernel's block, and what they keep in shared memory. kernel.cu describes their roles.

#include "backends/cuda/window/prepared.cuh"

namespace basalt::cuda::window {

inline constexpr int kMultiplyWarps = 12;
inline constexpr int kMultiplyThreads = kMultiplyWarps * kWarpSize;
inline constexpr int kFinishWarps = 3;
inline constexpr int kFinishThreads = kFinishWarps * kWarpSize;

inline constexpr int kPartialBytes = kTileRows * sizeof(float);  // A partial sum has a float for each row of a tile.
inline constexpr int kMaxDepth = 8;                              // The slots that a warp has in the ring.
inline constexpr int kPageItems = 8;                             // The items that a warp works out at a time.
inline constexpr int kPageTurns = kPageItems + kMaxDepth;        // With those whose weights it asks for.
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
    uint16_t next;            // The Source of the item that gets the slot next, if any may.
  };
  struct alignas(16) Operands {
    int weights;
    int numbers;  // Of the input's first row, at the item's first step.
    int scales;
    uint32_t rows;  // With four columns or fewer, a byte for each of four that names its input row.
  };

  Head head;
  Operands operands;
  ClusterPlace partials;  // Of the first column.
};

// An item's weights. Without a size there is no item.
struct alignas(16) Source {
  const std::byte* data;
  uint16_t size_bytes;
  int16_t group;  // See Item.
  int expert_bytes;
};

// It comes first in shared memory.
struct Board {
  std::byte zeros[128 + kSegmentSize];
  Work pages[kMultiplyWarps][kPageItems + 1];
  Source sources[kMultiplyWarps][kPageTurns];
  Barrier landed[kMaxDepth * kMultiplyWarps];  // For each slot.
  Barrier woken;                               // The earlier kernels have ended.
  Barrier has_squares;                         // Those of the input's norm.
  Barrier has_groups;
  // A round's partial sums are all there, and are no longer needed. Rounds take two of each in turn, but a cluster's
  // have their own, which count the bytes sent to them.
  Barrier summed[kMaxClusterRounds];
  Barrier finished[2];
};

BASALT_DEVICE Board& board() { return at<Board>(dynamic_shared()); }

BASALT_DEVICE int finishing_thread() { return threadIdx.x - kMultiplyThreads; }

}  // namespace basalt::cuda::window
