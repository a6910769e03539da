#pragma once

#include "ops/operands.h"

namespace basalt {

// Rotates pair i of a head's first 2 * num_pairs values by the float32 angle position * frequencies[i], with sine and
// cosine accurate at any angle and multiplied by `magnitude`.
struct Rope {
  enum class Pairs : uint8_t {
    kHalves,    // (i, i + num_pairs)
    kAdjacent,  // (2i, 2i + 1)
  };

  int num_pairs = 0;
  Pairs pairs = Pairs::kHalves;
  const float* frequencies = nullptr;
  float magnitude = 1;
};

// Caches hold numbers of Backend::cache_number_bytes() in the back end's order, and start with any contents. Their
// capacity, in positions, is a multiple of this.
inline constexpr int kCacheGranule = 256;

// The blocks of positions that each token attends to. A token at position p sees B = (p + 1) / block_size whole
// blocks. Its row of `blocks` starts with min(B, budget) of them in rising order; the rest of the row is unspecified.
struct Selection {
  int block_size = 0;
  int budget = 0;
  int32_t* blocks = nullptr;  // [token][budget]
};

// The indexer of sparse attention. When a block's last token arrives, its key becomes
// rope(rms(mean of its raw keys), its first position). Each token then selects the blocks with the highest
//
//     score = sum over heads a of max(0, rope(rms(query_a), p) . key)
//
// with ties to the lower index. Block keys may be rounded to fp16, and so may queries. There are at most 8 heads, 32,
// 64 or 128 wide, and blocks have 1, 2, 4, 8 or 16 positions.
struct SelectBlocks {
  int num_heads = 0;
  int head_width = 0;
  Norm query_norm;
  Norm key_norm;
  Rope rope;

  const float* queries = nullptr;   // [token][head][head_width]
  const float* keys = nullptr;      // [token][head_width]
  float* open_block = nullptr;      // block_size * head_width floats for the raw keys of an unfinished block.
  std::byte* block_keys = nullptr;  // A cache of capacity / block_size * head_width numbers.
  int capacity = 0;
  Selection selection;
};

// Causal attention between its projections. Appends rope(rms(key)) and the value to the cache, then
//
//     out_h = softmax(rope(rms(query_h)) . keys / sqrt(head_width)) . values  [* sigmoid(gate_h)]
//
// where head h reads KV head h / (num_heads / num_kv_heads). With a selection, a token sees only its blocks and the
// positions after its last whole block. Heads are 64, 128 or 256 wide. Queries, keys, values and softmax weights may be
// rounded to fp16; sums are float32.
struct Attend {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_width = 0;
  bool gated = false;
  Norm query_norm = {};  // One head's gains, or none.
  Norm key_norm = {};
  Rope rope;

  const float* queries = nullptr;  // [token][head][head_width]; if gated, each head's gate follows its query.
  const float* keys = nullptr;     // [token][KV head][head_width]
  const float* values = nullptr;
  std::byte* cache = nullptr;  // cache_size() numbers.
  int capacity = 0;
  Selection selection = {};  // Dense without `blocks`.
  float* out = nullptr;      // [token][head][head_width]

  size_t cache_size() const { return static_cast<size_t>(capacity) * 2 * num_kv_heads * head_width; }
};

void run_reference(const Step& step, const SelectBlocks& op);
void run_reference(const Step& step, const Attend& op);

}  // namespace basalt
