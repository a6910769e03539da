#pragma once

// The indexer's keys. A page of block keys is [block][head_width].

#include "backends/cuda/attention/heads.cuh"
#include "backends/cuda/rows.cuh"

namespace basalt::cuda::attention {

inline constexpr int kMaxIndexerWidth = 128;
inline constexpr int kKeepTokens = 16;  // No block of positions is longer.
inline constexpr int kKeepThreads = kKeepTokens * kHeadLanes;

using KeyStaging = float[kKeepTokens][kMaxIndexerWidth];

BASALT_DEVICE half* block_key(const SelectBlocks& op, unsigned block) {
  const int shift = __ffs(op.selection.block_size) - 1;
  const unsigned position = block << shift;
  return reinterpret_cast<half*>(op.block_keys) +
         ((op.pages.page_of(position) * kPageSize + position % kPageSize) >> shift) * op.head_width;
}

// kKeepThreads make the keys of the blocks that end with kKeepTokens tokens from `first_token` on. Only the step's
// first tokens read the recent keys, so their threads also renew them.
BASALT_DEVICE void keep_keys(const SelectBlocks& op, const Step& step, int first_token, KeyStaging& staging) {
  const int width = op.head_width;
  const int block_size = op.selection.block_size;
  const int start = *step.position;
  const int own = threadIdx.x / kHeadLanes;
  const auto recent = [&](int token) { return op.recent_keys + (start + token) % SelectBlocks::kRecentKeys * width; };
  const auto raw = [&](int token) { return token < 0 ? recent(token) : op.keys + static_cast<size_t>(token) * width; };

  const int end = first_token + own + 1;
  const bool ends_block = end <= step.num_tokens && (start + end) % block_size == 0;
  for (int column = threadIdx.x % kHeadLanes * 4; ends_block && column < width; column += kHeadLanes * 4) {
    float4 mean = {};
#pragma unroll 4
    for (int token = end - block_size; token < end; ++token) {
      mean = scale_add(__fdividef(1, block_size), at<float4>(raw(token) + column), mean);
    }
    at<float4>(&staging[own][column]) = mean;
  }
  __syncthreads();

  const int first_kept = max(0, step.num_tokens - SelectBlocks::kRecentKeys);
  for (int token = first_kept + own; first_token == 0 && token < step.num_tokens; token += kKeepTokens) {
    Head<kMaxIndexerWidth>(raw(token), {}, width).for_each_quad([&](int column, const float (&x)[4]) {
      at<float4>(recent(token) + column) = at<float4>(x);
    });
  }
  if (!ends_block) return;
  Head<kMaxIndexerWidth>::prepared(staging[own], op.key_norm, op.rope, start + end - block_size, width)
      .store(block_key(op, (start + end) / block_size - 1));
}

}  // namespace basalt::cuda::attention
