// Attention in three kernels: one prepares queries and appends to the cache, one attends, and one joins the results of
// the ranges that the positions were split into.
//
// The rows of the products are the query heads that share a KV head. A dense prompt packs many tokens' heads into a
// block of four warps. In a window, or with a selection, each token has positions of its own, and a block is one warp.
// A page is [KV head][position][key, value][head_width].

#include <algorithm>

#include "backends/cuda/fragments.cuh"
#include "backends/cuda/heads.cuh"
#include "backends/cuda/operations.h"
#include "backends/cuda/rows.cuh"
#include "base/fail.h"

namespace basalt::cuda {
namespace {

constexpr int kPrepareWarps = 4;
constexpr int kJoinThreads = 512;
constexpr int kMaxSplits = 128;

struct Attention {
  Attend op;
  Step step;
  int group;  // Query heads for each KV head.
  int num_splits;
  half* queries;   // [KV head][token][group][head_width]
  float* sums;     // With splits: [token][head][split][head_width], not yet divided.
  float2* totals;  // [token][head][split]: the best score, and the sum of the weights relative to it.

  BASALT_DEVICE half* cached(int kv_head, int position) const {
    return reinterpret_cast<half*>(op.cache) + op.pages.page_of(position) * op.numbers_per_page() +
           (kv_head * kPageSize + position % kPageSize) * 2 * op.head_width;
  }

  BASALT_DEVICE half* query(int kv_head, int row) const {
    return queries + (static_cast<size_t>(kv_head) * step.num_tokens * group + row) * op.head_width;
  }

  // `head` counts through the tokens.
  BASALT_DEVICE void write_pair(size_t head, int index, float2 o) const {
    if (op.gated) {
      const float2 gate = at<float2>(op.queries + (2 * head + 1) * op.head_width + index);
      o = {o.x * quick_sigmoid(gate.x), o.y * quick_sigmoid(gate.y)};
    }
    at<float2>(op.out + head * op.head_width + index) = o;
  }
};

// A warp takes one query, key or value head of one token.
__global__ void __launch_bounds__(kPrepareWarps* kWarpSize) prepare_kernel(const __grid_constant__ Attention job) {
  __shared__ float staging[kPrepareWarps][kMaxHeadWidth];
  const Attend& op = job.op;
  if (blockIdx.x == 0 && threadIdx.x * 32 < op.head_width) {
    if (op.query_norm.gain != nullptr) prefetch_to_l2(op.query_norm.gain + threadIdx.x * 32);
    if (op.key_norm.gain != nullptr) prefetch_to_l2(op.key_norm.gain + threadIdx.x * 32);
  }
  take_turn();
  const size_t token = blockIdx.x;
  const int position = *job.step.position + blockIdx.x;
  const int head = blockIdx.y * kPrepareWarps + warp_index();
  const int kv_head = (head - op.num_heads) / 2;
  if (kv_head >= op.num_kv_heads) return;

  const bool is_query = head < op.num_heads;
  if (is_query && op.out == nullptr) return;
  const bool is_value = !is_query && (head - op.num_heads) % 2 == 1;
  const float* source = is_query
                            ? op.queries + (token * op.num_heads + head) * (op.gated ? 2 : 1) * op.head_width
                            : (is_value ? op.values : op.keys) + (token * op.num_kv_heads + kv_head) * op.head_width;
  half* out = is_query ? job.query(head / job.group, blockIdx.x * job.group + head % job.group)
                       : job.cached(kv_head, position) + (is_value ? op.head_width : 0);
  write_head([&](int i) { return source[i]; }, op.head_width,
             is_query   ? op.query_norm
             : is_value ? Norm{}
                        : op.key_norm,
             is_value ? Rope{} : op.rope, position, staging[warp_index()], out);
}

// The positions that a token sees, as a list.
struct Visible {
  const int32_t* blocks = nullptr;
  int block_shift = 0;
  int num_selected = 0;  // Positions in whole blocks.
  int tail = 0;          // The position that follows them in the list.
  int count;

  BASALT_DEVICE Visible(const Selection& selection, int token, int position) : count(position + 1) {
    if (selection.blocks == nullptr) return;
    block_shift = __ffs(selection.block_size) - 1;
    if (count >> block_shift <= selection.budget) return;
    blocks = selection.blocks + static_cast<size_t>(token) * selection.budget;
    num_selected = selection.budget << block_shift;
    tail = count >> block_shift << block_shift;
    count += num_selected - tail;
  }

  // Entries past the end repeat the last, so that nothing unwritten is read.
  BASALT_DEVICE int operator[](int index) const {
    index = min(index, count - 1);
    if (index >= num_selected) return tail + index - num_selected;
    return blocks[index >> block_shift] << block_shift | (index & ((1 << block_shift) - 1));
  }
};

// Rows of fp16 in shared memory, their 16-byte chunks permuted by xor with row % 8.
template <int kWidth, int kRows>
struct HeadRows {
  static constexpr int kChunks = kWidth / 8;
  uint4 chunks[kRows][kChunks];

  BASALT_DEVICE const uint4* chunk(int row, int index) const { return &chunks[row][index ^ row % 8]; }

  template <int kThreads, class Source>
  BASALT_DEVICE void fetch(Source source_of_row) {
#pragma unroll 8
    for (int i = 0; i < kRows * kChunks; i += kThreads) {
      const int row = (i + threadIdx.x) / kChunks;
      const int index = threadIdx.x % kChunks;
      copy_16_async(&chunks[row][index ^ row % 8], source_of_row(row) + index * 8);
    }
  }
};

template <int kWidth, int kWarps>
struct AttentionShared {
  static constexpr int kTile = kWarps == 1 ? 32 : 64;  // Positions at a time.
  HeadRows<kWidth, 16 * kWarps> queries;
  HeadRows<kWidth, kTile> keys;
  HeadRows<kWidth, kTile> values;
};

template <int kWidth, int kWarps>
__global__ void __launch_bounds__(kWarps* kWarpSize) attend_kernel(const __grid_constant__ Attention job) {
  using Shared = AttentionShared<kWidth, kWarps>;
  constexpr int kTile = Shared::kTile;
  constexpr int kThreads = kWarps * kWarpSize;
  auto& shared = at<Shared>(dynamic_shared());
  take_turn();

  // Later tokens have more to do, so they start first.
  const int block = gridDim.x - 1 - blockIdx.x;
  const int kv_head = blockIdx.y;
  const int split = blockIdx.z;
  const int blocks_per_token = ceil_div(job.group, 16);
  const int first_row =
      kWarps == 1 ? block / blocks_per_token * job.group + block % blocks_per_token * 16 : block * 16 * kWarps;
  const int end_row =
      min(first_row + 16 * kWarps, (kWarps == 1 ? block / blocks_per_token + 1 : job.step.num_tokens) * job.group);
  const int last_token = (end_row - 1) / job.group;
  const Visible visible(job.op.selection, last_token, *job.step.position + last_token);
  const int span = round_up(ceil_div(visible.count, job.num_splits), kTile);
  const int begin = split * span;
  const int end = min(begin + span, visible.count);

  const int lane = lane_index();
  int rows[2];
  int limits[2];  // How much of the list each of the lane's rows sees.
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    rows[h] = first_row + warp_index() * 16 + lane / 4 + 8 * h;
    limits[h] = visible.count - max(0, last_token - rows[h] / job.group);
  }

  const auto fetch = [&](auto& to, int first, int lanes_position, int offset) {
    to.template fetch<kThreads>([&](int row) {
      return job.cached(kv_head,
                        kWarps == 1 ? __shfl_sync(kAllLanes, lanes_position, row) : min(first + row, end - 1)) +
             offset;
    });
  };
  int position = 0;
  if (begin < end) {
    shared.queries.template fetch<kThreads>(
        [&](int row) { return job.query(kv_head, min(first_row + row, end_row - 1)); });
    if (kWarps == 1) position = visible[begin + lane];
    fetch(shared.keys, begin, position, 0);
    commit_copies();
  }

  const float scale = rsqrtf(kWidth) * Exponential::kLog2E;
  float sums[kWidth / 8][4] = {};
  float best[2] = {-1e30F, -1e30F};
  float total[2] = {};
  for (int first = begin; first < end; first += kTile) {
    fetch(shared.values, first, position, kWidth);
    commit_copies();
    if (kWarps == 1) position = visible[first + kTile + lane];
    await_copies<1>();
    __syncthreads();

    float scores[kTile / 8][4] = {};
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k)
      add_times_transposed(scores, left_operand(shared.queries, warp_index() * 16, k), shared.keys, k);
    __syncthreads();
    if (first + kTile < end) fetch(shared.keys, first + kTile, position, 0);
    commit_copies();

    float shrink[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float new_best = best[h];
#pragma unroll
      for (int i = 0; i < kTile / 4; ++i) {
        float& score = scores[i / 2][2 * h + i % 2];
        score = first + i / 2 * 8 + lane % 4 * 2 + i % 2 < limits[h] ? score * scale : -INFINITY;
        new_best = fmaxf(new_best, score);
      }
      new_best = reduce_lanes<4>(new_best, Max{});
      shrink[h] = quick_exp2(best[h] - new_best);
      best[h] = new_best;
      total[h] *= shrink[h];
#pragma unroll
      for (int i = 0; i < kTile / 4; ++i) {
        float& score = scores[i / 2][2 * h + i % 2];
        score = quick_exp2(score - new_best);
        total[h] += score;
      }
    }
    if (__any_sync(kAllLanes, shrink[0] != 1 || shrink[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) sums[i / 4][i % 4] *= shrink[i % 4 / 2];
    }

    await_copies<1>();
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kTile / 16; ++k) add_times(sums, left_operand(scores, k), shared.values, k);
    __syncthreads();
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    total[h] = reduce_lanes<4>(total[h], Sum{});
    if (rows[h] >= end_row) continue;
    const size_t head =
        static_cast<size_t>(rows[h] / job.group) * job.op.num_heads + kv_head * job.group + rows[h] % job.group;
    if (job.num_splits == 1) {
      const float share = __fdividef(1, total[h]);
#pragma unroll
      for (int n = 0; n < kWidth / 8; ++n)
        job.write_pair(head, n * 8 + lane % 4 * 2, {sums[n][2 * h] * share, sums[n][2 * h + 1] * share});
      continue;
    }
    const size_t part = head * job.num_splits + split;
    if (lane % 4 == 0) job.totals[part] = {best[h], total[h]};
    if (total[h] == 0) continue;
#pragma unroll
    for (int n = 0; n < kWidth / 8; ++n)
      at<float2>(job.sums + part * kWidth + n * 8 + lane % 4 * 2) = {sums[n][2 * h], sums[n][2 * h + 1]};
  }
}

// A block joins one head of one token. Its threads form teams, which take the splits in turn.
template <int kWidth>
__global__ void __launch_bounds__(kJoinThreads, 2) join_kernel(const __grid_constant__ Attention job) {
  constexpr int kTeams = kJoinThreads / (kWidth / 4);
  constexpr int kPerLane = kMaxSplits / kWarpSize;
  __shared__ float shares[kMaxSplits];
  __shared__ float4 of_team[kTeams][kWidth / 4];
  take_turn();
  const size_t first_part = static_cast<size_t>(blockIdx.x) * job.num_splits;

  if (warp_index() == 0) {
    float2 totals[kPerLane];
    float best = -INFINITY;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int split = i * kWarpSize + lane_index();
      totals[i] = split < job.num_splits ? job.totals[first_part + split] : float2{-INFINITY, 0};
      best = fmaxf(best, totals[i].x);
    }
    best = reduce_lanes(best, Max{});
    float total = 0;
#pragma unroll
    for (const float2 part : totals) total = fmaf(part.y, quick_exp2(part.x - best), total);
    total = reduce_lanes(total, Sum{});
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      shares[i * kWarpSize + lane_index()] = totals[i].y == 0 ? 0 : __fdividef(quick_exp2(totals[i].x - best), total);
  }
  __syncthreads();

  const int team = threadIdx.x / (kWidth / 4);
  const int index = threadIdx.x % (kWidth / 4);
  constexpr int kAhead = kMaxSplits / kTeams < 8 ? kMaxSplits / kTeams : 8;
  float4 sum = {};
  for (int first = team; first < job.num_splits; first += kAhead * kTeams) {
    float4 parts[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int split = first + i * kTeams;
      parts[i] = shares[split] == 0 ? float4{} : at<float4>(job.sums + (first_part + split) * kWidth + 4 * index);
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) sum = scale_add(shares[first + i * kTeams], parts[i], sum);
  }
  of_team[team][index] = sum;
  __syncthreads();

  if (threadIdx.x >= kWidth / 2) return;
  float2 o = {};
#pragma unroll
  for (const auto& sums : of_team) {
    const float2 part = (&at<float2>(sums))[threadIdx.x];
    o = {o.x + part.x, o.y + part.y};
  }
  job.write_pair(blockIdx.x, 2 * threadIdx.x, o);
}

template <int kWidth, int kWarps>
void launch(Queue& queue, const Step& step, const Attend& op) {
  using Shared = AttentionShared<kWidth, kWarps>;
  const int group = op.num_heads / op.num_kv_heads;
  const auto num_blocks = [&](int num_tokens) {
    return kWarps == 1 ? num_tokens * ceil_div(group, 16) : ceil_div(num_tokens * group, 16 * kWarps);
  };

  // Enough splits to fill the GPU. A window's are those of one token, since they decide the order of the sums.
  const int wanted_blocks = queue.device().num_multiprocessors() * (kWarps == 1 ? 4 : 2);
  const int unsplit_blocks = op.num_kv_heads * num_blocks(step.phase == Phase::kDecode ? 1 : step.num_tokens);
  const Selection& selection = op.selection;
  const int max_visible = selection.blocks == nullptr
                              ? op.pages.capacity()
                              : std::min(op.pages.capacity(), (selection.budget + 1) * selection.block_size);
  const int num_splits =
      std::clamp(wanted_blocks / unsplit_blocks, 1, std::min(kMaxSplits, ceil_div(max_visible, Shared::kTile)));

  const size_t num_heads = static_cast<size_t>(step.num_tokens) * op.num_heads;
  const size_t num_parts = num_splits == 1 ? 0 : num_heads * num_splits;
  const Attention job{op,
                      step,
                      group,
                      num_splits,
                      queue.scratch<half>(num_heads * kWidth),
                      queue.scratch<float>(num_parts * kWidth),
                      queue.scratch<float2>(num_parts)};
  queue.launch(
      prepare_kernel,
      {dim3(step.num_tokens, ceil_div(op.num_heads + 2 * op.num_kv_heads, kPrepareWarps)), kPrepareWarps * kWarpSize},
      job);
  if (op.out == nullptr) return;
  queue.launch(attend_kernel<kWidth, kWarps>,
               {dim3(num_blocks(step.num_tokens), op.num_kv_heads, num_splits), kWarps * kWarpSize, sizeof(Shared)},
               job);
  if (num_splits > 1) queue.launch(join_kernel<kWidth>, {num_heads, kJoinThreads}, job);
}

template <int kWidth>
void launch(Queue& queue, const Step& step, const Attend& op) {
  const bool per_token = step.phase == Phase::kDecode || op.selection.blocks != nullptr;
  (per_token ? launch<kWidth, 1> : launch<kWidth, 4>)(queue, step, op);
}

}  // namespace

void enqueue(Queue& queue, const Step& step, const Attend& op) {
  if (op.cache_type != Type::kF16) fail("the GPU caches keys and values in F16 alone");
  if (op.head_width == 256) return launch<256>(queue, step, op);
  if (op.head_width == 128) return launch<128>(queue, step, op);
  launch<64>(queue, step, op);
}

}  // namespace basalt::cuda
