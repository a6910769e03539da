// The delta rule for a window: convolution, recurrence and gated norm in one pass over the state. A block has one value
// head. While the projections are still running, it loads the matrix into registers, applies the journal and stores the
// result. A tentative window then writes only its outputs and a new journal.

#include "backends/cuda/delta_rule.cuh"

namespace basalt::cuda::window {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 4;  // Tokens between barriers.

// Outside the recurrence, a warp has one of these for two tokens of a batch.
enum Part : int { kQuery, kKey, kValue, kGate, kNumParts };

struct Recurrence {
  DeltaRule op;
  Step step;
};

// A lane's consecutive values of a vector that a warp shares.
template <int kWidth>
struct alignas(kWidth / kWarpSize * sizeof(float)) Share {
  static constexpr int kSize = kWidth / kWarpSize;

  float at[kSize];

  template <class Value>
  BASALT_DEVICE static Share from(Value value) {
    Share share;
#pragma unroll
    for (int i = 0; i < kSize; ++i) share.at[i] = value(i);
    return share;
  }

  BASALT_DEVICE float sum_of_all_squares() const {
    float sum = 0;
#pragma unroll
    for (const float x : at) sum = fmaf(x, x, sum);
    return reduce_lanes(sum, Sum{});
  }
};

template <int kWidth>
using Vector = Share<kWidth>[kWarpSize];

// Each token changes the matrix by S = decay * S + k delta^T.
template <int kWidth>
struct HeadJournal {
  struct Entry {
    Vector<kWidth> k;
    Vector<kWidth> delta;
    float inputs[3 * kWidth];
  };

  Journal tokens;
  alignas(kMaxTentative * sizeof(float)) float decays[kMaxTentative];
  Entry entries[kMaxTentative];
};

// A thread's part of the matrix. Eight lanes have the value indices of one Share, each with an eighth of the keys.
template <int kWidth>
class Columns {
 public:
  static constexpr int kLanes = 8;
  static constexpr int kSize = Share<kWidth>::kSize;

  struct Rows {
    float4 at[kSize];
  };

  BASALT_DEVICE static int share() { return threadIdx.x / kLanes; }
  BASALT_DEVICE static bool leads() { return threadIdx.x % kLanes == 0; }

  BASALT_DEVICE static Rows rows_of(const void* vector) {
    Rows rows;
#pragma unroll
    for (int i = 0; i < kSize; ++i) rows.at[i] = static_cast<const float4*>(vector)[place(i)];
    return rows;
  }

  // The eight lanes' dot product.
  BASALT_DEVICE static float dot(const Rows& a, const Rows& b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float4 x = a.at[i];
      const float4 y = b.at[i];
      sum = fmaf(x.x, y.x, fmaf(x.y, y.y, fmaf(x.z, y.z, fmaf(x.w, y.w, sum))));
    }
    return reduce_lanes<kLanes>(sum, Sum{});
  }

  BASALT_DEVICE explicit Columns(float* matrix) : memory_(&at<float4>(matrix + share() * kSize * kWidth)) {
    for_each([&](float4& values, int c, int i) { values = __ldcs(memory_ + c * kWidth / 4 + place(i)); });
  }

  BASALT_DEVICE void store() {
    for_each([&](float4& values, int c, int i) { __stcs(memory_ + c * kWidth / 4 + place(i), values); });
  }

  BASALT_DEVICE void change(float decay, const Rows& k, Share<kWidth> delta) {
    for_each([&](float4& values, int c, int i) { values = scale_add(delta.at[c], k.at[i], scale(decay, values)); });
  }

  BASALT_DEVICE Share<kWidth> times(const Rows& x) const {
    return Share<kWidth>::from([&](int c) { return dot(columns_[c], x); });
  }

 private:
  BASALT_DEVICE static int place(int i) { return i * kLanes + threadIdx.x % kLanes; }

  template <class Visit>
  BASALT_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSize * kSize; ++i) visit(columns_[i / kSize].at[i % kSize], i / kSize, i % kSize);
  }

  float4* memory_;
  Rows columns_[kSize];
};

template <int kWidth>
struct alignas(16) Shared {
  float history[kMaxHistory][kNumParts * kWidth];
  float taps[DeltaRule::kMaxTaps][kNumParts * kWidth];  // The gate has no convolution, and its gains as the last.
  Vector<kWidth> mixed[kBatch][kNumParts];
  Vector<kWidth> outputs[kBatch];
  float scalars[2][kBatch];  // Decay and beta.
};

template <int kWidth>
class Head {
 public:
  using Values = Share<kWidth>;

  BASALT_DEVICE Head(const Recurrence& job, Shared<kWidth>& shared)
      : op_(job.op),
        step_(job.step),
        shared_(shared),
        journal_((&at<HeadJournal<kWidth>>(op_.state + op_.settled_size()))[blockIdx.x]),
        columns_(op_.state + static_cast<size_t>(blockIdx.x) * kWidth * kWidth),
        part_(uniform_warp_index() % kNumParts),
        index_(part_ * kWidth + lane_index() * Values::kSize),
        input_(part_ == kGate ? op_.z + blockIdx.x * kWidth + index_ % kWidth
                              : op_.qkv + channel_of(op_, blockIdx.x, index_)),
        stride_(part_ == kGate ? op_.num_value_heads * kWidth : op_.num_channels()),
        scalars_((part_ == kValue ? op_.alpha : op_.beta) + blockIdx.x),
        rate_(op_.decay_rate[blockIdx.x]),
        bias_(op_.decay_bias[blockIdx.x]) {
    compute_now(input_);
    compute_now(scalars_);
  }

  // Brings the state to the step's position, in memory too.
  BASALT_DEVICE void settle() {
    constexpr int kLineBytes = 128;
    const int position = __ldcg(step_.position);
    const int num_kept = journal_.tokens.num_kept_before(position);
#pragma unroll 1
    for (int i = threadIdx.x * kLineBytes; i < num_kept * sizeof(journal_.entries[0]); i += kThreads * kLineBytes) {
      prefetch_to_l2(reinterpret_cast<const std::byte*>(journal_.entries) + i);
    }
    advance_history(num_kept, [&](int t, int index) { return journal_.entries[t].inputs + index; });
#pragma unroll 1
    for (int t = 0; t < num_kept; ++t) {
      const auto& entry = journal_.entries[t];
      columns_.change(journal_.decays[t], columns_.rows_of(entry.k), entry.delta[columns_.share()]);
    }
    columns_.store();
    __syncthreads();
    if (threadIdx.x == 0) journal_.tokens = Journal::of(step_, position);
  }

  BASALT_DEVICE void run() {
#pragma unroll 1
    for (int first = 0; first < step_.num_tokens; first += kBatch) {
      const int count = min(kBatch, step_.num_tokens - first);
      if (const int pair = uniform_warp_index() / kNumParts * 2; pair < count) mix_pair(first, pair);
      __syncthreads();
#pragma unroll 1
      for (int t = 0; t < count; ++t) recur(first, t);
      __syncthreads();
      if (const int t = uniform_warp_index(); t < count) write_output(first, t);
      __syncthreads();
    }
    if (is_tentative(step_)) return;
    columns_.store();
    advance_history(step_.num_tokens, [&](int t, int index) {
      return op_.qkv + t * op_.num_channels() + channel_of(op_, blockIdx.x, index);
    });
  }

 private:
  // By so many tokens, in the state and in shared memory, where it also puts the taps.
  template <class Input>
  BASALT_DEVICE void advance_history(int count, Input input) {
    const int num_missing = Convolution::num_missing(op_);
#pragma unroll 1
    for (int index = threadIdx.x; index < 3 * kWidth; index += kThreads) {
      Convolution convolution;
      convolution.load_taps(op_, blockIdx.x, index);
#pragma unroll
      for (int age = 0; age < kMaxHistory; ++age) {
        const int t = count + age - kMaxHistory;
        const float* source = t >= 0 ? input(t, index) : &Convolution::history(op_, blockIdx.x, index, count + age);
        shared_.history[age][index] = convolution.past[age] = age < num_missing ? 0 : *source;
      }
#pragma unroll
      for (int i = 0; i < DeltaRule::kMaxTaps; ++i) shared_.taps[i][index] = convolution.taps[i];
      convolution.store(op_, blockIdx.x, index);
    }
    if (threadIdx.x < kWidth) shared_.taps[kMaxHistory][kGate * kWidth + threadIdx.x] = op_.norm.gain[threadIdx.x];
  }

  // Tokens `pair` and `pair + 1` of the batch. One past the window's end repeats the last input, and is not used.
  BASALT_DEVICE void mix_pair(int first, int pair) {
    const int last = step_.num_tokens - 1;
    Values inputs[kMaxHistory + 2];
#pragma unroll
    for (int i = 0; i < kMaxHistory + 2; ++i) {
      const int t = first + pair + i - kMaxHistory;
      inputs[i] = i < kMaxHistory && t < 0 ? at<Values>(&shared_.history[t + kMaxHistory][index_])
                                           : at<Values>(input_ + min(t, last) * stride_);
    }
    const int own = pair + lane_index() % 2;
    const float scalar = scalars_[min(first + own, last) * op_.num_value_heads];

    Values mixed[2] = {inputs[kMaxHistory], inputs[kMaxHistory + 1]};
    const auto taps = [&](int i) { return at<Values>(&shared_.taps[i][index_]); };
    if (part_ == kGate) {
      const Values gains = taps(kMaxHistory);
#pragma unroll
      for (Values& y : mixed) y = Values::from([&](int c) { return output_gate(op_, y.at[c]) * gains.at[c]; });
      if (lane_index() < 2) shared_.scalars[1][own] = quick_sigmoid(scalar);
    } else {
      const Values weights[] = {taps(0), taps(1), taps(2), taps(3)};
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        mixed[t] = Values::from([&](int c) {
          float sum = 0;
#pragma unroll
          for (int i = 0; i < DeltaRule::kMaxTaps; ++i) sum = fmaf(weights[i].at[c], inputs[t + i].at[c], sum);
          return quick_silu(sum);
        });
      }
    }
    if (part_ == kValue && lane_index() < 2) shared_.scalars[0][own] = __expf(log_decay(rate_, bias_, scalar));
    if (part_ < kValue) {
      const float length = part_ == kQuery ? rsqrtf(kWidth) : 1;
#pragma unroll
      for (Values& y : mixed) {
        const float factor = length * rsqrtf(y.sum_of_all_squares() + op_.norm.epsilon);
        y = Values::from([&](int c) { return y.at[c] * factor; });
      }
    }
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      shared_.mixed[pair + t][part_][lane_index()] = mixed[t];
      if (!is_tentative(step_) || part_ == kGate) continue;
      auto& entry = journal_.entries[first + pair + t];
      at<Values>(entry.inputs + index_) = inputs[kMaxHistory + t];
      if (part_ == kKey) entry.k[lane_index()] = mixed[t];
    }
  }

  // The output reads the matrix before the token's change and adds that apart, so the last change can wait.
  BASALT_DEVICE void recur(int first, int t) {
    const auto q = columns_.rows_of(shared_.mixed[t][kQuery]);
    const auto k = columns_.rows_of(shared_.mixed[t][kKey]);
    const Values v = shared_.mixed[t][kValue][columns_.share()];
    const float decay = shared_.scalars[0][t];
    const float beta = shared_.scalars[1][t];
    const float q_dot_k = columns_.dot(q, k);
    const Values recalled = columns_.times(k);
    const Values read = columns_.times(q);
    const Values delta = Values::from([&](int c) { return beta * fmaf(-decay, recalled.at[c], v.at[c]); });
    const Values output = Values::from([&](int c) { return fmaf(q_dot_k, delta.at[c], decay * read.at[c]); });
    if (columns_.leads()) shared_.outputs[t][columns_.share()] = output;
    if (is_tentative(step_) && columns_.leads()) {
      journal_.entries[first + t].delta[columns_.share()] = delta;
      if (threadIdx.x == 0) journal_.decays[first + t] = decay;
    }
    if (!is_tentative(step_) || first + t + 1 < step_.num_tokens) columns_.change(decay, k, delta);
  }

  BASALT_DEVICE void write_output(int first, int t) const {
    const Values output = shared_.outputs[t][lane_index()];
    const Values gates = shared_.mixed[t][kGate][lane_index()];
    Values* out = &at<Values>(op_.out + ((first + t) * op_.num_value_heads + blockIdx.x) * kWidth);
    const float factor = inverse_rms(output.sum_of_all_squares(), kWidth, op_.norm.epsilon);
    out[lane_index()] = Values::from([&](int c) { return output.at[c] * factor * gates.at[c]; });
  }

  const DeltaRule& op_;
  const Step& step_;
  Shared<kWidth>& shared_;
  HeadJournal<kWidth>& journal_;
  Columns<kWidth> columns_;
  int part_;
  int index_;  // Of the lane's first channel, among those of all parts.
  const float* input_;
  int stride_;
  const float* scalars_;
  float rate_;
  float bias_;
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 2) delta_rule_kernel(const __grid_constant__ Recurrence job) {
  static_assert(sizeof(HeadJournal<kWidth>) == DeltaRule{.head_width = kWidth}.journal_size() * sizeof(float));
  __shared__ Shared<kWidth> shared;
  // A window's next product can stage its weights meanwhile. An empty window is followed by a prompt's kernels.
  if (job.step.num_tokens > 0) allow_next_kernel();
  Head<kWidth> head(job, shared);
  head.settle();
  take_turn();
  head.run();
}

}  // namespace

void delta_rule(Queue& queue, const Step& step, const DeltaRule& op) {
  dispatch_head_width(
      op, [&](auto width) { queue.launch(delta_rule_kernel<width()>, {op.num_value_heads, kThreads}, {op, step}); });
}

}  // namespace basalt::cuda::window
