#pragma once

// Attention over one KV head, with a running softmax. Queries come scaled, and heads are a multiple of 64 wide.

#include <cstddef>
#include <cstdint>

#include "formats/half.h"
#include "ops/attention.h"

namespace basalt::cpu {

void round_to_halves(const float* x, int count, Half* out);

// One KV head of a cache. Its part of a page is [keys, values][position], in rows of `type`.
struct CachedHead {
  int width = 0;
  Type type = Type::kF16;
  size_t row_bytes = 0;
  size_t page_bytes = 0;
  std::byte* start = nullptr;  // In page 0.
  Pages pages;

  std::byte* key(unsigned position) const {
    return start + pages.page_of(position) * page_bytes + position % kPageSize * row_bytes;
  }
  std::byte* value(unsigned position) const { return key(position) + kPageSize * row_bytes; }
};

// What a query has gathered from some positions, with weights e^(score - best).
struct Gathered {
  float* sum;  // Of weight * value.
  float best;
  float total;  // Of the weights.
};

// The positions that a token sees: some blocks, then all from `tail` on.
struct Visible {
  const int32_t* blocks = nullptr;
  int block_bits = 0;   // A block has 2^block_bits positions.
  int num_blocked = 0;  // Positions in blocks.
  int tail = 0;
  int count = 0;

  int operator[](int index) const {
    if (index >= num_blocked) return tail + index - num_blocked;
    return blocks[index >> block_bits] << block_bits | (index & ((1 << block_bits) - 1));
  }
};

// The `num_queries` heads of one token, [query][width], attend to visible[begin] to visible[end - 1].
void attend_by_rows(const CachedHead& head, const float* queries, int num_queries, const Visible& visible, int begin,
                    int end, Gathered* out);

// Consecutive queries of a prompt, [token][head of the group][width], which attend to all positions up to their own.
struct QueryBlock {
  static constexpr int kMaxQueries = 64;
  static constexpr int kChunkSize = 48;  // Positions whose keys and values are widened at once, for all the queries.
  static constexpr int kPadding = 16;    // Of those rows: a power of two apart, they would share a few cache sets.

  static constexpr size_t scratch_size(size_t width) {
    return 2 * (kChunkSize * (width + kPadding) + kMaxQueries * width);
  }

  const float* queries = nullptr;
  int num_queries = 0;
  int first_query = 0;  // position * group_size + head
  int group_size = 0;
};

// With a query in each lane, so that the softmax needs no sums across lanes.
void attend_by_lanes(const CachedHead& head, const QueryBlock& block, float* scratch, Gathered* out);

}  // namespace basalt::cpu
