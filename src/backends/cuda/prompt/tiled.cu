// A block multiplies one tile of tokens by a tile of weight rows for each of its warps. Activations pass through a ring
// in shared memory, which the warps refill in turn. Weights go from global memory to the registers of the one warp that
// needs them. Warps meet only at the ring's barriers, so some decode while others keep the tensor cores busy.

#include "backends/cuda/layout.cuh"
#include "backends/cuda/prompt/tiled.h"
#include "backends/cuda/rows.cuh"
#include "backends/cuda/wgmma.cuh"

namespace basalt::cuda::prompt {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kStages = 5;
constexpr int kLookAhead = 3;  // A stage is refilled two steps after its use, by when the slowest warp has left it.
constexpr int kStageBytes = kTileTokens * kSlotBytes;
constexpr int kPrefetchSteps = 8;

struct Shared {
  std::byte stages[kStages][kStageBytes];
  Barrier full[kStages];
  Barrier empty[kStages];
  float scales[kTileTokens];
};

struct Product {
  HalfRows input;
  TokenTiles tiles;
  bool bulk;
  int num_targets;
  Target targets[kMaxTargets];
  int first_blocks[kMaxTargets];
};

using Sums = float[kTileTokens / 2];  // [token / 8][row 2g or 2g + 1][token 2t or 2t + 1]
using Fragments = uint4[kStepColumns / 16];

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <int kTokens>
BASALT_DEVICE void multiply_by_warpgroup(Sums& sums, Fragments& weights, const std::byte* stage) {
  const uint64_t descriptor = wgmma::describe(stage);
#pragma unroll
  for (uint4& a : weights) wgmma::pin(a);
  wgmma::begin();
#pragma unroll
  for (int k = 0; k < 4; ++k) wgmma::multiply<kTokens>(sums, weights[k], descriptor + 2 * k);
  wgmma::finish();
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) wgmma::pin(sums[i]);
}
#endif

// Only as many columns as the tile has tokens, rounded up, so that a small group costs little.
template <bool kWarpgroup>
BASALT_DEVICE void multiply_step(Sums& sums, Fragments& weights, const std::byte* stage, int num_tokens) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (kWarpgroup) {
    if (num_tokens > 96) return multiply_by_warpgroup<128>(sums, weights, stage);
    if (num_tokens > 64) return multiply_by_warpgroup<96>(sums, weights, stage);
    if (num_tokens > 32) return multiply_by_warpgroup<64>(sums, weights, stage);
    return multiply_by_warpgroup<32>(sums, weights, stage);
  }
#endif
  const int lane = lane_index();
#pragma unroll
  for (int first = 0; first < kTileTokens; first += 32) {
    if (first >= num_tokens) break;
#pragma unroll
    for (int unit = 0; unit < 2; ++unit) {
#pragma unroll
      for (int token = first; token < first + 32; token += 8) {
        const uint4 b =
            load_matrices(stage + (token + lane % 8) * kSlotBytes + ((4 * unit + lane / 8) ^ lane % 8) * 16);
        mma_half(sums + token / 2, weights[2 * unit], b.x, b.y);
        mma_half(sums + token / 2, weights[2 * unit + 1], b.z, b.w);
      }
    }
  }
}

// The ring of one tile's activations.
class Ring {
 public:
  BASALT_DEVICE Ring(const Product& product, const TokenTile& tile, int num_steps)
      : product_(product), tile_(tile), num_steps_(num_steps) {
    if (threadIdx.x < kStages) {
      shared().full[threadIdx.x].init_for_copies(product.bulk);
      shared().empty[threadIdx.x].init(num_warps());
    }
    if (threadIdx.x < tile.size) shared().scales[threadIdx.x] = product.input.scales[tile.first_slot + threadIdx.x];
    __syncthreads();
    if (warp_index() < kLookAhead) request(warp_index());
  }

  BASALT_DEVICE static Shared& shared() { return at<Shared>(dynamic_shared()); }

  BASALT_DEVICE const std::byte* acquire(unsigned step) {
    if ((step & (num_warps() - 1)) == warp_index()) request(step + kLookAhead);
    shared().full[step % kStages].wait(step / kStages % 2);
    return shared().stages[step % kStages];
  }

  BASALT_DEVICE void release(unsigned step) {
    __syncwarp();
    if (lane_index() == 0) shared().empty[step % kStages].arrive();
  }

 private:
  BASALT_DEVICE void request(unsigned step) {
    if (step >= num_steps_) return;
    if (step >= kStages) shared().empty[step % kStages].wait((step / kStages - 1) % 2);
    shared().full[step % kStages].copy(shared().stages[step % kStages], product_.input.at(step, tile_.first_slot),
                                       round_up(tile_.size, kSlotAlignment) * kSlotBytes, product_.bulk, false);
    __syncwarp();
  }

  const Product& product_;
  TokenTile tile_;
  int num_steps_;
};

template <class Format, bool kWarpgroup>
BASALT_DEVICE void accumulate(Sums& sums, Ring& ring, const PackedMatrix& matrix, const std::byte* weights,
                              int num_tokens) {
  using Share = StepOf<Format>;
  constexpr int kStepBytes = Share::kSlabBytes / Share::kSteps;
  const int lane = lane_index();
  const int num_steps = matrix.num_steps();
  const auto prefetch = [&](int step) {
    if (step < num_steps && lane * 128 < kStepBytes) prefetch_to_l2(weights + step * kStepBytes + lane * 128);
  };
  for (int step = 0; step < kPrefetchSteps; ++step) prefetch(step);

  Share share = Share::load(weights, 0, lane);
#pragma unroll 1
  for (int step = 0; step < num_steps; ++step) {
    Fragments fragments;
#pragma unroll
    for (int unit = 0; unit < 2; ++unit) {
      const uint4 upper = share.halves(2 * unit, lane, matrix.grid);
      const uint4 lower = share.halves(2 * unit + 1, lane, matrix.grid);
      fragments[2 * unit] = fragment(upper, lower, false);
      fragments[2 * unit + 1] = fragment(upper, lower, true);
    }
    share = Share::load(weights, min(step + 1, num_steps - 1), lane);
    prefetch(step + kPrefetchSteps);
    multiply_step<kWarpgroup>(sums, fragments, ring.acquire(step), num_tokens);
    ring.release(step);
  }
}

// Results pass through shared memory, a few tokens at a time, so that one compact loop writes whole lines.
BASALT_DEVICE void write_out(const Sums& sums, const Target& target, int first_row, int first_token, int num_tokens) {
  constexpr int kBatch = 64;
  const int block_rows = num_warps() * kTileRows;
  const int stride = block_rows + 4;
  const int rows = target.matrix.rows;
  float* results = &at<float>(Ring::shared().stages);
#pragma unroll
  for (int first = 0; first < kTileTokens; first += kBatch) {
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

    const int row = threadIdx.x * 4 & (block_rows - 1);
    if (first_row + row >= rows) continue;
#pragma unroll 2
    for (int token = threadIdx.x * 4 / block_rows; token < min(kBatch, num_tokens - first); token += 8) {
      const float* four = results + token * stride + row;
      const float scale = Ring::shared().scales[first + token];
      if (rows % 4 == 0) {
        const float4 y = at<float4>(four);
        emit(target.output, rows, first_token + first + token, first_row + row,
             float4{y.x * scale, y.y * scale, y.z * scale, y.w * scale});
      } else {
#pragma unroll 1
        for (int i = 0; i < min(4, rows - first_row - row); ++i)
          emit(target.output, rows, first_token + first + token, first_row + row + i, four[i] * scale);
      }
    }
  }
}

template <bool kWarpgroup>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1) tiled_kernel(const __grid_constant__ Product product) {
  take_turn();
  int index = product.num_targets - 1;
  while (product.first_blocks[index] > blockIdx.x) --index;
  const Target& target = product.targets[index];
  const PackedMatrix& matrix = target.matrix;

  const TokenTiles& tiles = product.tiles;
  int first_token = blockIdx.y * kTileTokens;
  TokenTile tile = {0, target.stream * tiles.stream_slots + first_token,
                    min(kTileTokens, tiles.num_tokens - first_token)};
  if (tiles.list != nullptr) {
    tile = tiles.list[blockIdx.y];
    first_token = tile.first_slot;
  }
  if (tile.size == 0) return;

  const int first_tile = (blockIdx.x - product.first_blocks[index]) * num_warps();
  const std::byte* weights = matrix.tile(min(first_tile + warp_index(), matrix.num_tiles() - 1), tile.matrix);
  Ring ring(product, tile, matrix.num_steps());
  Sums sums = {};
  dispatch(matrix.format,
           [&]<class Format> { accumulate<Format, kWarpgroup>(sums, ring, matrix, weights, tile.size); });
  write_out(sums, target, first_tile * kTileRows, first_token, tile.size);
}

}  // namespace

void multiply(Queue& queue, const HalfRows& input, const TokenTiles& tiles, std::span<const Target> targets) {
  const Device& device = queue.device();
  const int warps = queue.tuning().prompt_warps != 0 ? queue.tuning().prompt_warps : 8;
  Product product{input, tiles, device.modern()};
  int num_blocks = 0;
  for (const Target& target : targets) {
    product.first_blocks[product.num_targets] = num_blocks;
    product.targets[product.num_targets++] = target;
    num_blocks += ceil_div(target.matrix.num_tiles(), warps);
  }
  queue.launch(device.has_wgmma() ? tiled_kernel<true> : tiled_kernel<false>,
               {dim3(num_blocks, tiles.count), warps * kWarpSize, sizeof(Shared)}, product);
}

}  // namespace basalt::cuda::prompt
