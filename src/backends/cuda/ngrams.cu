// AddNgrams: a kernel for gates and norms, and one for the convolution. That one also adds a tentative step to the
// history, which is [slot][channel]. A longer step would overwrite what it reads, and takes a third kernel.

#include <algorithm>

#include "backends/cuda/operations.h"
#include "backends/cuda/reduce.cuh"
#include "backends/cuda/rows.cuh"

namespace basalt::cuda {
namespace {

constexpr int kThreads = 512;

// The convolution's input is value * gain * factor, so a factor stands for a whole stream of a token.
struct Gating {
  float gate;
  float factor;
};

struct Adding {
  AddNgrams op;
  Step step;
  Gating* gatings;  // [token][stream]

  constexpr int num_channels() const { return op.num_streams * op.width; }

  BASALT_DEVICE float normalized(size_t token, int channel) const {
    return op.value[token * op.width + channel % op.width] * op.convolution_norm.gain[channel] *
           gatings[token * op.num_streams + channel / op.width].factor;
  }

  BASALT_DEVICE float& history(int token, int channel) const {
    return op.history[static_cast<size_t>(op.ring_slot(*step.position + token)) * num_channels() + channel];
  }
};

// A block takes one stream of one token.
__global__ void __launch_bounds__(kThreads) gate_kernel(const __grid_constant__ Adding job) {
  take_turn();
  const AddNgrams& op = job.op;
  const size_t row = static_cast<size_t>(blockIdx.x) * op.num_streams + blockIdx.y;
  float keys = 0;
  float queries = 0;
  float values = 0;
  float dot = 0;
#pragma unroll 5
  for (int i = threadIdx.x; i < op.width; i += kThreads) {
    const int channel = blockIdx.y * op.width + i;
    const float key = op.key[row * op.width + i];
    const float query = op.residual[row * op.width + i];
    const float value = op.value[static_cast<size_t>(blockIdx.x) * op.width + i];
    keys = fmaf(key, key, keys);
    queries = fmaf(query, query, queries);
    values = fmaf(value, value, values);
    dot = fmaf(key * op.key_norm.gain[channel], query * op.query_norm.gain[channel], dot);
  }
  dot = reduce_block(dot, Sum{});
  dot *= inverse_rms(reduce_block(keys, Sum{}), op.width, op.key_norm.epsilon);
  dot *= inverse_rms(reduce_block(queries, Sum{}), op.width, op.query_norm.epsilon);
  const float gate = AddNgrams::gate(dot, op.width);
  const float factor =
      gate * inverse_rms(gate * gate * reduce_block(values, Sum{}), op.width, op.convolution_norm.epsilon);
  if (threadIdx.x == 0) job.gatings[row] = {gate, factor};
}

__global__ void __launch_bounds__(kThreads) convolve_kernel(const __grid_constant__ Adding job) {
  take_turn();
  const AddNgrams& op = job.op;
  const size_t token = blockIdx.x;
  const int channel = blockIdx.y * kThreads + threadIdx.x;
  if (channel >= job.num_channels()) return;
  float sum = 0;
#pragma unroll 4
  for (int tap = 0; tap < op.num_taps; ++tap) {
    const int source = static_cast<int>(token) - op.history_length() + tap * op.dilation;
    sum = fmaf(op.convolution[channel * op.num_taps + tap],
               source < 0 ? job.history(source, channel) : job.normalized(source, channel), sum);
  }
  if (is_tentative(job.step)) job.history(token, channel) = job.normalized(token, channel);
  const float u =
      job.gatings[token * op.num_streams + channel / op.width].gate * op.value[token * op.width + channel % op.width];
  op.residual[token * job.num_channels() + channel] += u + quick_silu(sum);
}

__global__ void __launch_bounds__(kThreads) remember_kernel(const __grid_constant__ Adding job) {
  take_turn();
  const int token = job.step.num_tokens - 1 - blockIdx.x;
  const int channel = blockIdx.y * kThreads + threadIdx.x;
  if (channel < job.num_channels()) job.history(token, channel) = job.normalized(token, channel);
}

}  // namespace

void enqueue(Queue& queue, const Step& step, const AddNgrams& op) {
  const Adding job{op, step, queue.scratch<Gating>(static_cast<size_t>(step.num_tokens) * op.num_streams)};
  const int channel_blocks = ceil_div(job.num_channels(), kThreads);
  const int num_kept = std::min(step.num_tokens, op.history_length());
  queue.launch(gate_kernel, {dim3(step.num_tokens, op.num_streams), kThreads}, job);
  queue.launch(convolve_kernel, {dim3(step.num_tokens, channel_blocks), kThreads}, job);
  if (!is_tentative(step)) queue.launch(remember_kernel, {dim3(num_kept, channel_blocks), kThreads}, job);
}

}  // namespace basalt::cuda
