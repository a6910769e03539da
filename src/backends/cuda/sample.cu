// Sampling without a sort. The winner is the highest perturbed score among the tokens that the rule keeps. Top-k and
// min-p become bounds. For top-p the highest of all is tried, and nearly always lies in the nucleus; if it does not,
// the next try is among the tokens above it.

#include <algorithm>

#include "backends/cuda/kth_key.cuh"
#include "backends/cuda/operations.h"

namespace basalt::cuda {
namespace {

using Key = unsigned long long;

constexpr int kThreads = kKthKeyThreads;
constexpr int kMaxBlocks = 64;
constexpr Key kNotFiniteKey = ~Key{0};

// Where the blocks meet. It starts as zeros.
struct Meeting {
  int2 histograms[kKthKeyPasses][kThreads];
  unsigned arrivals;
};

struct Sampling {
  Sample op;
  Step step;
  float* scores;
  Key* parts;  // [3][kMaxBlocks]: two sets that reductions use in turn, and each block's best key.
  Meeting* meeting;
};

template <class Visit>
BASALT_DEVICE void for_each_token(const Sample& op, Visit visit) {
#pragma unroll 4
  for (int token = blockIdx.x * kThreads + threadIdx.x; token < op.vocabulary_size; token += gridDim.x * kThreads)
    visit(token);
}

__global__ void __launch_bounds__(kThreads) score_kernel(const __grid_constant__ Sampling job) {
  take_turn();
  const SamplingRule rule = *job.op.rule;
  if (blockIdx.x == 0) {
    for (auto& histogram : job.meeting->histograms) histogram[threadIdx.x] = {};
    if (threadIdx.x == 0) job.meeting->arrivals = 0;
  }
  Key best = 0;
  for_each_token(job.op, [&](int token) {
    const float logit = job.op.logits[token];
    const float score = job.scores[token] = rule.score(logit, job.op.counts[token]);
    best = max(best, isfinite(logit) ? Key{rank_key(score, token)} : kNotFiniteKey);
  });
  best = reduce_block(best, Max{});
  if (threadIdx.x == 0) job.parts[2 * kMaxBlocks + blockIdx.x] = best;
}

// The blocks of a grid that is small enough to be resident all at once.
class Team {
 public:
  BASALT_DEVICE explicit Team(const Sampling& job) : job_(job) {}

  BASALT_DEVICE void sync() {
    __syncthreads();
    ++num_syncs_;
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(&job_.meeting->arrivals, 1);
      while (*static_cast<volatile unsigned*>(&job_.meeting->arrivals) < num_syncs_ * gridDim.x) {
      }
      __threadfence();
    }
    __syncthreads();
  }

  template <class Combine>
  BASALT_DEVICE Key gather(int set, Combine combine) const {
    const auto part = [&](int block) { return block < gridDim.x ? __ldcg(job_.parts + set * kMaxBlocks + block) : 0; };
    return reduce_lanes(combine(part(lane_index()), part(lane_index() + kWarpSize)), combine);
  }

  template <class Combine>
  BASALT_DEVICE Key reduce(Key value, Combine combine) {
    const int set = num_syncs_ % 2;
    value = reduce_block(value, combine);
    if (threadIdx.x == 0) job_.parts[set * kMaxBlocks + blockIdx.x] = value;
    sync();
    return gather(set, combine);
  }

  BASALT_DEVICE void pool(int pass, int2& counts) {
    int2* all = &job_.meeting->histograms[pass][threadIdx.x];
    if (counts.x != 0) atomicAdd(&all->x, counts.x);
    if (counts.y != 0) atomicAdd(&all->y, counts.y);
    sync();
    counts = __ldcg(all);
  }

 private:
  const Sampling& job_;
  unsigned num_syncs_ = 0;
};

BASALT_DEVICE int draw(const Sampling& job, const SamplingRule& rule, Team& team, float best) {
  const auto for_each_key = [&](auto visit) {
    for_each_token(job.op, [&](int token) { visit(rank_key(job.scores[token], token)); });
  };
  const auto mass_from = [&](Key bound) {
    Key mass = 0;
    for_each_key([&](Key key) { mass += key >= bound ? rule.mass(rank_value(key), best) : 0; });
    return team.reduce(mass, Sum{});
  };

  Key bound = 0;
  if (rule.top_k > 0 && rule.top_k < job.op.vocabulary_size) {
    bound = kth_key(rule.top_k, for_each_key, [&](int pass, int2& counts) { team.pool(pass, counts); });
  }
  const Key nucleus = rule.top_p < 1 ? rule.nucleus_mass(mass_from(bound)) : 0;
  const Key least = max(Key{rule.least_mass()}, Key{1});
  const int position = *job.step.position + job.step.num_tokens;
  while (true) {
    Key winner = 0;
    for_each_key([&](Key key) {
      if (key < bound || rule.mass(rank_value(key), best) < least) return;
      winner =
          max(winner, Key{rank_key(rule.perturbed(rank_value(key), best, position, rank_index(key)), rank_index(key))});
    });
    winner = team.reduce(winner, Max{});
    if (winner == 0) return Sample::kNotFinite;  // The penalties overflowed.
    const int token = rank_index(winner);
    bound = rank_key(job.scores[token], token) + 1;
    if (nucleus == 0 || mass_from(bound) < nucleus) return token;
  }
}

__global__ void __launch_bounds__(kThreads) draw_kernel(const __grid_constant__ Sampling job) {
  take_turn();
  const SamplingRule rule = *job.op.rule;
  Team team(job);
  const Key best = team.gather(2, Max{});
  const int token = best == kNotFiniteKey  ? Sample::kNotFinite
                    : rule.temperature > 0 ? draw(job, rule, team, rank_value(best))
                                           : rank_index(best);
  if (blockIdx.x != 0 || threadIdx.x != 0) return;
  *job.op.token = token;
  if (token != Sample::kNotFinite) atomicAdd(&job.op.counts[token], 1);
}

}  // namespace

void enqueue(Queue& queue, const Step& step, const Sample& op) {
  const Sampling job{op, step, queue.scratch<float>(op.vocabulary_size), queue.scratch<Key>(3 * kMaxBlocks),
                     queue.scratch<Meeting>(1)};
  const Grid grid{std::min({ceil_div(op.vocabulary_size, kThreads), kMaxBlocks, queue.device().num_multiprocessors()}),
                  kThreads};
  queue.launch(score_kernel, grid, job);
  queue.launch(draw_kernel, grid, job);
}

}  // namespace basalt::cuda
