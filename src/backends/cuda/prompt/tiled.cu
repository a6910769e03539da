// A block multiplies one tile of tokens by a tile of weight rows for each of its warps. Activations pass through a ring
// in shared memory, which the warps refill in turn. Weights go from global memory to the registers of the one warp that
// needs them. Warps meet only at the ring's barriers, so some decode while others keep the tensor cores busy.

#include <algorithm>

#include "backends/cuda/layout.cuh"
#include "backends/cuda/prompt/results.cuh"
#include "backends/cuda/wgmma.cuh"

namespace basalt::cuda::prompt {
namespace {

constexpr int kPrefetchSteps = 8;
constexpr int kMaxGridBytes = 8192 + 16;

// A decoded weight serves a tile's tokens, so wide tiles decode less; but their sums leave registers for only one
// block on a multiprocessor, whose ends then overlap with nothing.
template <bool kHasWarpgroups, int kCapacity>
struct Shape {
  static constexpr bool kWarpgroup = kHasWarpgroups;
  static constexpr int kTokens = kCapacity;
  static constexpr int kMaxWarps = kTokens == 128 ? 16 : 12;
  static constexpr int kStages = kWarpgroup ? 6 : 5;

  using Sums = float[kTokens / 2];  // [token / 8][row 2g or 2g + 1][token 2t or 2t + 1]

  struct Shared {
    std::byte stages[kStages][kTokens * kSlotBytes];
    alignas(16) std::byte grid[kMaxGridBytes];
    Barrier full[kStages];
    Barrier empty[kStages];
    float scales[kTokens];
  };

  BASALT_DEVICE static Shared& shared() { return at<Shared>(dynamic_shared()); }
};

struct Product {
  HalfRows input;
  TokenTiles tiles;
  bool bulk;
  int num_targets;
  Target targets[kMaxTargets];
  HalfResults halves[kMaxTargets];
  int first_blocks[kMaxTargets];
};

using Fragments = uint4[2];  // Of one unit.

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// The least multiple of 32 columns, from kLeast to kMost, that covers `num_tokens`.
template <int kLeast, int kMost>
BASALT_DEVICE void start_products(float* sums, const Fragments& weights, uint64_t descriptor, int num_tokens) {
  if constexpr (kLeast < kMost) {
    constexpr int kMiddle = (kLeast + kMost) / 64 * 32;
    if (num_tokens > kMiddle) return start_products<kMiddle + 32, kMost>(sums, weights, descriptor, num_tokens);
    start_products<kLeast, kMiddle>(sums, weights, descriptor, num_tokens);
  } else {
    wgmma::begin();
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      wgmma::multiply<(kMost < 128 ? kMost : 128)>(sums, weights[k], descriptor + 2 * k);
      if constexpr (kMost > 128)
        wgmma::multiply<kMost - 128>(sums + 64, weights[k], descriptor + 2 * k + 128 * kSlotBytes / 16);
    }
    wgmma::commit();
  }
}
#endif

// Starts a unit's products, over only as many columns as the tile has tokens, rounded up, so that a small group costs
// little. Those of the unit before have ended when it returns.
template <class Shape>
BASALT_DEVICE void multiply_unit(typename Shape::Sums& sums, Fragments& weights, const std::byte* stage, int unit,
                                 int num_tokens) {
  if constexpr (Shape::kWarpgroup) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    for (uint4& a : weights) wgmma::pin(a);
    wgmma::await<0>();
    if (num_tokens > Shape::kTokens - 32)
      return start_products<Shape::kTokens, Shape::kTokens>(sums, weights, wgmma::describe(stage) + 4 * unit,
                                                            num_tokens);
    start_products<Shape::kTokens == 128 ? 32 : 64, Shape::kTokens - 32>(sums, weights,
                                                                         wgmma::describe(stage) + 4 * unit, num_tokens);
#endif
  } else {
    const int lane = lane_index();
#pragma unroll
    for (int token = 0; token < Shape::kTokens; token += 8) {
      if (token % 32 == 0 && token >= num_tokens) break;
      const uint4 b = load_matrices(stage + (token + lane % 8) * kSlotBytes + ((4 * unit + lane / 8) ^ lane % 8) * 16);
      mma_half(sums + token / 2, weights[0], b.x, b.y);
      mma_half(sums + token / 2, weights[1], b.z, b.w);
    }
  }
}

// The ring of one tile's activations.
template <class Shape>
class Ring {
 public:
  BASALT_DEVICE Ring(const Product& product, const TokenTile& tile, int num_steps)
      : product_(product), tile_(tile), num_steps_(num_steps), next_request_(uniform_warp_index()) {
    if (threadIdx.x < kStages) {
      shared().full[threadIdx.x].init_for_copies(product.bulk);
      shared().empty[threadIdx.x].init(num_warps());
    }
    __syncthreads();
    if (next_request_ < kLookAhead) request();
  }

  BASALT_DEVICE const std::byte* acquire(int step) {
    if (step + kLookAhead == next_request_) request();
    shared().full[stage_].wait(parity_);
    return shared().stages[stage_];
  }

  // Moves on to the next step, and frees the stage of the one before the current.
  BASALT_DEVICE void advance(int step) {
    if (step > 0 && lane_index() == 0) shared().empty[stage_ == 0 ? kStages - 1 : stage_ - 1].arrive();
    if (++stage_ == kStages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  static constexpr int kStages = Shape::kStages;
  static constexpr int kLookAhead = kStages - 3;  // By when a stage is refilled, the slowest warp has left it.

  BASALT_DEVICE static auto& shared() { return Shape::shared(); }

  BASALT_DEVICE void request() {
    const unsigned step = next_request_;
    next_request_ += num_warps();
    if (step >= num_steps_) return;
    if (step >= kStages) shared().empty[step % kStages].wait((step / kStages - 1) % 2);
    const Copy copy{shared().stages[step % kStages], product_.input.at(step, tile_.first_slot),
                    round_up(tile_.size, kSlotAlignment) * kSlotBytes, &shared().full[step % kStages]};
    copy.start(lane_index() == 0, product_.bulk, false);
    __syncwarp();
  }

  const Product& product_;
  TokenTile tile_;
  int num_steps_;
  int next_request_;  // The step whose copy this warp starts next.
  int stage_ = 0;
  int parity_ = 0;
};

// Each unit is decoded while the one before is multiplied.
template <class Format, class Shape>
BASALT_DEVICE void accumulate(typename Shape::Sums& sums, Ring<Shape>& ring, const PackedMatrix& matrix,
                              const std::byte* weights, int num_tokens) {
  using Share = StepOf<Format>;
  constexpr int kStepBytes = Share::kSlabBytes / Share::kSteps;
  const int lane = fresh_lane_index();
  const int num_steps = matrix.num_steps();
  const Codebook grid = Codebook::of<Share>(&at<uint32_t>(Shape::shared().grid));
  const auto prefetch = [&](int step) {
    if (step < num_steps && lane * 128 < kStepBytes) prefetch_to_l2(weights + step * kStepBytes + lane * 128);
  };
#pragma unroll 1
  for (int step = 1; step < kPrefetchSteps; ++step) prefetch(step);

  Share share = Share::load(weights, 0, lane);
  const auto decode = [&](int unit, Fragments& fragments) {
    const uint4 upper = share.halves(2 * unit, lane, grid);
    const uint4 lower = share.halves(2 * unit + 1, lane, grid);
    fragments[0] = fragment(upper, lower, false);
    fragments[1] = fragment(upper, lower, true);
  };
  Fragments first;
  Fragments second;
#pragma unroll 1
  for (int step = 0; step < num_steps; ++step) {
    // With room for it, the next step's weights are asked for a whole step ahead.
    constexpr bool kEarly = Shape::kTokens > 128 && sizeof(Share) <= 64;
    Share next = share;
    if constexpr (kEarly) next = Share::load(weights, min(step + 1, num_steps - 1), lane);
    decode(0, first);
    const std::byte* stage = ring.acquire(step);
    multiply_unit<Shape>(sums, first, stage, 0, num_tokens);
    ring.advance(step);
    decode(1, second);
    share = kEarly ? next : Share::load(weights, min(step + 1, num_steps - 1), lane);
    prefetch(step + kPrefetchSteps);
    multiply_unit<Shape>(sums, second, stage, 1, num_tokens);
  }
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (Shape::kWarpgroup) {
    wgmma::await<0>();
#pragma unroll
    for (float& sum : sums) wgmma::pin(sum);
  }
#endif
}

// Results pass through shared memory, a few tokens at a time, so that one compact loop writes whole lines.
template <class Shape>
BASALT_DEVICE void write_out(const typename Shape::Sums& sums, const Target& target, const HalfResults& halves,
                             int first_row, int first_token, int num_tokens) {
  constexpr int kBatch = Shape::kTokens / 2;
  const int block_rows = num_warps() * kTileRows;
  const int stride = block_rows + 4;
  const int rows = target.matrix.rows;
  float* results = &at<float>(Shape::shared().stages);
#pragma unroll
  for (int first = 0; first < Shape::kTokens; first += kBatch) {
    if (first >= num_tokens) break;
    __syncthreads();
    float* own = results + lane_index() % 4 * 2 * stride + warp_index() * kTileRows + lane_index() / 4 * 2;
#pragma unroll
    for (int token = 0; token < kBatch; token += 8) {
      const float* four = sums + (first + token) / 2;
      at<float2>(own + token * stride) = {four[0], four[2]};
      at<float2>(own + (token + 1) * stride) = {four[1], four[3]};
    }
    __syncthreads();

    const int row = threadIdx.x * 4 % block_rows;
    if (first_row + row >= rows) continue;
#pragma unroll 1
    for (int token = threadIdx.x * 4 / block_rows; token < min(kBatch, num_tokens - first); token += 8) {
      const float4 y = at<float4>(results + token * stride + row);
      if (halves.values == nullptr) {
        write_four(target.output, rows, first_token + first + token, first_row + row,
                   scale(Shape::shared().scales[first + token], y));
      } else {
        const float4 small = scale(HalfResults::kShrink, y);
        at<uint2>(halves.values + static_cast<size_t>(first_token + first + token) * halves.rows + first_row + row) = {
            bits_of(__floats2half2_rn(small.x, small.y)), bits_of(__floats2half2_rn(small.z, small.w))};
      }
    }
  }
}

template <class Shape>
BASALT_DEVICE void multiply_tile(const Product& product) {
  take_turn();
  int index = product.num_targets - 1;
  while (product.first_blocks[index] > blockIdx.x) --index;
  const Target& target = product.targets[index];
  const PackedMatrix& matrix = target.matrix;

  const TokenTiles& tiles = product.tiles;
  int first_token = blockIdx.y * Shape::kTokens;
  TokenTile tile = {0, target.stream * tiles.stream_slots + first_token,
                    min(Shape::kTokens, tiles.num_tokens - first_token)};
  if (tiles.list != nullptr) {
    tile = tiles.list[blockIdx.y];
    first_token = tile.first_slot;
  }
  if (tile.size == 0) return;

  const int first_tile = (blockIdx.x - product.first_blocks[index]) * num_warps();
  const std::byte* weights = matrix.tile(min(first_tile + uniform_warp_index(), matrix.num_tiles() - 1), tile.matrix);
  auto& shared = Shape::shared();
  for (int i = threadIdx.x * 16; i < matrix.grid_bytes; i += blockDim.x * 16)
    at<uint4>(shared.grid + i) = at<uint4>(matrix.grid + i / 4);
  Ring<Shape> ring(product, tile, matrix.num_steps());
  for (int i = threadIdx.x; i < tile.size; i += blockDim.x)
    copy_4_async(&shared.scales[i], product.input.scales + tile.first_slot + i);
  commit_copies();

  typename Shape::Sums sums = {};
  const int num_tokens = uniform(tile.size);
  dispatch(matrix.format, [&]<class Format> { accumulate<Format>(sums, ring, matrix, weights, num_tokens); });
  await_copies<0>();
  write_out<Shape>(sums, target, product.halves[index], first_tile * kTileRows, first_token, num_tokens);
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kMaxWarps* kWarpSize, 1)
    tiled_kernel(const __grid_constant__ Product product) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (!Shape::kWarpgroup)
#endif
    multiply_tile<Shape>(product);
}

// The sizes of a block, and the time that a multiprocessor takes for one, in any common unit.
struct Tiling {
  int tokens;
  int warps;
  int cost;
};

constexpr Tiling kNarrow = {128, 8, 23};  // Two at a time.
constexpr Tiling kTall = {128, 16, 43};
constexpr Tiling kWide = {192, 12, 47};

int count_blocks(std::span<const Target> targets, int warps) {
  int num_blocks = 0;
  for (const Target& target : targets) num_blocks += ceil_div(target.matrix.num_tiles(), warps);
  return num_blocks;
}

// The one whose last wave of blocks ends first.
Tiling choose_tiling(const Queue& queue, int num_tokens, std::span<const Target> targets) {
  if (!queue.device().has_wgmma()) return kNarrow;
  const int forced = queue.tuning().prompt_tokens;
  return std::ranges::min({kNarrow, kTall, kWide}, {}, [&](const Tiling& tiling) {
    if (forced != 0 && forced != tiling.tokens) return INT_MAX;
    const int num_blocks = count_blocks(targets, tiling.warps) * ceil_div(num_tokens, tiling.tokens);
    return ceil_div(num_blocks, queue.device().num_multiprocessors()) * tiling.cost;
  });
}

template <class Shape>
void launch(Queue& queue, Product& product, int warps) {
  if (queue.tuning().prompt_warps != 0) warps = std::min(queue.tuning().prompt_warps, Shape::kMaxWarps);
  const std::span<const Target> targets(product.targets, product.num_targets);
  for (size_t i = 0; i < targets.size(); ++i) product.first_blocks[i] = count_blocks(targets.first(i), warps);
  const Grid grid{dim3(count_blocks(targets, warps), product.tiles.count), warps * kWarpSize,
                  sizeof(typename Shape::Shared)};
  queue.launch(tiled_kernel<Shape>, grid, product);
}

}  // namespace

int tile_capacity(const Queue& queue, int group_size) {
  if (!queue.device().has_wgmma()) return kNarrow.tokens;
  if (queue.tuning().prompt_tokens != 0) return queue.tuning().prompt_tokens;
  return group_size > kNarrow.tokens ? kWide.tokens : kNarrow.tokens;
}

void multiply(Queue& queue, const HalfRows& input, TokenTiles tiles, std::span<const Target> targets,
              std::span<const HalfResults> halves) {
  Tiling tiling = tiles.capacity == kWide.tokens ? kWide : kNarrow;
  if (tiles.list == nullptr) {
    tiling = choose_tiling(queue, tiles.num_tokens, targets);
    tiles.count = ceil_div(tiles.num_tokens, tiling.tokens);
  }
  Product product{input, tiles, queue.device().modern(), static_cast<int>(targets.size())};
  std::ranges::copy(targets, product.targets);
  std::ranges::copy(halves, product.halves);
  if (!queue.device().has_wgmma()) return launch<Shape<false, kNarrow.tokens>>(queue, product, tiling.warps);
  if (tiling.tokens == kWide.tokens) return launch<Shape<true, kWide.tokens>>(queue, product, tiling.warps);
  launch<Shape<true, kNarrow.tokens>>(queue, product, tiling.warps);
}

}  // namespace basalt::cuda::prompt
