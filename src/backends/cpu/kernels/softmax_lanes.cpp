#include <algorithm>

#include "backends/cpu/kernels/softmax.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/softmax_lanes.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/cached_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace basalt::cpu::HWY_NAMESPACE {
namespace {

constexpr int kChunkSize = QueryBlock::kChunkSize;
constexpr int kMaxTiles = QueryBlock::kMaxQueries / kTileRows;

constexpr ptrdiff_t padded(ptrdiff_t width) { return width + QueryBlock::kPadding; }

// Sixteen queries. Their tiles are [i][query].
struct Tile {
  float* queries;
  float* sums;
  Column<Floats> positions;
  int last_position;
  Column<Floats> best;
  Column<Floats> total;
};

// out[row] = fade * out[row] + the sum over columns of tile[column] * x[row * row_step + column * column_step].
// Without a fade, `out` is only written.
HWY_NOINLINE HWY_FLATTEN void multiply(const float* tile, int num_columns, const float* x, ptrdiff_t row_step,
                                       ptrdiff_t column_step, int num_rows, const Column<Floats>* fade, float* out) {
  for_groups<kFloatRows>(0, num_rows, [&]<int kCount>(ptrdiff_t first) HWY_ATTR {
    float* rows = out + first * kTileRows;
    std::array<const float*, kCount> inputs;
    Registers<Floats, kCount> sums{};
    HWY_UNROLL(16)
    for (ptrdiff_t i = 0; i < kCount; ++i) {
      inputs[i] = x + (first + i) * row_step;
      for (int v = 0; v < kTileVectors; ++v) {
        sums[i][v] = fade != nullptr ? (*fade)[v] * load_floats(rows + i * kTileRows + v * kLanes) : hn::Zero(kF32);
      }
    }
    for (ptrdiff_t i = 0; i < num_columns; ++i) add_column<kCount>(tile + i * kTileRows, inputs, i * column_step, sums);
    store_rows(sums, rows, kTileRows);
  });
}

// Turns the scores of the positions from `first` on into weights, and returns the factor of the sums so far.
HWY_INLINE Column<Floats> weigh(float* scores, int first, int size, Tile& tile) {
  Column<Floats> fade{};
  for (int v = 0; v < kTileVectors; ++v, scores += kLanes) {
    const Floats num_ahead = tile.positions[v] - splat(static_cast<float>(first));
    const auto sees = [&](ptrdiff_t i) HWY_ATTR { return splat(static_cast<float>(i)) <= num_ahead; };
    Floats best = tile.best[v];
    for (ptrdiff_t i = 0; i < size; ++i)
      best = hn::Max(best, hn::IfThenElse(sees(i), load_floats(scores + i * kTileRows), tile.best[v]));

    fade[v] = exponential(tile.best[v] - best);
    Floats total = tile.total[v] * fade[v];
    for (ptrdiff_t i = 0; i < size; ++i) {
      const Floats weights = hn::IfThenElseZero(sees(i), exponential(load_floats(scores + i * kTileRows) - best));
      hn::StoreU(weights, kF32, scores + i * kTileRows);
      total += weights;
    }
    tile.best[v] = best;
    tile.total[v] = total;
  }
  return fade;
}

// Lanes past the block's end repeat its last query.
HWY_INLINE void start_tile(const QueryBlock& block, int first, ptrdiff_t width, Tile& tile) {
  std::array<float, kTileRows> positions;
  for (int lane = 0; lane < kTileRows; ++lane) {
    const int query = std::min(first + lane, block.num_queries - 1);
    tile.last_position = (block.first_query + query) / block.group_size;
    positions[lane] = static_cast<float>(tile.last_position);
    for (ptrdiff_t i = 0; i < width; ++i) tile.queries[i * kTileRows + lane] = block.queries[query * width + i];
  }
  std::fill_n(tile.sums, width * kTileRows, 0);
  for (int v = 0; v < kTileVectors; ++v) tile.positions[v] = load_floats(&positions[v * kLanes]);
  tile.best.fill(splat(hwy::LowestValue<float>()));
  tile.total.fill(hn::Zero(kF32));
}

void attend_by_lanes(const CachedHead& head, const QueryBlock& block, float* scratch, Gathered* out) {
  const ptrdiff_t width = head.width;
  float* keys = scratch;
  float* values = keys + kChunkSize * padded(width);
  const int num_tiles = ceil_div(block.num_queries, kTileRows);
  std::array<Tile, kMaxTiles> tiles{};
  for (int i = 0; i < num_tiles; ++i) {
    tiles[i].queries = values + kChunkSize * padded(width) + width * kTileRows * 2 * i;
    tiles[i].sums = tiles[i].queries + width * kTileRows;
    start_tile(block, i * kTileRows, width, tiles[i]);
  }

  const int end = tiles[num_tiles - 1].last_position + 1;
  for (int first = 0; first < end; first += kChunkSize) {
    for (int i = 0; i < std::min(kChunkSize, end - first); ++i) {
      widen_row(head, head.key(first + i), keys + i * padded(width));
      widen_row(head, head.value(first + i), values + i * padded(width));
    }
    for (Tile& tile : std::span(tiles.data(), num_tiles)) {
      const int size = std::min(kChunkSize, tile.last_position + 1 - first);
      if (size <= 0) continue;
      alignas(kLineBytes) std::array<float, size_t{kChunkSize} * kTileRows> scores;
      multiply(tile.queries, head.width, keys, padded(width), 1, size, nullptr, scores.data());
      const Column<Floats> fade = weigh(scores.data(), first, size, tile);
      multiply(scores.data(), size, values, 1, padded(width), head.width, &fade, tile.sums);
    }
  }

  for (int query = 0; query < block.num_queries; ++query) {
    const Tile& tile = tiles[query / kTileRows];
    const int lane = query % kTileRows;
    for (ptrdiff_t i = 0; i < width; ++i) out[query].sum[i] = tile.sums[i * kTileRows + lane];
    out[query].best = hn::ExtractLane(tile.best[lane / kLanes], lane % kLanes);
    out[query].total = hn::ExtractLane(tile.total[lane / kLanes], lane % kLanes);
  }
}

}  // namespace
}  // namespace basalt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace basalt::cpu {

void attend_by_lanes(const CachedHead& head, const QueryBlock& block, float* scratch, Gathered* out) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(attend_by_lanes)(head, block, scratch, out);
}

}  // namespace basalt::cpu
#endif
