#pragma once

// The delta rule for a prompt, a chunk of tokens at a time on tensor cores. With S the state before a chunk, and L_i
// the sum of its log decays up to token i:
//
//     delta = T (V - e^L K S)                T = (I + A)^-1 beta, where A_ij = beta_i e^(L_i - L_j) k_i.k_j for j < i
//     O     = e^L Q S + P delta              P_ij = e^(L_i - L_j) q_i.k_j for j <= i
//     S'    = e^L_end S + K^T e^(L_end - L) delta
//
// One kernel finds Q, K, V, T and P for all chunks at once. The other walks through them, a block to a value head. It
// works on the transposes, so that a warp keeps 16 columns of S as float32 sums and needs nothing from its neighbours.

#include <algorithm>

#include "backends/cuda/attention/cache.cuh"
#include "backends/cuda/delta_rule.cuh"

namespace basalt::cuda::prompt::delta {

inline constexpr int kChunk = 32;

// The rows of K, and then those of Q.
template <int kWidth>
using KeyChunk = attention::Tile<std::max(kWidth, 64), 2 * kChunk>;

constexpr int first_row_of(int part) { return part == 0 ? kChunk : 0; }

template <int kWidth>
struct ValueChunk {
  attention::Tile<2 * kChunk, kChunk> factors;  // T beside P.
  float values[kChunk][kWidth + 4];
  float decay_from_start[kChunk];
  float decay_to_end[kChunk];

  BASALT_DEVICE half& factor(int row, int column) { return (&at<half>(factors.chunk(row, column / 8)))[column % 8]; }
};

template <int kWidth>
struct Chunks {
  DeltaRule op;
  int num_tokens;
  int num_chunks;
  int num_stages;
  bool bulk;
  KeyChunk<kWidth>* keys;      // [key head][chunk]
  ValueChunk<kWidth>* values;  // [value head][chunk]
  float* largest;              // [value head][chunk][kWidth], of the values' magnitudes.
};

}  // namespace basalt::cuda::prompt::delta
