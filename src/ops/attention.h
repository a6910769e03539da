#pragma once

#include "base/portable.h"
#include "ops/operands.h"

namespace basalt {

// Rotates pair i of a head's first 2 * num_pairs values by the float32 angle position * frequencies[i], with sine and
// cosine accurate at any angle and multiplied by `magnitude`.
struct Rope {
  enum class Pairs : uint8_t {
    kHalves,    // (i, i + num_pairs)
    kAdjacent,  // (2i, 2i + 1)
  };

  int num_pairs = 0;  // A multiple of 4.
  Pairs pairs = Pairs::kHalves;
  const float* frequencies = nullptr;
  float magnitude = 1;
};

inline constexpr int kMaxHeadWidth = 256;
inline constexpr int kPageSize = 256;  // In positions.

// Where a sequence's positions lie in a cache. A cache is an array of pages, each of Backend::cache_bytes in the back
// end's own order, and starts with any contents. A step may spoil the positions after its last, and no others.
struct Pages {
  int32_t* table = nullptr;  // The page of each kPageSize positions. Entries past a step's last position are not used.
  int count = 0;

  BASALT_PORTABLE int capacity() const { return count * kPageSize; }
  BASALT_PORTABLE size_t page_of(unsigned position) const { return table[position / kPageSize]; }
};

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
//
// A step may start up to kMaxWindow positions before the furthest that has been read: nothing needs winding back.
// Without `selection.blocks`, it only keeps the keys, and reads no queries.
struct SelectBlocks {
  static constexpr Type kCacheType = Type::kF16;
  static constexpr int kRecentKeys = 2 * kMaxWindow;

  int num_heads = 0;
  int head_width = 0;
  Norm query_norm;
  Norm key_norm;
  Rope rope;

  const float* queries = nullptr;   // [token][head][head_width]
  const float* keys = nullptr;      // [token][head_width]
  float* recent_keys = nullptr;     // [position % kRecentKeys][head_width], raw.
  std::byte* block_keys = nullptr;  // A cache.
  Pages pages;
  Selection selection;

  BASALT_PORTABLE int blocks_per_page() const { return kPageSize / selection.block_size; }
  BASALT_PORTABLE size_t numbers_per_page() const { return static_cast<size_t>(blocks_per_page()) * head_width; }
};

// Causal attention between its projections. Appends rope(rms(key)) and the value to the cache, then
//
//     out_h = softmax(rope(rms(query_h)) . keys / sqrt(head_width)) . values  [* sigmoid(gate_h)]
//
// where head h reads KV head h / (num_heads / num_kv_heads). With a selection, a token sees only its blocks and the
// positions after its last whole block. Heads are 64, 128 or 256 wide. Queries, keys, values and softmax weights may be
// rounded to fp16; sums are float32. In a Q8_0 cache, keys and values are rounded to that format first, the step's own
// too. Without `out`, it only appends, and reads no queries.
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
  std::byte* cache = nullptr;
  Type cache_type = Type::kF16;  // Or Q8_0.
  Pages pages = {};
  Selection selection = {};  // Dense without `blocks`.
  float* out = nullptr;      // [token][head][head_width]

  BASALT_PORTABLE size_t numbers_per_page() const { return size_t{kPageSize} * 2 * num_kv_heads * head_width; }
};

void run_reference(const Step& step, const SelectBlocks& op);
void run_reference(const Step& step, const Attend& op);

}  // namespace basalt
