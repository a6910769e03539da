#pragma once

// The cache of keys and values, and its way to shared memory.
//
// A page is [KV head][position] rows. An F16 row is a key and a value. A Q8_0 row has the codes of both, and then the
// scales of both.

#include <cfloat>

#include "backends/cuda/attention/heads.cuh"
#include "formats/coding.h"

namespace basalt::cuda::attention {

// Rows of fp16 in shared memory, as ldmatrix and warpgroup products read them: in panels of 64 columns, whose 16-byte
// chunks are permuted by xor with row % 8.
template <int kWidth, int kRows>
struct Tile {
  static constexpr int kPanelBytes = kRows * 128;

  uint4 panels[kWidth / 64][kRows][8];

  BASALT_DEVICE const uint4* chunk(unsigned row, unsigned index) const {
    return &panels[index / 8][row][(index ^ row) % 8];
  }
  BASALT_DEVICE uint4* chunk(unsigned row, unsigned index) { return &panels[index / 8][row][(index ^ row) % 8]; }
  BASALT_DEVICE uint2& quad(unsigned row, unsigned column) {
    return (&at<uint2>(chunk(row, column / 8)))[column / 4 % 2];
  }

  // Warps share the rows in equal runs. Calls `visit(chunk, row of the run, index)` for each of the lane's chunks.
  template <int kWarps, class Visit>
  BASALT_DEVICE void for_each_chunk(Visit visit) {
    constexpr unsigned kChunks = kWidth / 8;
    const unsigned index = threadIdx.x % kChunks;
    const unsigned first_row = threadIdx.x / kWarpSize % kWarps * (kRows / kWarps);
#pragma unroll
    for (int i = 0; i < kRows / kWarps; i += kWarpSize / kChunks) {
      const int row = i + threadIdx.x % kWarpSize / kChunks;
      visit(chunk(first_row + row, index), row, index);
    }
  }
};

enum class Part : uint8_t { kKey, kValue };

// Four signed bytes times a scale.
BASALT_DEVICE uint2 scale_codes(uint32_t codes, half2 scale) {
  constexpr uint32_t kExponents = 0x64646464;  // Under this high byte, a byte b reads as 1024 + b.
  const auto pair = [&](uint32_t selector) {
    return bits_of(
        __hmul2(__hsub2(as_half2(permute(codes ^ 0x80808080, kExponents, selector)), half2(1152, 1152)), scale));
  };
  return {pair(0x4140), pair(0x4342)};
}

template <int kWidth>
class Cache {
 public:
  BASALT_DEVICE Cache(const Attend& op, int kv_head) : op_(op), kv_head_(kv_head) {}

  BASALT_DEVICE unsigned row_of(unsigned position) const {
    const unsigned page = op_.pages.table[position / kPageSize];
    return (page * op_.num_kv_heads + kv_head_) * kPageSize + position % kPageSize;
  }

  BASALT_DEVICE void store(Head<kWidth>& head, Part part, unsigned row) const {
    head.for_each_quad([&](int column, float (&x)[4]) {
      const int index = static_cast<int>(part) * kWidth + column;
      if (!is_quantized()) {
        at<uint2>(op_.cache + row * kHalfRowBytes + index * sizeof(half)) = round_to_halves(x);
        return;
      }
      const Codes quad = quantize(x);
      std::byte* start = op_.cache + row * kCodeRowBytes;
      at<uint32_t>(start + index) = quad.codes;
      if (column % kUnitSize == 0) (&at<half>(start + 2 * kWidth))[index / kUnitSize] = quad.scale;
    });
  }

  // What `fetch` and `expand` would bring back after `store`.
  BASALT_DEVICE uint2 as_cached(const float (&x)[4]) const {
    if (!is_quantized()) return round_to_halves(x);
    const Codes quad = quantize(x);
    return scale_codes(quad.codes, __half2half2(quad.scale));
  }

  // Starts to copy the warp's run of a tile, whose row i is the cache's `source(i)`. Rows from `count` on become zeros.
  // Each thread then awaits its copies and calls `expand`.
  template <int kWarps, int kRows, class Source>
  BASALT_DEVICE void fetch(Tile<kWidth, kRows>& tile, Part part, int count, Source source) const {
    const int first = static_cast<int>(part) * kWidth;
    if (!is_quantized()) {
      tile.template for_each_chunk<kWarps>([&](uint4* chunk, int row, int index) {
        copy_or_zero_async<16>(chunk, op_.cache + (first + index * 8) * sizeof(half) + source(row) * kHalfRowBytes,
                               row < count);
      });
      return;
    }
    tile.template for_each_chunk<kWarps>([&](uint4* chunk, int row, int index) {
      const std::byte* start = op_.cache + source(row) * kCodeRowBytes;
      const int column = first + index * 8;
      copy_or_zero_async<8>(&chunk->x, start + column, row < count);
      copy_or_zero_async<4>(&chunk->z, start + 2 * kWidth + column / (2 * kUnitSize) * sizeof(half2), row < count);
    });
  }

  // The same for a run of positions in one page. `count` is of the whole tile.
  template <int kWarps, int kRows>
  BASALT_DEVICE void fetch_run(Tile<kWidth, kRows>& tile, Part part, unsigned first_row, int count) const {
    const int skipped = warp_index() % kWarps * (kRows / kWarps);
    fetch<kWarps>(tile, part, count - skipped, [&](int row) { return size_t{first_row + skipped} + row; });
  }

  // Each chunk of a Q8_0 tile holds its codes and its scale, and becomes fp16 in place.
  template <int kWarps, int kRows>
  BASALT_DEVICE void expand(Tile<kWidth, kRows>& tile) const {
    if (!is_quantized()) return;
    tile.template for_each_chunk<kWarps>([&](uint4* chunk, int /*row*/, int index) {
      const uint4 raw = *chunk;
      const half2 scale = as_half2(permute(raw.z, 0, index * 8 / kUnitSize % 2 == 0 ? 0x1010 : 0x3232));
      const uint2 low = scale_codes(raw.x, scale);
      const uint2 high = scale_codes(raw.y, scale);
      *chunk = {low.x, low.y, high.x, high.y};
    });
  }

 private:
  static constexpr size_t kHalfRowBytes = 2 * kWidth * sizeof(half);
  static constexpr size_t kCodeRowBytes = 2 * (kWidth + kWidth / kUnitSize * sizeof(half));

  struct Codes {
    uint32_t codes;
    half scale;
  };

  BASALT_DEVICE bool is_quantized() const { return op_.cache_type == Type::kQ8_0; }

  BASALT_DEVICE static Codes quantize(const float (&x)[4]) {
    const float own = max_or_nan(max_or_nan(fabsf(x[0]), fabsf(x[1])), max_or_nan(fabsf(x[2]), fabsf(x[3])));
    const float scale = reduce_in_head<kUnitSize / 4>(own, max_or_nan) * (1.0F / 127);
    const float inverse = scale >= FLT_MIN ? __fdividef(1, scale) : 0;
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) codes |= (__float2int_rn(x[i] * inverse) & 0xFF) << 8 * i;
    return {codes, __float2half_rn(scale)};
  }

  const Attend& op_;
  int kv_head_;
};

// The positions that a token sees, as a rising list.
struct Visible {
  const int32_t* blocks = nullptr;  // Null if it sees all.
  int block_shift = 0;
  int num_selected = 0;  // Positions in whole blocks.
  int tail = 0;          // The position that follows them in the list.
  int count;

  BASALT_DEVICE Visible(const Selection& selection, int token, int position) : count(position + 1) {
    if (selection.blocks == nullptr) return;
    block_shift = __ffs(selection.block_size) - 1;
    if (count >> block_shift <= selection.budget) return;
    blocks = selection.blocks + static_cast<size_t>(token) * selection.budget;
    num_selected = selection.budget << block_shift;
    tail = count >> block_shift << block_shift;
    count += num_selected - tail;
  }

  // Entries past the end repeat the last.
  BASALT_DEVICE int operator[](int index) const {
    index = min(index, count - 1);
    if (index >= num_selected) return tail + index - num_selected;
    return blocks[index >> block_shift] << block_shift | (index & ((1 << block_shift) - 1));
  }
};

}  // namespace basalt::cuda::attention
