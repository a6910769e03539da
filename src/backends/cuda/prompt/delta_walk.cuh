#pragma once

// The second kernel of delta_chunks.cuh.

#include "backends/cuda/fragments.cuh"
#include "backends/cuda/prompt/delta_chunks.cuh"
#include "backends/cuda/prompt/fill.cuh"
#include "backends/cuda/wgmma.cuh"

namespace basalt::cuda::prompt::delta {

template <int kWidth>
struct alignas(1024) Stage {
  KeyChunk<kWidth> keys;
  ValueChunk<kWidth> values;
};

inline constexpr int kMaxStages = 4;
inline constexpr int kFinishers = 4 * kWarpSize;

// With room for fewer stages, the last are absent.
template <int kWidth>
struct WalkShared {
  Barrier full[kMaxStages];
  Barrier advanced[kMaxStages];
  Stage<kWidth> stages[kMaxStages];
};

// An earlier product, rounded, as the left operands of others.
template <bool kWgmma, int kTiles>
BASALT_DEVICE void round_sums(const float (&sums)[kTiles][4], uint4 (&left)[kTiles / 2]) {
#pragma unroll
  for (int k = 0; k < kTiles / 2; ++k) {
    left[k] = left_operand(sums, k);
    if constexpr (kWgmma) wgmma::pin(left[k]);
  }
}

// Runs the products that `start` makes on `sums` to their end.
template <bool kWgmma, class Start, class... Sums>
BASALT_DEVICE void run_products(Start start, Sums&... sums) {
  if constexpr (kWgmma) {
    const auto pin = [&] { (for_each_sum(sums, [](float& x, int, int) { wgmma::pin(x); }), ...); };
    pin();
    wgmma::begin();
    start();
    wgmma::commit();
    wgmma::await<0>();
    pin();
  } else {
    start();
  }
}

// sums += left * tile^T, over the tile's columns from 16 * `first`. With kWgmma, four warps share each reading of it.
template <bool kWgmma, int kTiles, int kCount, class Tile>
BASALT_DEVICE void multiply_by_columns(float (&sums)[kTiles][4], const uint4 (&left)[kCount], const Tile& tile,
                                       int first = 0) {
#pragma unroll
  for (int i = 0, k = first; i < kCount; ++i, ++k) {
    if constexpr (kWgmma) {
      const uint64_t columns = wgmma::describe(&at<std::byte>(&tile));
      wgmma::multiply<8 * kTiles>(sums[0], left[i],
                                  wgmma::offset_by(columns, k / 4 * Tile::kPanelBytes / 16 + k % 4 * 2));
    } else {
      add_times_transposed(sums, left[i], tile, k);
    }
  }
}

// sums += left * tile, over its first kChunk rows.
template <bool kWgmma, int kTiles, class Tile>
BASALT_DEVICE void multiply_by_rows(float (&sums)[kTiles][4], const uint4 (&left)[kChunk / 16], const Tile& tile) {
#pragma unroll
  for (int k = 0; k < kChunk / 16; ++k) {
    if constexpr (kWgmma) {
      const uint64_t rows = wgmma::describe_rows(&at<std::byte>(&tile), Tile::kPanelBytes);
      wgmma::multiply_by_rows<8 * kTiles>(sums[0], left[k], wgmma::offset_by(rows, k * 16 * 8));
    } else {
      add_times(sums, left[k], tile, k);
    }
  }
}

// Advances a warp's columns of the state over a chunk, and replaces its values with its outputs. The lane's two
// columns, and all that is linear in them, are held times `scales`, powers of two that keep them in fp16's range.
template <int kWidth, bool kWgmma>
BASALT_DEVICE void advance(float (&state)[kWidth / 8][4], Stage<kWidth>& stage, float2 scales) {
  ValueChunk<kWidth>& chunk = stage.values;
  const auto value = [&](int row, int token) -> float& { return chunk.values[token][warp_index() * 16 + row]; };
  const auto scale = [&](int row) { return row < 8 ? scales.x : scales.y; };

  using ByToken = float[kChunk / 8][4];

  float recalled[2 * kChunk / 8][4] = {};
  uint4 old_state[kWidth / 16];
  round_sums<kWgmma>(state, old_state);
  run_products<kWgmma>([&] { multiply_by_columns<kWgmma>(recalled, old_state, stage.keys); }, recalled);
  ByToken errors;
  ByToken outputs;
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) {
    errors[i / 4][i % 4] = recalled[i / 4][i % 4];
    outputs[i / 4][i % 4] = recalled[(kChunk / 2 + i) / 4][i % 4];
  }
  for_each_sum(errors, [&](float& x, int row, int token) {
    x = fmaf(-x, chunk.decay_from_start[token], value(row, token) * scale(row));
  });
  for_each_sum(outputs, [&](float& x, int, int token) { x *= chunk.decay_from_start[token]; });

  ByToken deltas = {};
  uint4 left[kChunk / 16];
  round_sums<kWgmma>(errors, left);
  run_products<kWgmma>([&] { multiply_by_columns<kWgmma>(deltas, left, chunk.factors); }, deltas);

  const float decay = chunk.decay_from_start[kChunk - 1];
  uint4 decayed[kChunk / 16];
  round_sums<kWgmma>(deltas, left);
  for_each_sum(deltas, [&](float& x, int, int token) { x *= chunk.decay_to_end[token]; });
  round_sums<kWgmma>(deltas, decayed);
  for_each_sum(state, [&](float& x, int, int) { x *= decay; });
  run_products<kWgmma>(
      [&] {
        multiply_by_columns<kWgmma>(outputs, left, chunk.factors, kChunk / 16);
        multiply_by_rows<kWgmma>(state, decayed, stage.keys);
      },
      outputs, state);

  const float2 factors = {__fdividef(rsqrtf(kWidth), scales.x), __fdividef(rsqrtf(kWidth), scales.y)};
  for_each_sum(outputs,
               [&](float x, int row, int token) { value(row, token) = x * (row < 8 ? factors.x : factors.y); });
}

// The warps that hold the state wait for nothing but their operands.
template <int kWidth, bool kWgmma>
BASALT_DEVICE void carry_state(const Chunks<kWidth>& job, WalkShared<kWidth>& shared) {
  const DeltaRule& op = job.op;
  const size_t head = blockIdx.x;
  float* matrix = op.state + (head * kWidth + warp_index() * 16) * kWidth;
  float state[kWidth / 8][4];
  float2 largest = {};
  for_each_sum(state, [&](float& x, int row, int column) {
    x = matrix[row * kWidth + column];
    float& of_row = row < 8 ? largest.x : largest.y;
    of_row = fmaxf(of_row, fabsf(x));
  });
#pragma unroll 16
  for (int chunk = lane_index() % 4; chunk < job.num_chunks; chunk += 4) {
    const float* own = job.largest + (head * job.num_chunks + chunk) * kWidth + warp_index() * 16 + lane_index() / 4;
    largest = {fmaxf(largest.x, own[0]), fmaxf(largest.y, own[8])};
  }
  const auto scale_for = [](float magnitude) {
    return power_of_two(min(max(6 - exponent_of(reduce_lanes<4>(magnitude, Max{})), -100), 100));
  };
  const float2 scales = {scale_for(largest.x), scale_for(largest.y)};
  for_each_sum(state, [&](float& x, int row, int) { x *= row < 8 ? scales.x : scales.y; });

  for (int chunk = 0; chunk < job.num_chunks; ++chunk) {
    const int stage = chunk % job.num_stages;
    shared.full[stage].wait(chunk / job.num_stages % 2);
    advance<kWidth, kWgmma>(state, shared.stages[stage], scales);
    fence_bulk_copies();
    shared.advanced[stage].arrive();
  }
  for_each_sum(state, [&](float x, int row, int key) {
    matrix[row * kWidth + key] = __fdividef(x, row < 8 ? scales.x : scales.y);
  });
}

// The other warps fetch the chunks, apply the gated norm to their outputs, and bring the convolution's history up to
// date.
template <int kWidth>
BASALT_DEVICE void finish_chunks(const Chunks<kWidth>& job, WalkShared<kWidth>& shared) {
  const DeltaRule& op = job.op;
  const size_t head = blockIdx.x;
  const int thread = threadIdx.x - 2 * kWidth;
  const auto request = [&](int chunk) {
    if (chunk >= job.num_chunks || uniform_warp_index() != kWidth / 16) return;
    Stage<kWidth>& stage = shared.stages[chunk % job.num_stages];
    Fill fill(shared.full[chunk % job.num_stages], job.bulk);
    fill.copy(&stage.keys, &job.keys[head % op.num_key_heads * job.num_chunks + chunk], sizeof stage.keys);
    fill.copy(&stage.values, &job.values[head * job.num_chunks + chunk], sizeof stage.values, true);
    fill.finish();
  };
  for (int chunk = 0; chunk < job.num_stages; ++chunk) request(chunk);

  // Eight threads share a token, and take four values at a time.
  constexpr int kPasses = kChunk * 8 / kFinishers;
  constexpr int kQuads = kWidth / 32;
  const int column = thread % 8 * 4;
  const auto token_of = [&](int chunk, int pass) { return chunk * kChunk + (pass * kFinishers + thread) / 8; };
  const auto place = [&](int token) {
    return (static_cast<size_t>(token) * op.num_value_heads + head) * kWidth + column;
  };
  const auto load = [](float4(&quads)[kQuads], const float* first) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) quads[i] = at<float4>(first + 32 * i);
  };
  float4 z[kPasses][kQuads];
  const auto load_z = [&](int chunk) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      load(z[pass], op.z + place(min(token_of(chunk, pass), job.num_tokens - 1)));
  };
  float4 gains[kQuads];
  load(gains, op.norm.gain + column);
  load_z(0);

  for (int index = thread; index < 3 * kWidth; index += kFinishers) {
    Convolution convolution;
    convolution.load(op, head, index);
    for (size_t token = max(0, job.num_tokens - kMaxHistory); token < job.num_tokens; ++token) {
      convolution.next(op.qkv[token * op.num_channels() + channel_of(op, head, index)]);
    }
    convolution.store(op, head, index);
  }

  for (int chunk = 0; chunk < job.num_chunks; ++chunk) {
    const int stage = chunk % job.num_stages;
    float4 gates[kPasses][kQuads];
#pragma unroll
    for (int i = 0; i < kPasses * kQuads; ++i) {
      gates[i / kQuads][i % kQuads] = map([&](float x, float gain) { return gain * output_gate(op, x); },
                                          z[i / kQuads][i % kQuads], gains[i % kQuads]);
    }
    load_z(chunk + 1);

    shared.advanced[stage].wait(chunk / job.num_stages % 2);
    float4 outputs[kPasses][kQuads];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      load(outputs[pass], &shared.stages[stage].values.values[token_of(0, pass)][column]);
    NamedBarrier{1, kFinishers}.sync();
    request(chunk + job.num_stages);

#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      float squares = 0;
      for (const float4& quad : outputs[pass]) squares += dot(quad, quad);
      const float factor = inverse_rms(reduce_lanes<8>(squares, Sum{}), kWidth, op.norm.epsilon);
      if (token_of(chunk, pass) >= job.num_tokens) continue;
      float* out = op.out + place(token_of(chunk, pass));
#pragma unroll
      for (int i = 0; i < kQuads; ++i)
        at<float4>(out + 32 * i) =
            map([&](float x, float gate) { return x * factor * gate; }, outputs[pass][i], gates[pass][i]);
    }
  }
}

template <int kWidth, bool kWgmma>
__global__ void __launch_bounds__(2 * kWidth + kFinishers) walk_kernel(const __grid_constant__ Chunks<kWidth> job) {
  auto& shared = at<WalkShared<kWidth>>(dynamic_shared());
  if (threadIdx.x < kMaxStages) {
    shared.full[threadIdx.x].init_for_copies(job.bulk);
    shared.advanced[threadIdx.x].init(2 * kWidth);
    fence_bulk_copies();
  }
  __syncthreads();
  take_turn();
  if (uniform_warp_index() < kWidth / 16) return carry_state < kWidth, kWgmma && wgmma::kAvailable > (job, shared);
  finish_chunks(job, shared);
}

}  // namespace basalt::cuda::prompt::delta
