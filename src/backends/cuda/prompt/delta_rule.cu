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

constexpr int kRun = 8;  // The tokens that a thread convolves.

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

#pragma unroll 1
  for (int i = uniform_warp_index(); i < num_users; i += kPrepareWarps)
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
