// Dense products for a prompt.

#include <algorithm>
#include <vector>

#include "backends/cuda/prompt/results.cuh"
#include "backends/cuda/prompt/tiling.h"

namespace basalt::cuda::prompt {
namespace {

constexpr int kThreads = 128;

struct Mixing {
  StreamMix mix;
  HalfResults gate_logits;
};

__global__ void __launch_bounds__(kThreads) mix_kernel(const __grid_constant__ Mixing job) {
  take_turn();
  const PlainRows& residual = job.mix.residual;
  const int token = blockIdx.x;
  if (const int column = 4 * (blockIdx.y * kThreads + threadIdx.x); column < residual.width) {
    MixDestination<float4>(job.mix, token, column).write(job.mix, [&](int stream) {
      return load_four(job.gate_logits, token, stream * residual.width + column);
    });
  }
  if (blockIdx.y == 0 && threadIdx.x < residual.num_streams)
    write_stream_weight(job.mix, token * residual.num_streams + threadIdx.x);
}

struct SplitSums {
  struct Part {
    const float* partial;
    Output output;
    int rows;
  };

  int num_splits;
  Part parts[kMaxTargets];
};

template <class Value>
BASALT_DEVICE void sum_splits_of(const SplitSums::Part& part, int num_splits, int row) {
  const Destination<Value> destination(part.output, part.rows, blockIdx.x, row);
  const float* first = part.partial + static_cast<size_t>(blockIdx.x) * part.rows + row;
  Value splits[kMaxSplits] = {};
#pragma unroll
  for (size_t i = 0; i < kMaxSplits; ++i) {
    if (i < num_splits) splits[i] = at<Value>(first + i * gridDim.x * part.rows);
  }
  Value sum{};
#pragma unroll
  for (const Value& split : splits) sum = scale_add(1, split, sum);
  destination.write(sum);
}

// The grid is [token][rows][target].
__global__ void __launch_bounds__(kThreads) sum_splits_kernel(const __grid_constant__ SplitSums job) {
  take_turn();
  const SplitSums::Part& part = job.parts[blockIdx.z];
  const int first = blockIdx.y * kThreads * 4;
  if (part.rows % 4 == 0) {
    if (const int row = first + 4 * threadIdx.x; row < part.rows) sum_splits_of<float4>(part, job.num_splits, row);
    return;
  }
#pragma unroll 1
  for (int row = first + threadIdx.x; row < min(first + 4 * kThreads, part.rows); row += kThreads)
    sum_splits_of<float>(part, job.num_splits, row);
}

}  // namespace

void sum_splits(Queue& queue, int num_tokens, int num_splits, std::span<const Target> partial,
                std::span<const Target> targets) {
  SplitSums job{num_splits};
  int most_rows = 0;
  for (size_t i = 0; i < targets.size(); ++i) {
    job.parts[i] = {partial[i].output.values, targets[i].output, targets[i].matrix.rows};
    most_rows = std::max(most_rows, targets[i].matrix.rows);
  }
  queue.launch(sum_splits_kernel, {dim3(num_tokens, ceil_div(most_rows, 4 * kThreads), targets.size()), kThreads}, job);
}

void project(Queue& queue, int num_tokens, const PlainRows& rows, std::span<const Target> targets) {
  const DenseInput input = DenseInput::of(queue, num_tokens, rows, rows.num_streams);
  // Neighbours with the same input can share it.
  std::vector<Target> by_stream(targets.begin(), targets.end());
  std::ranges::stable_sort(by_stream, {}, &Target::stream);
  multiply(queue, input.rows, input.tiles, by_stream);
}

void mix(Queue& queue, int num_tokens, const StreamMix& mix) {
  const DenseInput low = DenseInput::of(queue, num_tokens, mix.low);
  const Target up{mix.up};
  const HalfResults logits = HalfResults::in_scratch(queue, low.rows, mix.up);
  multiply(queue, low.rows, low.tiles, {&up, 1}, {&logits, 1});
  queue.launch(mix_kernel, {dim3(num_tokens, ceil_div(mix.residual.width, 4 * kThreads)), kThreads}, {mix, logits});
}

}  // namespace basalt::cuda::prompt
