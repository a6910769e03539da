// Dense products for a prompt.

#include "backends/cuda/prompt/results.cuh"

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
#pragma unroll 1
  for (int column = 4 * threadIdx.x; column < residual.width; column += 4 * kThreads) {
    MixDestination<float4>(job.mix, token, column).write(job.mix, [&](int stream) {
      return load_four(job.gate_logits, token, stream * residual.width + column);
    });
  }
  if (threadIdx.x < residual.num_streams) write_stream_weight(job.mix, token * residual.num_streams + threadIdx.x);
}

}  // namespace

void project(Queue& queue, int num_tokens, const PlainRows& rows, std::span<const Target> targets) {
  const DenseInput input = DenseInput::of(queue, num_tokens, rows, rows.num_streams);
  multiply(queue, input.rows, input.tiles, targets);
}

void mix(Queue& queue, int num_tokens, const StreamMix& mix) {
  const DenseInput low = DenseInput::of(queue, num_tokens, mix.low);
  const Target up{mix.up};
  const HalfResults logits = HalfResults::in_scratch(queue, low.rows, mix.up);
  multiply(queue, low.rows, low.tiles, {&up, 1}, {&logits, 1});
  queue.launch(mix_kernel, {num_tokens, kThreads}, {mix, logits});
}

}  // namespace basalt::cuda::prompt
