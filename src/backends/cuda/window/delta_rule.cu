// The delta rule for a window: convolution, recurrence and gated norm in one pass over the state. A block has one value
// head, whose matrix it loads into registers while the projections are still running.

#include "backends/cuda/delta_rule.cuh"

namespace basalt::cuda::window {
namespace {

constexpr int kBatch = 8;  // Tokens between barriers.

struct Recurrence {
  DeltaRule op;
  int num_tokens;
};

template <int kWidth>
struct Shape {
  static constexpr int kLanes = kWidth / 16;  // Share two value indices, each lane with 16 key indices.
  static constexpr int kMatrixThreads = kLanes * kWidth / 2;
  static constexpr int kThreads = kMatrixThreads > 4 * kWidth ? kMatrixThreads : 4 * kWidth;
};

template <int kWidth>
__global__ void __launch_bounds__(Shape<kWidth>::kThreads, 2)
    delta_rule_kernel(const __grid_constant__ Recurrence job) {
  constexpr int kLanes = Shape<kWidth>::kLanes;
  constexpr int kWarpsPerPart = kWidth / kWarpSize;
  __shared__ __align__(16) float mixed[kBatch][4][kWidth];  // q, k, v and the output's factors.
  __shared__ float squares[kBatch][3][kWarpsPerPart];
  __shared__ float outputs[kBatch][kWidth];
  __shared__ float2 decay_and_beta[kBatch];

  const DeltaRule& op = job.op;
  const int head = blockIdx.x;
  const int index = threadIdx.x;
  const bool convolves = index < 3 * kWidth;
  const bool gates = !convolves && index < 4 * kWidth;
  const bool recurs = index < Shape<kWidth>::kMatrixThreads;
  const int column = index / kLanes * 2;
  const int first_row = index % kLanes * 4;
  float* matrix = op.state + (static_cast<size_t>(head) * kWidth + column) * kWidth + first_row;

  float4 state[2][4];
  Convolution convolution;
  if (recurs) {
#pragma unroll
    for (int i = 0; i < 8; ++i) state[i / 4][i % 4] = __ldcs(&at<float4>(matrix + i / 4 * kWidth + i % 4 * 4 * kLanes));
  }
  if (convolves) convolution.load(op, head, index);
  const float gain = gates ? op.norm.gain[index % kWidth] : 0;
  const float rate = op.decay_rate[head];
  const float bias = op.decay_bias[head];
  const float* input = convolves ? op.qkv + channel_of(op, head, index) : op.z + head * kWidth + index % kWidth;
  const int stride = convolves ? op.num_channels() : op.num_value_heads * kWidth;
  take_turn();

#pragma unroll 1
  for (int first = 0; first < job.num_tokens; first += kBatch) {
    const int count = min(kBatch, job.num_tokens - first);
    if (convolves || gates) {
      float next = input[first * stride];
      if (gates && index % kWidth < count) {
        const int scalar = (first + index % kWidth) * op.num_value_heads + head;
        const float beta = op.beta[scalar];
        decay_and_beta[index % kWidth] = {__expf(log_decay(rate, bias, op.alpha[scalar])), quick_sigmoid(beta)};
      }
#pragma unroll 1
      for (int t = 0; t < count; ++t) {
        const float x = next;
        if (t + 1 < count) next = input[(first + t + 1) * stride];
        const float y = mixed[t][index / kWidth][index % kWidth] =
            convolves ? convolution.next(x) : output_gate(op, x) * gain;
        if (convolves) {
          const float sum = reduce_lanes(y * y, Sum{});
          if (lane_index() == 0) squares[t][index / kWidth][warp_index() % kWarpsPerPart] = sum;
        }
      }
    }
    __syncthreads();

#pragma unroll 1
    for (int t = 0; recurs && t < count; ++t) {
      const auto l2_factor = [&](int part) {
        float sum = op.norm.epsilon;
#pragma unroll
        for (const float square : squares[t][part]) sum += square;
        return rsqrtf(sum);
      };
      const auto rows = [&](int part, int i) { return at<float4>(&mixed[t][part][first_row + i * 4 * kLanes]); };
      const float decay = decay_and_beta[t].x;
      const float beta = decay_and_beta[t].y;
      const float key_factor = l2_factor(1);
      const float query_factor = l2_factor(0) * rsqrtf(kWidth);

      float delta[2] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) delta[i % 2] += dot(state[i % 2][i / 2], rows(1, i / 2));
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const float recalled = reduce_lanes<kLanes>(delta[c], Sum{}) * decay * key_factor;
        delta[c] = beta * (mixed[t][2][column + c] - recalled) * key_factor;
      }
      float read[2] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float4& s = state[i % 2][i / 2];
        s = scale_add(delta[i % 2], rows(1, i / 2), scale(decay, s));
        read[i % 2] += dot(s, rows(0, i / 2));
      }
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const float o = reduce_lanes<kLanes>(read[c], Sum{}) * query_factor;
        if (first_row == 0) outputs[t][column + c] = o;
      }
    }
    __syncthreads();

#pragma unroll 1
    for (int t = warp_index(); t < count; t += num_warps()) {
      float sum = 0;
#pragma unroll
      for (int i = lane_index(); i < kWidth; i += kWarpSize) sum = fmaf(outputs[t][i], outputs[t][i], sum);
      const float factor = inverse_rms(reduce_lanes(sum, Sum{}), kWidth, op.norm.epsilon);
      float* out = op.out + ((first + t) * op.num_value_heads + head) * kWidth;
#pragma unroll
      for (int i = lane_index(); i < kWidth; i += kWarpSize) out[i] = outputs[t][i] * factor * mixed[t][3][i];
    }
    if (first + kBatch < job.num_tokens) __syncthreads();
  }

  if (convolves) convolution.store(op, head, index);
  if (recurs) {
#pragma unroll
    for (int i = 0; i < 8; ++i) __stcs(&at<float4>(matrix + i / 4 * kWidth + i % 4 * 4 * kLanes), state[i / 4][i % 4]);
  }
}

}  // namespace

void delta_rule(Queue& queue, int num_tokens, const DeltaRule& op) {
  dispatch_head_width(op, [&](auto width) {
    queue.launch(delta_rule_kernel<width()>, {op.num_value_heads, Shape<width()>::kThreads}, {op, num_tokens});
  });
}

}  // namespace basalt::cuda::window
