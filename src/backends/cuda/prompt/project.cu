// Dense products for a prompt.

#include "backends/cuda/prompt/tiled.h"
#include "backends/cuda/rows.cuh"

namespace basalt::cuda::prompt {
namespace {

constexpr int kThreads = 256;

struct Mixing {
  StreamMix mix;
  const float* gate_logits;
};

__global__ void __launch_bounds__(kThreads) mix_kernel(const __grid_constant__ Mixing job) {
  take_turn();
  const int width = job.mix.residual.width;
  const float* logits = job.gate_logits + static_cast<size_t>(blockIdx.x) * job.mix.up.rows;
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column < width)
    emit_mixed(job.mix, blockIdx.x, column, [&](int stream) { return logits[stream * width + column]; });
}

}  // namespace

void project(Queue& queue, int num_tokens, const PlainRows& input, std::span<const Target> targets) {
  project_rows(queue, num_tokens, input, input.num_streams, targets);
}

void mix(Queue& queue, int num_tokens, const StreamMix& mix) {
  const Target up{mix.up, {queue.scratch<float>(static_cast<size_t>(num_tokens) * mix.up.rows)}};
  project_rows(queue, num_tokens, mix.low, 1, {&up, 1});
  queue.launch(mix_kernel, {dim3(num_tokens, ceil_div(mix.residual.width, kThreads)), kThreads},
               {mix, up.output.values});
}

}  // namespace basalt::cuda::prompt
