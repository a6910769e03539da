// DraftInput: one kernel joins the normalized halves, and each stream of a token is then a token of the product.

#include <algorithm>

#include "backends/cuda/operations.h"
#include "backends/cuda/reduce.cuh"

namespace basalt::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kPromptRows = 4096;  // Joined at a time.

struct Joining {
  DraftInput op;
  int width;
  int first_token;
  float* out;  // [token][stream][2][width]
};

BASALT_DEVICE float factor_of(const Norm& norm, float squares, int size) {
  return norm.gain != nullptr ? inverse_rms(squares, size, norm.epsilon) : 1;
}

BASALT_DEVICE float gain_of(const Norm& norm, int index) { return norm.gain != nullptr ? norm.gain[index] : 1; }

// A block takes one stream of one token.
__global__ void __launch_bounds__(kThreads) join_kernel(const __grid_constant__ Joining job) {
  take_turn();
  const DraftInput& op = job.op;
  const int size = op.num_streams * job.width;
  const size_t token = job.first_token + blockIdx.x;
  const float* embedding = op.embeddings + token * job.width;
  const float* hidden = op.hidden + (token + (op.first_row != nullptr ? *op.first_row : 0)) * size;

  float embedding_squares = 0;
  float raw_squares = 0;
  float gained_squares = 0;
#pragma unroll 5
  for (int i = threadIdx.x; i < size; i += kThreads) {
    const float e = i < job.width ? embedding[i] : 0;
    const float gained = hidden[i] * gain_of(op.final_norm, i);
    embedding_squares = fmaf(e, e, embedding_squares);
    raw_squares = fmaf(hidden[i], hidden[i], raw_squares);
    gained_squares = fmaf(gained, gained, gained_squares);
  }
  const float embedding_factor = factor_of(op.embedding_norm, reduce_block(embedding_squares, Sum{}), job.width);
  float factor = factor_of(op.final_norm, reduce_block(raw_squares, Sum{}), size);
  factor *= factor_of(op.hidden_norm, factor * factor * reduce_block(gained_squares, Sum{}), size);

  float* out = job.out + (static_cast<size_t>(blockIdx.x) * op.num_streams + blockIdx.y) * 2 * job.width;
#pragma unroll 3
  for (int i = threadIdx.x; i < job.width; i += kThreads) {
    const int channel = blockIdx.y * job.width + i;
    const float e = embedding[i] * embedding_factor * gain_of(op.embedding_norm, i);
    const float h = hidden[channel] * factor * gain_of(op.final_norm, channel) * gain_of(op.hidden_norm, channel);
    out[i] = e;
    out[job.width + i] = h;
  }
}

}  // namespace

void enqueue(Queue& queue, const Step& step, const DraftInput& op) {
  const size_t size = static_cast<size_t>(op.num_streams) * op.width();
  const int part_size = (step.phase == Phase::kDecode ? kMaxWindow : kPromptRows) / op.num_streams;
  for (int first = 0; first < step.num_tokens; first += part_size) {
    const int count = std::min(part_size, step.num_tokens - first);
    auto* joined = queue.scratch<float>(2 * size * count);
    queue.launch(join_kernel, {dim3(count, op.num_streams), kThreads}, {op, op.width(), first, joined});
    enqueue(queue, {count * op.num_streams, step.phase}, Project{{joined}, {{op.projection, {op.out + first * size}}}});
    queue.release_scratch();
  }
}

}  // namespace basalt::cuda
