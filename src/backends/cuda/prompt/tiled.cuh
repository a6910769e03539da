#pragma once

// A block stays on its multiprocessor and takes pieces of work in turn. Each multiplying warp decodes one tile of
// weight rows into registers, and keeps their sums for the piece's tokens. Warps meet only at the barriers of the
// rings, so some decode or write results while others keep the tensor cores busy.

#include "backends/cuda/layout.cuh"
#include "backends/cuda/prompt/rings.cuh"
#include "backends/cuda/prompt/write_out.cuh"
#include "backends/cuda/wgmma.cuh"

namespace basalt::cuda::prompt {

using Fragments = uint4[4];  // Of a step.

template <class Format>
BASALT_DEVICE void decode(const StepOf<Format>& share, int lane, const Codebook& grid, Fragments& fragments) {
#pragma unroll
  for (int unit = 0; unit < 2; ++unit) {
    const uint4 upper = share.halves(2 * unit, lane, grid);
    const uint4 lower = share.halves(2 * unit + 1, lane, grid);
    fragments[2 * unit] = fragment(upper, lower, false);
    fragments[2 * unit + 1] = fragment(upper, lower, true);
  }
}

template <BlockShape kShape>
BASALT_DEVICE void multiply_step(Sums<kShape>& sums, const Fragments& weights, const std::byte* stage, int num_tokens) {
  const int lane = lane_index();
#pragma unroll
  for (int token = 0; token < kShape.max_tokens(); token += 8) {
    if (token % 32 == 0 && token >= num_tokens) break;
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      const uint4 b = load_matrices(stage + (token + lane % 8) * kSlotBytes + ((2 * k + lane / 8) ^ lane % 8) * 16);
      mma_half(sums + token / 2, weights[k], b.x, b.y);
      mma_half(sums + token / 2, weights[k + 1], b.z, b.w);
    }
  }
}

template <class Format, BlockShape kShape>
  requires(!kShape.wgmma)
BASALT_DEVICE void accumulate(Sums<kShape>& sums, Reader<kShape>& reader, const Codebook& grid, int num_tokens) {
  using Share = StepOf<Format>;
  const int lane = fresh_lane_index();
  reader.template for_each_run<Share::kSteps>(Share::kSlabBytes, [&](const std::byte* weights, int) {
#pragma unroll 1
    for (int step = 0; step < Share::kSteps; ++step) {
      Fragments fragments;
      decode(Share::load(weights, step, lane), lane, grid, fragments);
      const unsigned stage = reader.acquire();
      multiply_step<kShape>(sums, fragments, dynamic_shared() + kControlBytes + stage * kShape.step_bytes(),
                            num_tokens);
      reader.release(stage);
    }
  });
}

// Starts a step's products, over the least of widths kLeast to kMost that holds the tokens. Wide tiles are mostly full,
// and the others mostly short.
template <BlockShape kShape, int kLeast = 0, int kMost = kShape.widths.size() - 1>
BASALT_DEVICE void start_step(Sums<kShape>& sums, const Fragments& weights, uint64_t descriptor, int num_tokens) {
  if constexpr (kShape.widths[kLeast] < kShape.widths[kMost]) {
    constexpr int kMiddle = kShape == kWide ? kMost - 1 : kLeast;
    constexpr int kWidth = kShape.widths[kMiddle];
    if (num_tokens > kWidth) return start_step<kShape, kMiddle + 1, kMost>(sums, weights, descriptor, num_tokens);
    start_step<kShape, kLeast, kMiddle>(sums, weights, descriptor, num_tokens);
  } else {
    wgmma::begin();
#pragma unroll
    for (int k = 0; k < 4; ++k)
      wgmma::multiply<kShape.widths[kMost]>(sums, weights[k], wgmma::offset_by(descriptor, 2 * k));
    wgmma::commit();
  }
}

// Each step of a run is decoded while the one before is multiplied. No product is left running past its end: the
// compiler would then keep the fragments of every format in registers at once.
template <class Format, BlockShape kShape, int kRun>
BASALT_DEVICE void multiply_run(Sums<kShape>& sums, Reader<kShape>& reader, const std::byte* weights, int steps_left,
                                const Codebook& grid, int lane, int num_tokens) {
  using Share = StepOf<Format>;
  constexpr int kStage = kShape.stage_steps;
  const uint64_t ring = wgmma::describe(dynamic_shared() + kControlBytes);
  const auto exists = [&](int step) { return step < Share::kSteps || step < steps_left; };
  unsigned stages[kRun / kStage] = {};
  const auto has_ended = [&](int step) {
    if (step % kStage == kStage - 1 && exists(step - (kStage - 1))) reader.release(stages[step / kStage]);
  };

  Share share = Share::load(weights, 0, lane);
#pragma unroll
  for (int step = 0; step < kRun; ++step) {
    if (step >= 2) {
      wgmma::await<1>();
      has_ended(step - 2);
    }
    Fragments fragments;
    decode(share, lane, grid, fragments);
    if (step + 1 < kRun) share = Share::load(weights, step + 1, lane);
    for (uint4& a : fragments) wgmma::pin(a);
    if (!exists(step)) {
      wgmma::begin();
      wgmma::commit();
      continue;
    }
    if (step % kStage == 0) stages[step / kStage] = reader.acquire();
    const unsigned offset = (stages[step / kStage] * kStage + step % kStage) * (kShape.step_bytes() / 16);
    start_step<kShape>(sums, fragments, wgmma::offset_by(ring, offset), num_tokens);
  }
  if constexpr (kRun > 1 && kStage == 1) {
    wgmma::await<1>();
    has_ended(kRun - 2);
  }
  wgmma::await<0>();
  has_ended(kRun - 1);
}

template <class Format, BlockShape kShape>
  requires(kShape.wgmma)
BASALT_DEVICE void accumulate(Sums<kShape>& sums, Reader<kShape>& reader, const Codebook& grid, int num_tokens) {
  using Share = StepOf<Format>;
  constexpr int kRun = kShape.run_steps(Share::kSteps, Share::kSlabBytes / Share::kSteps);
  if constexpr (Quantized<Format> || kShape == kWide) {
    const int lane = fresh_lane_index();
    reader.template for_each_run<kRun>(
        kRun / Share::kSteps * Share::kSlabBytes, [&](const std::byte* weights, int left) {
          multiply_run<Format, kShape, kRun>(sums, reader, weights, left, grid, lane, num_tokens);
        });
#pragma unroll
    for (float& sum : sums) wgmma::pin(sum);
  }
}

template <BlockShape kShape>
BASALT_DEVICE void multiply_pieces(const Product& product) {
  constexpr NamedBarrier kMultipliers = {1, kShape.warps * kWarpSize};
  uint32_t* codebook = &at<uint32_t>(dynamic_shared() + product.weights.end());
  const uint32_t* loaded = nullptr;
  Reader<kShape> reader(product);
  take_turn();
  for (int left = Pieces(product).count() - blockIdx.x; left > 0; left -= gridDim.x) {
    const Piece piece = reader.next_piece();
    const Product::Part& part = product.parts[piece.part];
    const PackedMatrix& matrix = part.target.matrix;
    if (matrix.grid != nullptr && matrix.grid != loaded) {
      kMultipliers.sync();
#pragma unroll 1
      for (int i = threadIdx.x * 4; i < matrix.grid_bytes / 4; i += kMultipliers.num_threads * 4)
        at<uint4>(codebook + i) = at<uint4>(matrix.grid + i);
      kMultipliers.sync();
      loaded = matrix.grid;
    }

    if (uniform_warp_index() >= uniform(piece.num_tiles)) {
      reader.template for_each_run<kShape.stage_steps>(
          0, [&](const std::byte*, int) { reader.release(reader.acquire()); });
      continue;
    }
    const TokenFactors<kShape> scales(
        piece.tokens.size, [&](int token, int) { return product.input.scales[piece.tokens.first_slot + token]; });
    Sums<kShape> sums = {};
    dispatch(matrix.format, [&]<class Format> {
      accumulate<Format, kShape>(sums, reader, Codebook::of<StepOf<Format>>(codebook), piece.tokens.size);
    });
    write_out<kShape>(sums, part, piece, scales);
  }
  if (product.cluster > 1) sync_cluster();
}

template <BlockShape kShape>
BASALT_DEVICE void run_block(const Product& product) {
  if constexpr (!kShape.wgmma || wgmma::kAvailable) {
    init_rings<kShape>(product);
    const int fetcher = uniform_warp_index() - kShape.warps;
    if (fetcher < 0) {
      if constexpr (kShape.wgmma) wgmma::grow_registers<kShape == kWide ? 232 : 112>();
      multiply_pieces<kShape>(product);
    } else {
      if constexpr (kShape.wgmma) wgmma::shrink_registers<kShape == kWide ? 40 : 32>();
      if (fetcher == 0) fetch_activations<kShape>(product);
      if (fetcher == 1) fetch_weights<kShape>(product);
    }
  }
}

}  // namespace basalt::cuda::prompt
