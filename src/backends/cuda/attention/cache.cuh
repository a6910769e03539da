#pragma once

// The cache of keys and values, and its way to shared memory.
//
// A page is [KV head][position] rows, each a key and a value. In Q8_0 a row has their codes, and the scales of a head's
// rows follow them.

#include <algorithm>
#include <cfloat>

#include "backends/cuda/attention/heads.cuh"
#include "formats/coding.h"

namespace basalt::cuda::attention {

// Rows of fp16 in shared memory, as ldmatrix and warpgroup products read them: in panels of 64 columns, whose 16-byte
// chunks are permuted by xor with row % 8.
template <int kWidth, int kRows>
struct Tile {
  static constexpr int kPanelBytes = kRows * 128;

  uint4 chunks[kWidth / 8 * kRows];

  // Chunk `index + more_chunks` of row `row + more_rows`, where neither sum carries out of a low bit. Constants there
  // cost no register.
  BASALT_DEVICE uint4* chunk(unsigned row, unsigned index, unsigned more_rows = 0, unsigned more_chunks = 0) {
    const unsigned offset = (index / 8 * kRows + row) * 128 + (index ^ row) % 8 * 16;
    return &at<uint4>(&at<std::byte>(chunks) + (offset ^ (more_rows ^ more_chunks) % 8 * 16) +
                      (more_chunks / 8 * kRows + more_rows) * 128);
  }
  BASALT_DEVICE const uint4* chunk(unsigned row, unsigned index) const {
    return const_cast<Tile*>(this)->chunk(row, index);
  }
  BASALT_DEVICE uint2& quad(unsigned row, unsigned column) {
    return (&at<uint2>(chunk(row, column / 8)))[column / 4 % 2];
  }

  // Warps share the rows in equal runs, and a lane has kPiece values of a row at a time. Calls
  // `visit(chunk_at, row of the run, column)` for each of its pieces; `chunk_at(index)` is a chunk of that row.
  template <int kWarps, int kPiece, class Visit>
  BASALT_DEVICE void for_each_piece(Visit visit) {
    constexpr unsigned kLanes = kWidth / kPiece;
    const unsigned own = threadIdx.x % kWarpSize / kLanes;
    const unsigned row = threadIdx.x / kWarpSize % kWarps * (kRows / kWarps) + own;
#pragma unroll
    for (int i = 0; i < kRows / kWarps; i += kWarpSize / kLanes) {
      visit([&](unsigned index) { return chunk(row, index, i); }, own + i, threadIdx.x % kLanes * kPiece);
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
  BASALT_DEVICE Cache(const Attend& op, int kv_head, Type type)
      : op_(op), kv_head_(kv_head), is_quantized_(type == Type::kQ8_0) {}

  BASALT_DEVICE unsigned row_of(unsigned position) const {
    const unsigned page = op_.pages.table[position / kPageSize];
    return (page * op_.num_kv_heads + kv_head_) * kPageSize + position % kPageSize;
  }

  BASALT_DEVICE void store(const Head<kWidth>& head, Part part, unsigned row) const {
    head.for_each_quad([&](int column, const float (&x)[4]) {
      const int index = static_cast<int>(part) * kWidth + column;
      if (!is_quantized_) {
        at<uint2>(halves(row, index)) = round_to_halves(x);
        return;
      }
      const Codes quad = quantize(x);
      at<uint32_t>(codes(row, index)) = quad.codes;
      if (column % kUnitSize == 0) *scale(row, index) = quad.scale;
    });
  }

  // What `fetch` and `expand` would bring back after `store`.
  BASALT_DEVICE uint2 as_cached(const float (&x)[4]) const {
    if (!is_quantized_) return round_to_halves(x);
    const Codes quad = quantize(x);
    return scale_codes(quad.codes, __half2half2(quad.scale));
  }

  // Starts to copy the warp's run of a tile, whose row i is the cache's `source(i)`. Rows from `count` on become zeros.
  // Each thread then awaits its copies and calls `expand`.
  template <int kWarps, int kRows, class Source>
  BASALT_DEVICE void fetch(Tile<kWidth, kRows>& tile, Part part, int count, Source source) const {
    const int first = static_cast<int>(part) * kWidth;
    if (!is_quantized_) {
      tile.template for_each_piece<kWarps, 8>([&](auto chunk_at, int own, unsigned column) {
        copy_or_zero_async<16>(chunk_at(column / 8), halves(source(own), first + column), own < count);
      });
      return;
    }
    tile.template for_each_piece<kWarps, 16>([&](auto chunk_at, int own, unsigned column) {
      const size_t from = source(own);
      copy_or_zero_async<16>(chunk_at(chunk_of_codes(column)), codes(from, first + column), own < count);
      copy_or_zero_async<4>(chunk_at(chunk_of_codes(column) ^ 1), scale(from, first + column / 64 * 64), own < count);
    });
  }

  // The same for a run of positions in one page. `count` is of the whole tile.
  template <int kWarps, int kRows>
  BASALT_DEVICE void fetch_run(Tile<kWidth, kRows>& tile, Part part, unsigned first_row, int count) const {
    const int skipped = warp_index() % kWarps * (kRows / kWarps);
    fetch<kWarps>(tile, part, count - skipped, [&](int row) { return size_t{first_row + skipped} + row; });
  }

  // A Q8_0 tile becomes fp16 in place.
  template <int kWarps, int kRows>
  BASALT_DEVICE void expand(Tile<kWidth, kRows>& tile) const {
    if (!is_quantized_) return;
    // A few pieces are read before any is written, so that their waits overlap.
    constexpr int kRowsAtOnce = kWarpSize / (kWidth / 16);
    constexpr int kBatch = std::min(kRows / kWarps / kRowsAtOnce, 4);
    uint4 bytes[kBatch];
    uint32_t scales[kBatch];
    uint4* places[kBatch][2];
    int num_read = 0;
    tile.template for_each_piece<kWarps, 16>([&](auto chunk_at, int /*own*/, unsigned column) {
      const unsigned index = chunk_of_codes(column);
      bytes[num_read] = *(places[num_read][0] = chunk_at(index));
      scales[num_read] = (places[num_read][1] = chunk_at(index ^ 1))->x;
      if (++num_read < kBatch) return;
      num_read = 0;
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const half2 factor = as_half2(permute(scales[i / 2], 0, column / kUnitSize % 2 == 0 ? 0x1010 : 0x3232));
        const bool is_first = (index + i) % 2 == 0;
        const uint2 low = scale_codes(is_first ? bytes[i / 2].x : bytes[i / 2].z, factor);
        const uint2 high = scale_codes(is_first ? bytes[i / 2].y : bytes[i / 2].w, factor);
        *places[i / 2][i % 2] = {low.x, low.y, high.x, high.y};
      }
    });
  }

 private:
  static constexpr size_t kHalfRowBytes = 2 * kWidth * sizeof(half);
  static constexpr size_t kCodeRowBytes = 2 * kWidth;
  static constexpr size_t kScaleRowBytes = 2 * kWidth / kUnitSize * sizeof(half);

  struct Codes {
    uint32_t codes;
    half scale;
  };

  BASALT_DEVICE std::byte* halves(size_t row, int index) const {
    return op_.cache + row * kHalfRowBytes + index * sizeof(half);
  }
  BASALT_DEVICE std::byte* codes(size_t row, int index) const {
    return op_.cache + row / kPageSize * (kPageSize * kScaleRowBytes) + row * kCodeRowBytes + index;
  }
  BASALT_DEVICE half* scale(size_t row, int index) const {
    return &at<half>(op_.cache + (row / kPageSize + 1) * (kPageSize * kCodeRowBytes) + row * kScaleRowBytes) +
           index / kUnitSize;
  }

  // The codes of 16 values arrive in one of their two chunks, and their scale in the other. They alternate by panel,
  // which keeps neighbouring lanes in different banks.
  BASALT_DEVICE static unsigned chunk_of_codes(unsigned column) { return column / 8 + column / 64 % 2; }

  BASALT_DEVICE static Codes quantize(const float (&x)[4]) {
    const float own = max_or_nan(max_or_nan(fabsf(x[0]), fabsf(x[1])), max_or_nan(fabsf(x[2]), fabsf(x[3])));
    const float step = reduce_in_head<kUnitSize / 4>(own, max_or_nan) * (1.0F / 127);
    const float inverse = step >= FLT_MIN ? __fdividef(1, step) : 0;
    uint32_t bytes = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) bytes |= (__float2int_rn(x[i] * inverse) & 0xFF) << 8 * i;
    return {bytes, __float2half_rn(step)};
  }

  const Attend& op_;
  int kv_head_;
  bool is_quantized_;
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
