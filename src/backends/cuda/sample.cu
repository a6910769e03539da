// Sampling without a sort, for all tokens of a window at once. One kernel scores the vocabulary and notes the best key
// of each warp. The other draws, with a team of blocks for each token, and the last team to finish gives the verdict.
//
// A small top-k needs only the few warps whose best key is high enough. Otherwise the team goes through all the scores,
// with top-k and min-p as bounds. For top-p it tries the highest perturbed score of all, which nearly always lies in
// the nucleus; if it does not, the next try is among the tokens above it.

#include <algorithm>

#include "backends/cuda/kth_key.cuh"
#include "backends/cuda/operations.h"

namespace basalt::cuda {
namespace {

using Key = unsigned long long;

constexpr int kThreads = 1024;
constexpr int kMaxBlocks = 64;
constexpr int kMaxGroups = kMaxBlocks * kThreads / kWarpSize;  // A group is the tokens that one warp scores.
constexpr int kSmallTopK = 64;
constexpr Key kNotFiniteKey = ~Key{0};
constexpr int kUndecided = -3;
static_assert(kThreads == kKthKeyThreads && kMaxGroups == 2 * kThreads);

// What the blocks of one token share.
struct Meeting {
  Key group_bests[kMaxGroups];
  Key parts[2][kMaxBlocks];  // Reductions use the two in turn.
  int2 histograms[kKthKeyPasses][kThreads];
  unsigned arrivals;
  int position;
  int token;
  unsigned num_drawn;  // In the first token's meeting alone.
};

struct Sampling {
  Sample op;
  Step step;
  int num_scoring_blocks;
  float* all_scores;  // [token][vocabulary_size]
  Meeting* meetings;

  BASALT_DEVICE size_t row_start() const { return static_cast<size_t>(blockIdx.y) * op.vocabulary_size; }
  BASALT_DEVICE float* scores() const { return all_scores + row_start(); }
  BASALT_DEVICE Meeting& meeting() const { return meetings[blockIdx.y]; }
};

template <class Visit>
BASALT_DEVICE void for_each_token(const Sample& op, Visit visit) {
#pragma unroll 4
  for (int token = blockIdx.x * kThreads + threadIdx.x; token < op.vocabulary_size; token += gridDim.x * kThreads)
    visit(token);
}

// A token's draw counts only if the drafts before it were drawn, so the penalties include them.
__global__ void __launch_bounds__(kThreads) score_kernel(const __grid_constant__ Sampling job) {
  const Sample& op = job.op;
  take_turn();
  const SamplingRule rule = *op.rule;
  Meeting& meeting = job.meeting();
  if (blockIdx.x == 0) {
    for (auto& histogram : meeting.histograms) histogram[threadIdx.x] = {};
    if (threadIdx.x == 0) {
      meeting.arrivals = meeting.num_drawn = 0;
      meeting.position = *job.step.position;
    }
  }
  const float* __restrict__ logits = op.logits + job.row_start();
  float* __restrict__ scores = job.scores();
  Key best = 0;
  for_each_token(op, [&](int token) {
    const float logit = __ldcg(logits + token);
    float score = logit;
    if (rule.has_penalties()) {
      int count = op.counts[token];
#pragma unroll 1
      for (int i = 0; i < blockIdx.y; ++i) count += op.drafts[i] == token;
      score = rule.score(logit, count);
    }
    scores[token] = score;
    best = max(best, isfinite(logit) ? Key{rank_key(score, token)} : kNotFiniteKey);
  });
  best = reduce_lanes(best, Max{});
  if (lane_index() == 0) meeting.group_bests[blockIdx.x * num_warps() + warp_index()] = best;
}

// The blocks of one token, in a grid that is small enough to be resident all at once.
class Team {
 public:
  BASALT_DEVICE explicit Team(Meeting& meeting) : meeting_(meeting) {}

  template <class Combine>
  BASALT_DEVICE Key reduce(Key value, Combine combine) {
    Key* parts = meeting_.parts[num_syncs_ % 2];
    value = reduce_block(value, combine);
    if (threadIdx.x == 0) parts[blockIdx.x] = value;
    sync();
    const auto part = [&](int block) { return block < gridDim.x ? __ldcg(parts + block) : 0; };
    return reduce_lanes(combine(part(lane_index()), part(lane_index() + kWarpSize)), combine);
  }

  BASALT_DEVICE void pool(int pass, int2& counts) {
    int2* all = &meeting_.histograms[pass][threadIdx.x];
    if (counts.x != 0) atomicAdd(&all->x, counts.x);
    if (counts.y != 0) atomicAdd(&all->y, counts.y);
    sync();
    counts = __ldcg(all);
  }

 private:
  BASALT_DEVICE void sync() {
    __syncthreads();
    ++num_syncs_;
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(&meeting_.arrivals, 1);
      while (*static_cast<volatile unsigned*>(&meeting_.arrivals) < num_syncs_ * gridDim.x) {
      }
      __threadfence();
    }
    __syncthreads();
  }

  Meeting& meeting_;
  unsigned num_syncs_ = 0;
};

// The rule for one token.
struct Draw {
  SamplingRule rule;
  float best;
  int position;

  BASALT_DEVICE Key mass(Key key) const { return rule.mass(rank_value(key), best); }

  // 0 if its mass rules it out.
  BASALT_DEVICE Key perturbed(Key key) const {
    if (mass(key) < max(Key{rule.least_mass()}, Key{1})) return 0;
    return rank_key(rule.perturbed(rank_value(key), best, position, rank_index(key)), rank_index(key));
  }
};

// There is no winner if the penalties overflowed.
BASALT_DEVICE int token_of(Key winner) { return winner == 0 ? Sample::kNotFinite : rank_index(winner); }

// A bound that at least `count` keys reach, and seldom many more: that many of 128 maxima do. Each thread brings a key.
BASALT_DEVICE Key loose_bound(Key own, int count) {
  constexpr int kLanes = 8;
  __shared__ Key maxima[kThreads / kLanes];
  __shared__ Key bound;
  own = reduce_lanes<kLanes>(own, Max{});
  maxima[threadIdx.x / kLanes] = own;
  if (threadIdx.x == 0) bound = 1;
  __syncthreads();
  int rank = 0;
#pragma unroll
  for (int i = 0; i < kThreads / kLanes; i += kLanes) rank += maxima[i + threadIdx.x % kLanes] > own;
  if (reduce_lanes<kLanes>(rank, Sum{}) == count - 1 && own != 0) bound = own;
  __syncthreads();
  return bound;
}

// Every block of the team does all of this. It is undecided if ties leave more candidates than threads.
BASALT_DEVICE int draw_from_top(const Sampling& job, const Draw& draw, const Key (&group_bests)[2]) {
  __shared__ int num_groups;
  __shared__ int num_candidates;
  __shared__ short groups[kMaxGroups];
  __shared__ Key candidates[kThreads];
  __shared__ Key masses[kThreads];
  if (threadIdx.x == 0) num_groups = num_candidates = 0;
  const Key bound = loose_bound(max(group_bests[0], group_bests[1]), draw.rule.top_k);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (group_bests[i] >= bound) groups[atomicAdd(&num_groups, 1)] = threadIdx.x + i * kThreads;
  }
  __syncthreads();

  const int stride = job.num_scoring_blocks * kThreads;
  const int num_runs = ceil_div(job.op.vocabulary_size, stride);
  for (int i = warp_index(); i < num_groups * num_runs; i += num_warps()) {
    const int token = i % num_runs * stride + groups[i / num_runs] * kWarpSize + lane_index();
    const Key key = token < job.op.vocabulary_size ? rank_key(job.scores()[token], token) : 0;
    if (key < bound) continue;
    const int place = atomicAdd(&num_candidates, 1);
    if (place >= kThreads) break;
    candidates[place] = key;
    masses[place] = draw.mass(key);
  }
  __syncthreads();
  if (num_candidates > kThreads) return kUndecided;

  int rank = kThreads;
  Key mass_above = 0;
  Key perturbed = 0;
  if (threadIdx.x < num_candidates) {
    const Key own = candidates[threadIdx.x];
    perturbed = draw.perturbed(own);
    rank = 0;
#pragma unroll 4
    for (int i = 0; i < num_candidates; ++i) {
      rank += candidates[i] > own;
      mass_above += candidates[i] > own ? masses[i] : 0;
    }
  }
  __shared__ Key total;
  if (rank == min(draw.rule.top_k, num_candidates) - 1) total = mass_above + masses[threadIdx.x];
  __syncthreads();
  const bool is_kept = rank < draw.rule.top_k && mass_above < draw.rule.nucleus_mass(total);
  return token_of(reduce_block(is_kept ? perturbed : 0, Max{}));
}

BASALT_DEVICE int draw_from_all(const Sampling& job, const Draw& draw) {
  const SamplingRule& rule = draw.rule;
  Team team(job.meeting());
  const auto for_each_key = [&](auto visit) {
    for_each_token(job.op, [&](int token) { visit(rank_key(job.scores()[token], token)); });
  };
  const auto mass_from = [&](Key bound) {
    Key mass = 0;
    for_each_key([&](Key key) { mass += key >= bound ? draw.mass(key) : 0; });
    return team.reduce(mass, Sum{});
  };

  Key bound = 0;
  if (rule.top_k > 0 && rule.top_k < job.op.vocabulary_size) {
    bound = kth_key(rule.top_k, for_each_key, [&](int pass, int2& counts) { team.pool(pass, counts); });
  }
  const Key nucleus = rule.top_p < 1 ? rule.nucleus_mass(mass_from(bound)) : 0;
  while (true) {
    Key winner = 0;
    for_each_key([&](Key key) {
      if (key >= bound) winner = max(winner, draw.perturbed(key));
    });
    const int token = token_of(team.reduce(winner, Max{}));
    if (token == Sample::kNotFinite) return token;
    bound = rank_key(job.scores()[token], token) + 1;
    if (nucleus == 0 || mass_from(bound) < nucleus) return token;
  }
}

// One warp of each team hands in its token. The last has a lane for each token of the window.
BASALT_DEVICE void give_verdict(const Sampling& job, int position, int token) {
  const Sample& op = job.op;
  const int num_tokens = job.step.num_tokens;
  const int t = lane_index();
  if (num_tokens > 1) {
    bool is_last = false;
    if (t == 0) {
      job.meeting().token = token;
      __threadfence();
      is_last = atomicAdd(&job.meetings->num_drawn, 1) == num_tokens - 1;
      __threadfence();
    }
    if (!__any_sync(kAllLanes, is_last)) return;
    if (t < num_tokens) token = __ldcg(&job.meetings[t].token);
  }
  const int end = __ffs(__ballot_sync(kAllLanes, !op.goes_on(t, num_tokens, token))) - 1;
  if (t >= num_tokens) return;
  op.record(position, t, t <= end ? token : Sample::kUnreached, t == end);
  if (t <= end && token >= 0 && !op.is_guess) atomicAdd(&op.counts[token], 1);
}

__global__ void __launch_bounds__(kThreads) draw_kernel(const __grid_constant__ Sampling job) {
  take_turn();
  const Meeting& meeting = job.meeting();
  const int position = meeting.position;
  Draw draw{*job.op.rule, 0, job.op.noise_position(position + blockIdx.y)};
  Key group_bests[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int group = threadIdx.x + i * kThreads;
    group_bests[i] = group < job.num_scoring_blocks * num_warps() ? meeting.group_bests[group] : 0;
  }
  const Key best = reduce_block(max(group_bests[0], group_bests[1]), Max{});
  draw.best = rank_value(best);

  int token = best == kNotFiniteKey ? Sample::kNotFinite : draw.rule.temperature > 0 ? kUndecided : rank_index(best);
  if (token == kUndecided && draw.rule.top_k > 0 && draw.rule.top_k <= kSmallTopK) {
    token = draw_from_top(job, draw, group_bests);
  }
  if (token == kUndecided) token = draw_from_all(job, draw);
  if (blockIdx.x == 0 && warp_index() == 0) give_verdict(job, position, token);
}

}  // namespace

void enqueue(Queue& queue, const Step& step, const Sample& op) {
  const int num_blocks = std::min(ceil_div(op.vocabulary_size, kThreads), kMaxBlocks);
  const int team_size = std::clamp(queue.device().num_multiprocessors() / step.num_tokens, 1, num_blocks);
  const Sampling job{op, step, num_blocks,
                     queue.scratch<float>(static_cast<size_t>(step.num_tokens) * op.vocabulary_size),
                     queue.scratch<Meeting>(step.num_tokens)};
  queue.launch(score_kernel, {dim3(num_blocks, step.num_tokens), kThreads}, job);
  queue.launch(draw_kernel, {dim3(team_size, step.num_tokens), kThreads}, job);
}

}  // namespace basalt::cuda
