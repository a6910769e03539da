// The delta rule for a prompt, a chunk of tokens at a time on tensor cores. With S the state before a chunk, and L_i
// the sum of its log decays up to token i:
//
//     delta = T (V - e^L K S)                T = (I + A)^-1 beta, where A_ij = beta_i e^(L_i - L_j) k_i.k_j for j < i
//     O     = e^L Q S + P delta              P_ij = e^(L_i - L_j) q_i.k_j for j <= i
//     S'    = e^L_end S + K^T e^(L_end - L) delta
//
// One kernel finds Q, K, V, T and P for all chunks at once. The other walks through them, a block to a value head. It
// works on the transposes, so that a warp keeps 16 columns of S as float32 sums and needs nothing from its neighbours.

#include <algorithm>

#include "backends/cuda/delta_rule.cuh"
#include "backends/cuda/fragments.cuh"
#include "backends/cuda/prompt/fill.cuh"

namespace basalt::cuda::prompt {
namespace {

constexpr int kChunk = 32;
constexpr int kPrepareWarps = 8;

// Padded so that consecutive rows start in different banks.
template <int kColumns>
struct alignas(16) HalfTile {
  half at[kChunk][kColumns + 8];

  BASALT_DEVICE const half* chunk(int row, int index) const { return &at[row][8 * index]; }
};

template <int kWidth>
struct KeyChunk {
  HalfTile<kWidth> parts[2];  // Q and K.
};

template <int kWidth>
struct ValueChunk {
  HalfTile<kChunk> t;
  HalfTile<kChunk> p;
  float values[kChunk][kWidth + 4];
  float decay_from_start[kChunk];
  float decay_to_end[kChunk];
};

template <int kWidth>
struct Chunks {
  DeltaRule op;
  int num_tokens;
  int num_chunks;
  int num_stages;
  bool bulk;
  KeyChunk<kWidth>* keys;      // [key head][chunk]
  ValueChunk<kWidth>* values;  // [value head][chunk]
  float* largest;              // [value head][chunk][kWidth], of the values' magnitudes.
};

template <int kWidth>
struct PrepareShared {
  union {
    float mixed[2][kChunk][kWidth];
    float a[kPrepareWarps][kChunk][kChunk];
  };
  KeyChunk<kWidth> keys;
  float dots[2][kChunk][kChunk + 1];  // q.k and k.k
};

// Calls `use(token, y)` with one channel's convolution over the chunk, and zeros past the step's end.
template <int kWidth, class Use>
BASALT_DEVICE void convolve(const Chunks<kWidth>& job, int first_token, int head, int index, Use use) {
  const DeltaRule& op = job.op;
  const float* input = op.qkv + static_cast<size_t>(first_token) * op.num_channels() + channel_of(op, head, index);
  Convolution convolution;
  convolution.load(op, head, index);
  if (first_token > 0) {
#pragma unroll
    for (int i = 0; i < kMaxHistory; ++i) convolution.past[i] = input[(i - kMaxHistory) * op.num_channels()];
  }
  float inputs[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) inputs[i] = first_token + i < job.num_tokens ? input[i * op.num_channels()] : 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) use(i, first_token + i < job.num_tokens ? convolution.next(inputs[i]) : 0);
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
    out.p.at[i][j] = decay * shared.dots[0][i][j];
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
    out.t.at[i][j] = column[i];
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

  for (int i = threadIdx.x; i < (2 + num_users) * kWidth; i += blockDim.x) {
    const int part = min(i / kWidth, 2);
    const int head = user(i / kWidth - part);
    const int column = i % kWidth;
    float* out = part < 2 ? &shared.mixed[part][0][column] : &job.values[place(head)].values[0][column];
    float largest = 0;
    convolve(job, first_token, head, part * kWidth + column, [&](int token, float y) {
      out[token * (part < 2 ? kWidth : kWidth + 4)] = y;
      largest = fmaxf(largest, fabsf(y));
    });
    if (part == 2) job.largest[place(head) * kWidth + column] = largest;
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
      at<uint4>(&shared.keys.parts[part].at[token][column]) = halves;
      at<uint4>(&job.keys[place(key_head)].parts[part].at[token][column]) = halves;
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
      add_times_transposed(dots, left_operand(shared.keys.parts[part], first_row, k), shared.keys.parts[1], k);
    for_each_sum(dots, [&](float dot, int row, int column) {
      if (first_row + row != column) shared.dots[part][first_row + row][column] = dot;
    });
  }
  __syncthreads();

  for (int i = warp_index(); i < num_users; i += kPrepareWarps)
    solve(job, first_token, user(i), shared, job.values[place(user(i))]);
}

template <int kWidth>
struct Stage {
  KeyChunk<kWidth> keys;
  ValueChunk<kWidth> values;
};

constexpr int kMaxStages = 4;
constexpr int kFinishers = 4 * kWarpSize;

// With room for fewer stages, the last are absent.
template <int kWidth>
struct WalkShared {
  Barrier full[kMaxStages];
  Barrier advanced[kMaxStages];
  Stage<kWidth> stages[kMaxStages];
};

// Advances a warp's columns of the state over a chunk, and replaces its values with its outputs. The lane's two
// columns, and all that is linear in them, are held times `scales`, powers of two that keep them in fp16's range.
template <int kWidth>
BASALT_DEVICE void advance(float (&state)[kWidth / 8][4], Stage<kWidth>& stage, float2 scales) {
  ValueChunk<kWidth>& chunk = stage.values;
  const auto value = [&](int row, int token) -> float& { return chunk.values[token][warp_index() * 16 + row]; };
  const auto scale = [&](int row) { return row < 8 ? scales.x : scales.y; };

  float outputs[kChunk / 8][4] = {};
  float errors[kChunk / 8][4] = {};
#pragma unroll
  for (int k = 0; k < kWidth / 16; ++k) {
    const uint4 a = left_operand(state, k);
    add_times_transposed(errors, a, stage.keys.parts[1], k);
    add_times_transposed(outputs, a, stage.keys.parts[0], k);
  }
  for_each_sum(errors, [&](float& x, int row, int token) {
    x = fmaf(-x, chunk.decay_from_start[token], value(row, token) * scale(row));
  });
  for_each_sum(outputs, [&](float& x, int, int token) { x *= chunk.decay_from_start[token]; });

  float deltas[kChunk / 8][4] = {};
#pragma unroll
  for (int k = 0; k < kChunk / 16; ++k) add_times_transposed(deltas, left_operand(errors, k), chunk.t, k);
#pragma unroll
  for (int k = 0; k < kChunk / 16; ++k) add_times_transposed(outputs, left_operand(deltas, k), chunk.p, k);

  const float decay = chunk.decay_from_start[kChunk - 1];
  for_each_sum(deltas, [&](float& x, int, int token) { x *= chunk.decay_to_end[token]; });
  for_each_sum(state, [&](float& x, int, int) { x *= decay; });
#pragma unroll
  for (int k = 0; k < kChunk / 16; ++k) add_times(state, left_operand(deltas, k), stage.keys.parts[1], k);

  const float2 factors = {__fdividef(rsqrtf(kWidth), scales.x), __fdividef(rsqrtf(kWidth), scales.y)};
  for_each_sum(outputs,
               [&](float x, int row, int token) { value(row, token) = x * (row < 8 ? factors.x : factors.y); });
}

// The warps that hold the state wait for nothing but their operands.
template <int kWidth>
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
#pragma unroll 8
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
    advance(state, shared.stages[stage], scales);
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

  // A thread has four values of each of its tokens.
  constexpr int kLanes = kWidth / 4;
  constexpr int kTokens = kChunk * kLanes / kFinishers;
  const int column = thread % kLanes * 4;
  const auto token_of = [&](int chunk, int i) { return chunk * kChunk + (i * kFinishers + thread) / kLanes; };
  const auto place = [&](int token) {
    return (static_cast<size_t>(token) * op.num_value_heads + head) * kWidth + column;
  };
  const auto load_z = [&](int chunk, int i) {
    return at<float4>(op.z + place(min(token_of(chunk, i), job.num_tokens - 1)));
  };
  const float4 gain = at<float4>(op.norm.gain + column);
  float4 z[kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) z[i] = load_z(0, i);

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
    float4 gates[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      gates[i] = map([&](float z_of_x, float gain_of_x) { return gain_of_x * output_gate(op, z_of_x); }, z[i], gain);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) z[i] = load_z(chunk + 1, i);

    shared.advanced[stage].wait(chunk / job.num_stages % 2);
    float4 outputs[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      outputs[i] = at<float4>(&shared.stages[stage].values.values[token_of(0, i)][column]);
    NamedBarrier{1, kFinishers}.sync();
    request(chunk + job.num_stages);

#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const float4 o = outputs[i];
      const float factor = inverse_rms(reduce_lanes<kLanes>(dot(o, o), Sum{}), kWidth, op.norm.epsilon);
      outputs[i] = map([&](float x, float gate) { return x * factor * gate; }, o, gates[i]);
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (token_of(chunk, i) < job.num_tokens) at<float4>(op.out + place(token_of(chunk, i))) = outputs[i];
    }
  }
}

template <int kWidth>
__global__ void __launch_bounds__(2 * kWidth + kFinishers) walk_kernel(const __grid_constant__ Chunks<kWidth> job) {
  auto& shared = at<WalkShared<kWidth>>(dynamic_shared());
  if (threadIdx.x < kMaxStages) {
    shared.full[threadIdx.x].init_for_copies(job.bulk);
    shared.advanced[threadIdx.x].init(2 * kWidth);
    fence_bulk_copies();
  }
  __syncthreads();
  take_turn();
  if (uniform_warp_index() < kWidth / 16) return carry_state(job, shared);
  finish_chunks(job, shared);
}

}  // namespace

void delta_rule(Queue& queue, int num_tokens, const DeltaRule& op) {
  dispatch_head_width(op, [&](auto width) {
    constexpr int kWidth = width();
    const int num_chunks = ceil_div(num_tokens, kChunk);
    const size_t value_chunks = static_cast<size_t>(op.num_value_heads) * num_chunks;
    constexpr int kStageBytes = sizeof(Stage<kWidth>);
    constexpr int kBarrierBytes = offsetof(WalkShared<kWidth>, stages);
    const int num_stages =
        std::min(kMaxStages, (queue.device().shared_bytes_per_block() - kBarrierBytes) / kStageBytes);
    const Chunks<kWidth> job{op,
                             num_tokens,
                             num_chunks,
                             num_stages,
                             queue.device().modern(),
                             queue.scratch<KeyChunk<kWidth>>(static_cast<size_t>(op.num_key_heads) * num_chunks),
                             queue.scratch<ValueChunk<kWidth>>(value_chunks),
                             queue.scratch<float>(value_chunks * kWidth)};
    queue.launch(prepare_kernel<kWidth>,
                 {dim3(op.num_key_heads, num_chunks), kPrepareWarps * kWarpSize, sizeof(PrepareShared<kWidth>)}, job);
    queue.launch(walk_kernel<kWidth>,
                 {op.num_value_heads, 2 * kWidth + kFinishers, kBarrierBytes + num_stages * kStageBytes}, job);
  });
}

}  // namespace basalt::cuda::prompt
