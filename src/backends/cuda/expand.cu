// Packed weights and activations as plain numbers. No kernel here has shared memory or a barrier: a thread has so
// little to do that reading a codebook through the cache costs less than staging it.

#include "backends/cuda/layout.cuh"
#include "backends/cuda/operations.h"

namespace basalt::cuda {
namespace {

constexpr int kThreads = 128;

struct Expansion {
  PackedMatrix matrix;
  uint16_t* out;
};

// A warp expands one step of one tile. The weights are constant, so it decodes them while earlier kernels run.
template <class Format>
__global__ void __launch_bounds__(kThreads) expand_kernel(const Expansion job) {
  allow_next_kernel();
  const PackedMatrix& matrix = job.matrix;
  const unsigned index = blockIdx.x * num_warps() + warp_index();
  const int tile = min(index / matrix.num_steps(), matrix.num_tiles() - 1);
  const int step = index - tile * matrix.num_steps();
  if (step >= matrix.num_steps()) return;
  const int lane = lane_index();

  const auto share = StepOf<Format>::load(matrix.tile(tile), step, lane);
  uint4 halves[kOctets];
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet)
    halves[octet] = round_to_halves(share.floats(octet, lane, Codebook::of<StepOf<Format>>(matrix.grid)));

  await_earlier_kernels();
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const int row = tile * kTileRows + lane / 4 * 2 + octet % 2;
    const int column = step * kStepColumns + octet / 2 * kUnitSize + lane % 4 * 8;
    if (row < matrix.rows && column < matrix.columns) {
      at<uint4>(job.out + static_cast<size_t>(row) * matrix.columns + column) = halves[octet];
    }
  }
}

struct Conversion {
  const float* values;
  size_t count;
  uint16_t* out;
};

__global__ void __launch_bounds__(kThreads) convert_kernel(const Conversion job) {
  take_turn();
  const size_t first = (static_cast<size_t>(blockIdx.x) * kThreads + threadIdx.x) * 8;
  if (first + 8 <= job.count) {
    at<uint4>(job.out + first) = round_to_halves(Octet::load(job.values + first));
  } else {
    for (size_t i = first; i < job.count; ++i) job.out[i] = __half_as_ushort(__float2half_rn(job.values[i]));
  }
}

struct Lookup {
  PackedMatrix table;
  Embed op;
};

// A thread stands in for the lane that owns its octets of the token's row.
__global__ void __launch_bounds__(kThreads) embed_kernel(const Lookup job) {
  take_turn();
  const PackedMatrix& table = job.table;
  const int step = (blockIdx.y * kThreads + threadIdx.x) / 4;
  if (step >= table.num_steps()) return;
  const int row = job.op.tokens[blockIdx.x];
  const int lane = row % kTileRows / 2 * 4 + threadIdx.x % 4;

  Octet units[2];
  dispatch(table.format, [&]<class Format> {
    const Codebook grid = Codebook::of<StepOf<Format>>(table.grid);
    const auto share = StepOf<Format>::load(table.tile(row / kTileRows), step, lane);
#pragma unroll
    for (int u = 0; u < 2; ++u) {
      units[u] = row % 2 == 0 ? share.floats(2 * u, lane, grid) : share.floats(2 * u + 1, lane, grid);
    }
  });

  for (int stream = 0; stream < job.op.num_streams; ++stream) {
    float* out = job.op.out + (static_cast<size_t>(blockIdx.x) * job.op.num_streams + stream) * table.columns;
#pragma unroll
    for (int u = 0; u < 2; ++u) {
      const int column = step * kStepColumns + u * kUnitSize + lane % 4 * 8;
      if (column < table.columns) units[u].store(out + column);
    }
  }
}

}  // namespace

void expand(Queue& queue, const PackedMatrix& matrix, uint16_t* out) {
  const Grid grid{ceil_div(int64_t{matrix.num_tiles()} * matrix.num_steps(), kThreads / kWarpSize), kThreads};
  formats::All::dispatch(matrix.type, [&]<class Format> { queue.launch(expand_kernel<Format>, grid, {matrix, out}); });
}

void convert_to_half(Queue& queue, const float* values, size_t count, uint16_t* out) {
  if (count > 0) queue.launch(convert_kernel, {ceil_div(count, 8 * kThreads), kThreads}, {values, count, out});
}

void enqueue(Queue& queue, const Step& step, const Embed& op) {
  const PackedMatrix table = PackedMatrix::of(queue.device(), *op.table);
  queue.launch(embed_kernel, {dim3(step.num_tokens, ceil_div(4 * table.num_steps(), kThreads)), kThreads}, {table, op});
}

}  // namespace basalt::cuda
