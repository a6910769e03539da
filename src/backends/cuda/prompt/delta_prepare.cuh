#pragma once

// The first kernel of delta_chunks.cuh.

#include "backends/cuda/fragments.cuh"
#include "backends/cuda/prompt/delta_chunks.cuh"

namespace basalt::cuda::prompt::delta {

inline constexpr int kPrepareWarps = 8;

template <int kWidth>
struct PrepareShared {
  union {
    float mixed[2][kChunk][kWidth];
    float a[kPrepareWarps][kChunk][kChunk];
  };
  KeyChunk<kWidth> keys;
  float dots[2][kChunk][kChunk + 1];  // q.k and k.k
};

inline constexpr int kRun = 8;  // The tokens that a thread convolves.

// Calls `use(i, y)` with four channels' convolution at token `first_token` + i, and zeros past the step's end.
template <int kWidth, class Use>
BASALT_DEVICE void convolve(const Chunks<kWidth>& job, int first_token, int head, int index, Use use) {
  const DeltaRule& op = job.op;
  const int missing = Convolution::num_missing(op);
  const int channel = channel_of(op, head, index);
  float4 inputs[kMaxHistory + kRun];
#pragma unroll
  for (int i = 0; i < kMaxHistory + kRun; ++i) {
    const unsigned token = min(first_token + i - kMaxHistory, job.num_tokens - 1);
    if (i >= kMaxHistory || static_cast<int>(token) >= 0) {
      inputs[i] = at<float4>(op.qkv + channel + uint64_t{token} * static_cast<unsigned>(op.num_channels()));
    } else {
      inputs[i] = i < missing ? float4{} : at<float4>(&Convolution::history(op, head, index, i));
    }
  }
  float4 taps[DeltaRule::kMaxTaps];
#pragma unroll
  for (int i = 0; i < DeltaRule::kMaxTaps; ++i) {
    const float* own = op.convolution + channel * op.num_taps + i - missing;
    taps[i] = i < missing ? float4{} : float4{own[0], own[op.num_taps], own[2 * op.num_taps], own[3 * op.num_taps]};
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    float4 sum{};
#pragma unroll
    for (int tap = 0; tap < DeltaRule::kMaxTaps; ++tap)
      sum = map([](float weight, float x, float to) { return fmaf(weight, x, to); }, taps[tap], inputs[i + tap], sum);
    use(i, map([&](float x) { return quick_silu(first_token + i < job.num_tokens ? x : 0); }, sum));
  }
}

// One warp finds a value head's T and P. Lane j has column j.
template <int kWidth>
BASALT_DEVICE void solve(const Chunks<kWidth>& job, int first_token, int head, PrepareShared<kWidth>& shared,
                         ValueChunk<kWidth>& out) {
  const DeltaRule& op = job.op;
  const int j = lane_index();
  const bool exists = first_token + j < job.num_tokens;
  const int scalar = (first_token + j) * op.num_value_heads + head;
  const float beta = exists ? quick_sigmoid(op.beta[scalar]) : 0;
  // Past -100 a decay is zero, and a larger sum would only cost its differences precision.
  float log_sum = exists ? log_decay(op.decay_rate[head], op.decay_bias[head], op.alpha[scalar]) : 0;
  if (log_sum < -100) log_sum = -100;
#pragma unroll
  for (int distance = 1; distance < kChunk; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, log_sum, distance);
    if (j >= distance) log_sum += earlier;
  }
  out.decay_from_start[j] = __expf(log_sum);
  out.decay_to_end[j] = __expf(__shfl_sync(kAllLanes, log_sum, kChunk - 1) - log_sum);

  auto& a = shared.a[warp_index()];
#pragma unroll 4
  for (int i = 0; i < kChunk; ++i) {
    const float later = __shfl_sync(kAllLanes, log_sum, i);
    const float decay = j <= i ? __expf(later - log_sum) : 0;
    out.factor(i, kChunk + j) = decay * shared.dots[0][i][j];
    const float strength = __shfl_sync(kAllLanes, beta, i);
    if (j < i) a[i][j] = strength * decay * shared.dots[1][i][j];
  }
  __syncwarp();

  float column[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    column[i] = i == j ? beta : 0;
#pragma unroll
    for (int m = 0; m < i; ++m) column[i] = fmaf(-a[i][m], column[m], column[i]);
    out.factor(i, j) = column[i];
  }
  __syncwarp();
}

// A block takes one chunk of one key head, and of the value heads that use it.
template <int kWidth>
__global__ void __launch_bounds__(kPrepareWarps* kWarpSize, 3)
    prepare_kernel(const __grid_constant__ Chunks<kWidth> job) {
  auto& shared = at<PrepareShared<kWidth>>(dynamic_shared());
  take_turn();
  const DeltaRule& op = job.op;
  const int first_token = blockIdx.y * kChunk;
  const int key_head = blockIdx.x;
  const int num_users = ceil_div(op.num_value_heads - key_head, op.num_key_heads);
  const auto user = [&](int i) { return key_head + i * op.num_key_heads; };
  const auto place = [&](int head) { return static_cast<size_t>(head) * job.num_chunks + blockIdx.y; };

  // A warp takes 32 channels at a time.
  const int run = lane_index() / 8 * kRun;
#pragma unroll 1
  for (int i = warp_index() * 32 + lane_index() % 8 * 4; i < (2 + num_users) * kWidth; i += kPrepareWarps * 32) {
    const int part = min(i / kWidth, 2);
    const int head = user(i / kWidth - part);
    const int column = i % kWidth;
    float* out = part < 2 ? &shared.mixed[part][run][column] : &job.values[place(head)].values[run][column];
    float4 largest{};
    convolve(job, first_token + run, head, part * kWidth + column, [&](int token, float4 y) {
      at<float4>(out + token * (part < 2 ? kWidth : kWidth + 4)) = y;
      largest = map([](float most, float x) { return fmaxf(most, fabsf(x)); }, largest, y);
    });
    if (part < 2) continue;
    for (const int distance : {8, 16})
      largest = map([&](float most) { return fmaxf(most, __shfl_xor_sync(kAllLanes, most, distance)); }, largest);
    if (run == 0) at<float4>(job.largest + place(head) * kWidth + column) = largest;
  }
  __syncthreads();

  // A token's own q.k keeps float32 precision: in a head that forgets at once it is the whole output, however small.
  constexpr int kLanes = kWidth / 8;
  for (int token = threadIdx.x / kLanes; token < kChunk; token += blockDim.x / kLanes) {
    const int column = threadIdx.x % kLanes * 8;
    Octet units[2];
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const Octet x = Octet::load(&shared.mixed[part][token][column]);
      const float factor = rsqrtf(reduce_lanes<kLanes>(x.dot(x), Sum{}) + op.norm.epsilon);
      units[part] = Octet::from([&](int i) { return x.at[i] * factor; });
      const uint4 halves = round_to_halves(units[part]);
      *shared.keys.chunk(first_row_of(part) + token, column / 8) = halves;
      *job.keys[place(key_head)].chunk(first_row_of(part) + token, column / 8) = halves;
    }
    const float own_dot = reduce_lanes<kLanes>(units[0].dot(units[1]), Sum{});
    if (column == 0) shared.dots[0][token][token] = own_dot;
  }
  __syncthreads();

  if (warp_index() < 4) {
    const int part = warp_index() / 2;
    const int first_row = warp_index() % 2 * 16;
    float dots[kChunk / 8][4] = {};
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k)
      add_times_transposed(dots, left_operand(shared.keys, first_row_of(part) + first_row, k), shared.keys, k);
    for_each_sum(dots, [&](float dot, int row, int column) {
      if (first_row + row != column) shared.dots[part][first_row + row][column] = dot;
    });
  }
  __syncthreads();

#pragma unroll 1
  for (int i = uniform_warp_index(); i < num_users; i += kPrepareWarps)
    solve(job, first_token, user(i), shared, job.values[place(user(i))]);
}

}  // namespace basalt::cuda::prompt::delta
