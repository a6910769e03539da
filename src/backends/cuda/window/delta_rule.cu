// The delta rule for a window: convolution, recurrence and gated norm in one pass over the state. A block has one value
// head. While the projections are still running, it loads the matrix into registers, applies the journal and stores the
// result. A tentative window then writes only its outputs and a new journal.

#include "backends/cuda/delta_rule.cuh"

namespace basalt::cuda::window {
namespace {

constexpr int kBatch = 4;  // Tokens between barriers.

struct Recurrence {
  DeltaRule op;
  Step step;
};

// What a token does to the matrix: S = decay * S + k delta^T.
template <int kWidth>
struct alignas(16) Change {
  float k[kWidth];
  float delta[kWidth];
};

template <int kWidth>
struct HeadJournal {
  Journal tokens;
  alignas(kMaxTentative * sizeof(float)) float decays[kMaxTentative];
  Change<kWidth> changes[kMaxTentative];
  float inputs[kMaxTentative][3 * kWidth];
};

// A thread's share of the matrix. Some lanes share two value indices, each lane with 16 key indices.
template <int kWidth>
class Columns {
 public:
  static constexpr int kLanes = kWidth / 16;

  BASALT_DEVICE static bool exist() { return threadIdx.x < kLanes * kWidth / 2; }
  BASALT_DEVICE static int first() { return threadIdx.x / kLanes * 2; }

  BASALT_DEVICE void load(const float* matrix) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values_[i / 4][i % 4] = __ldcs(&rows(matrix + (first() + i / 4) * kWidth, i % 4));
  }

  BASALT_DEVICE void store(float* matrix) const {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      __stcs(&at<float4>(matrix + (first() + i / 4) * kWidth + row(i % 4)), values_[i / 4][i % 4]);
  }

  BASALT_DEVICE void apply(float decay, const float* k, float2 delta) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float4& s = values_[i % 2][i / 2];
      s = scale_add(i % 2 == 0 ? delta.x : delta.y, rows(k, i / 2), scale(decay, s));
    }
  }

  // S^T x for the two columns.
  BASALT_DEVICE float2 times(const float* x) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4 s = values_[i % 2][i / 2];
      const float4 y = rows(x, i / 2);
      sums[i % 2] = fmaf(s.x, y.x, fmaf(s.y, y.y, fmaf(s.z, y.z, fmaf(s.w, y.w, sums[i % 2]))));
    }
    return {reduce_lanes<kLanes>(sums[0], Sum{}), reduce_lanes<kLanes>(sums[1], Sum{})};
  }

 private:
  BASALT_DEVICE static int row(int i) { return (i * kLanes + threadIdx.x % kLanes) * 4; }
  BASALT_DEVICE static const float4& rows(const float* x, int i) { return at<float4>(x + row(i)); }

  float4 values_[2][4];
};

template <int kWidth>
struct Shared {
  Change<kWidth> changes[kBatch];
  alignas(16) float mixed[kBatch][4][kWidth];  // q, k, v and the output's factors.
  alignas(16) float reads[kBatch][kWidth];     // decay * S^T q, before the token's own change.
  alignas(16) float key_squares[kBatch][kWidth / kWarpSize];
  float2 decay_and_beta[kBatch];
  float decays[kMaxTentative];
};

// Brings the matrix and the convolution to the step's position. The first batch of the journal is requested before its
// length is known, which saves a trip to memory.
template <int kWidth>
BASALT_DEVICE void replay(const HeadJournal<kWidth>& journal, int position, Columns<kWidth>& columns,
                          Convolution& convolution, Shared<kWidth>& shared) {
  const int index = threadIdx.x;
  const int num_kept = journal.tokens.num_kept_before(position);
  if (index < kMaxTentative) shared.decays[index] = journal.decays[index];
  int first = 0;
#pragma unroll 1
  do {
    float inputs[kBatch];
#pragma unroll
    for (int t = 0; t < kBatch; ++t) inputs[t] = journal.inputs[first + t][min(index, 3 * kWidth - 1)];
    (&at<float2>(shared.changes))[index] = (&at<float2>(journal.changes + first))[index];
    __syncthreads();
#pragma unroll
    for (int t = 0; t < kBatch; ++t) {
      if (first + t < num_kept) convolution.remember(inputs[t]);
    }
#pragma unroll 1
    for (int t = 0; columns.exist() && t < min(kBatch, num_kept - first); ++t) {
      const Change<kWidth>& change = shared.changes[t];
      columns.apply(shared.decays[first + t], change.k, at<float2>(change.delta + columns.first()));
    }
    __syncthreads();
    first += kBatch;
  } while (first < num_kept);
}

// A warp finishes one token: S^T q with the token's own change, then the norm and the gate.
template <int kWidth>
BASALT_DEVICE void write_output(const Shared<kWidth>& shared, int t, float epsilon, float* out) {
  constexpr int kEach = kWidth / kWarpSize;
  const auto& [q, k, v, factors] = shared.mixed[t];
  float q_dot_q = 0;
  float q_dot_k = 0;
#pragma unroll
  for (int j = 0, i = lane_index(); j < kEach; ++j, i += kWarpSize) {
    q_dot_q = fmaf(q[i], q[i], q_dot_q);
    q_dot_k = fmaf(q[i], k[i], q_dot_k);
  }
  q_dot_k = reduce_lanes(q_dot_k, Sum{});
  const float query_factor = rsqrtf(reduce_lanes(q_dot_q, Sum{}) + epsilon) * rsqrtf(kWidth);
  float outputs[kEach];
  float squares = 0;
#pragma unroll
  for (int j = 0, i = lane_index(); j < kEach; ++j, i += kWarpSize) {
    outputs[j] = fmaf(q_dot_k, shared.changes[t].delta[i], shared.reads[t][i]) * query_factor;
    squares = fmaf(outputs[j], outputs[j], squares);
  }
  const float factor = inverse_rms(reduce_lanes(squares, Sum{}), kWidth, epsilon);
#pragma unroll
  for (int j = 0, i = lane_index(); j < kEach; ++j, i += kWarpSize) out[i] = outputs[j] * factor * factors[i];
}

// Outside the recurrence, a thread has one channel of q, k, v or z.
template <int kWidth>
__global__ void __launch_bounds__(4 * kWidth, 2) delta_rule_kernel(const __grid_constant__ Recurrence job) {
  static_assert(sizeof(HeadJournal<kWidth>) == DeltaRule{.head_width = kWidth}.journal_size() * sizeof(float));
  __shared__ Shared<kWidth> shared;
  const DeltaRule& op = job.op;
  const int num_tokens = job.step.num_tokens;
  const bool tentative = is_tentative(job.step);
  const int head = blockIdx.x;
  const int index = threadIdx.x;
  const int part = index / kWidth;
  const int channel = index % kWidth;
  const bool convolves = part < 3;
  float* matrix = op.state + static_cast<size_t>(head) * kWidth * kWidth;
  auto& journal = (&at<HeadJournal<kWidth>>(op.state + op.settled_size()))[head];

  const int position = __ldcg(job.step.position);
  Columns<kWidth> columns;
  Convolution convolution{};
  if (columns.exist()) columns.load(matrix);
  if (convolves) convolution.load(op, head, index);
  const float gain = op.norm.gain[channel];
  const float rate = op.decay_rate[head];
  const float bias = op.decay_bias[head];
  const auto store_state = [&] {
    if (convolves) convolution.store(op, head, index);
    if (columns.exist()) columns.store(matrix);
  };
  replay(journal, position, columns, convolution, shared);
  if (tentative) store_state();
  if (index == 0) journal.tokens = Journal::of(job.step, position);
  const float* input = convolves ? op.qkv + channel_of(op, head, index) : op.z + head * kWidth + channel;
  const int stride = convolves ? op.num_channels() : op.num_value_heads * kWidth;
  take_turn();

#pragma unroll 1
  for (int first = 0; first < num_tokens; first += kBatch) {
    const int count = min(kBatch, num_tokens - first);
    float inputs[kBatch];
#pragma unroll
    for (int t = 0; t < kBatch; ++t) inputs[t] = t < count ? input[(first + t) * stride] : 0;
    if (!convolves && channel < count) {
      const int scalar = (first + channel) * op.num_value_heads + head;
      const float beta = op.beta[scalar];
      const float decay = __expf(log_decay(rate, bias, op.alpha[scalar]));
      shared.decay_and_beta[channel] = {decay, quick_sigmoid(beta)};
      if (tentative) journal.decays[first + channel] = decay;
    }
#pragma unroll
    for (int t = 0; t < kBatch; ++t) {
      if (t >= count) break;
      const float y = convolves ? convolution.next(inputs[t]) : output_gate(op, inputs[t]) * gain;
      shared.mixed[t][part][channel] = y;
      if (tentative && convolves) journal.inputs[first + t][index] = inputs[t];
      if (part != 1) continue;
      if (tentative) journal.changes[first + t].k[channel] = y;
      const float squares = reduce_lanes(y * y, Sum{});
      if (lane_index() == 0) shared.key_squares[t][channel / kWarpSize] = squares;
    }
    __syncthreads();

    // k keeps its length, and delta makes up for it.
#pragma unroll 1
    for (int t = 0; columns.exist() && t < count; ++t) {
      const auto& [q, k, v, factors] = shared.mixed[t];
      const auto [decay, beta] = shared.decay_and_beta[t];
      float squares = op.norm.epsilon;
#pragma unroll
      for (const float some : shared.key_squares[t]) squares += some;
      const float key_factor = rsqrtf(squares);
      const float2 recalled = columns.times(k);
      const float2 read = columns.times(q);
      const float2 value = at<float2>(v + columns.first());
      const float2 delta = {beta * key_factor * fmaf(-decay * key_factor, recalled.x, value.x),
                            beta * key_factor * fmaf(-decay * key_factor, recalled.y, value.y)};
      if (index % columns.kLanes == 0) {
        at<float2>(shared.reads[t] + columns.first()) = {decay * read.x, decay * read.y};
        at<float2>(shared.changes[t].delta + columns.first()) = delta;
        if (tentative) at<float2>(journal.changes[first + t].delta + columns.first()) = delta;
      }
      if (!tentative || first + t + 1 < num_tokens) columns.apply(decay, k, delta);
    }
    __syncthreads();

    if (const int t = warp_index(); t < count) {
      write_output(shared, t, op.norm.epsilon, op.out + ((first + t) * op.num_value_heads + head) * kWidth);
    }
    if (first + kBatch < num_tokens) __syncthreads();
  }
  if (!tentative) store_state();
}

}  // namespace

void delta_rule(Queue& queue, const Step& step, const DeltaRule& op) {
  dispatch_head_width(
      op, [&](auto width) { queue.launch(delta_rule_kernel<width()>, {op.num_value_heads, 4 * width()}, {op, step}); });
}

}  // namespace basalt::cuda::window
