// The indexer in three kernels: queries and new block keys, scores on tensor cores, and each token's choice.

#include <algorithm>

#include "backends/cuda/attention/block_keys.cuh"
#include "backends/cuda/kth_key.cuh"
#include "backends/cuda/octet.cuh"
#include "backends/cuda/operations.h"

namespace basalt::cuda {
namespace {

using namespace attention;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kScoreTokens = 16;                // In a block of the scoring kernel.
constexpr size_t kMaxScores = size_t{1} << 25;  // At a time; a longer prompt goes in parts.

struct Indexing {
  SelectBlocks op;
  Step step;
  half* queries;        // [token][head][head_width]
  float* scores;        // [token of the part][max_blocks]
  int32_t* candidates;  // Likewise.
  int max_blocks;
  int first_token;  // Of the part.
  int end_token;

  BASALT_DEVICE int whole_blocks(int token) const { return (*step.position + token + 1) / op.selection.block_size; }
  constexpr int query_row_bytes() const { return op.num_heads * op.head_width * sizeof(half); }
  // In shared memory, where neighbouring tokens start in different banks.
  constexpr int query_stride_bytes() const { return query_row_bytes() | 64; }
};

// The first row of blocks keeps the keys, and each later one prepares a head of the queries.
__global__ void __launch_bounds__(kKeepThreads) prepare_kernel(const __grid_constant__ Indexing job) {
  __shared__ __align__(16) KeyStaging staging;
  take_turn();
  const SelectBlocks& op = job.op;
  if (blockIdx.y == 0) return keep_keys(op, job.step, blockIdx.x * kKeepTokens, staging);
  const int token = blockIdx.x * kKeepTokens + threadIdx.x / kHeadLanes;
  if (token >= job.step.num_tokens) return;
  const size_t first = (static_cast<size_t>(token) * op.num_heads + blockIdx.y - 1) * op.head_width;
  Head<kMaxIndexerWidth>::prepared(op.queries + first, op.query_norm, op.rope, *job.step.position + token,
                                   op.head_width)
      .store(job.queries + first);
}

// While the kernel ahead runs, for the keys that this one's warp will read.
template <int kWidth>
BASALT_DEVICE void prefetch_keys(const Indexing& job) {
  constexpr int kLineHalves = 64;
  const int num_blocks = job.whole_blocks(0);
  if (num_blocks <= job.op.selection.budget) return;
  for (int first = (blockIdx.x * kWarps + warp_index()) * 16; first < num_blocks; first += gridDim.x * kWarps * 16) {
    if (lane_index() * kLineHalves < 16 * kWidth) prefetch_to_l2(block_key(job.op, first) + lane_index() * kLineHalves);
  }
}

// A warp holds 16 keys at a time, and multiplies them by one head of eight tokens at a time.
template <int kWidth>
__global__ void __launch_bounds__(kThreads) score_kernel(const __grid_constant__ Indexing job) {
  const SelectBlocks& op = job.op;
  if (job.step.phase == Phase::kDecode && blockIdx.y == 0) prefetch_keys<kWidth>(job);
  take_turn();
  const int first_token = job.first_token + blockIdx.y * kScoreTokens;
  const int num_tokens = min(kScoreTokens, job.end_token - first_token);
  const int num_blocks = job.whole_blocks(first_token + num_tokens - 1);
  if (num_blocks <= op.selection.budget || blockIdx.x * kWarps * 16 >= num_blocks) return;

  const int row_bytes = job.query_row_bytes();
  const auto* queries = reinterpret_cast<const std::byte*>(job.queries) + static_cast<size_t>(first_token) * row_bytes;
  for (int i = threadIdx.x * 16; i < num_tokens * row_bytes; i += kThreads * 16) {
    copy_16_async(dynamic_shared() + i / row_bytes * job.query_stride_bytes() + i % row_bytes, queries + i);
  }
  commit_copies();

  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  uint4 keys[2][kWidth / 32];
  const auto load_keys = [&](int first) {
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i)
      keys[i % 2][i / 2] = at<uint4>(block_key(op, min(first + g + i % 2 * 8, num_blocks - 1)) + i / 2 * 32 + t * 8);
  };
  int first = (blockIdx.x * kWarps + warp_index()) * 16;
  load_keys(first);
  await_copies<0>();
  __syncthreads();

  while (first < num_blocks) {
    for (int token = 0; token < num_tokens; token += 8) {
      const std::byte* query = dynamic_shared() + min(token + g, num_tokens - 1) * job.query_stride_bytes() + t * 16;
      float scores[4] = {};
#pragma unroll 2
      for (int head = 0; head < op.num_heads; ++head) {
        float dots[4] = {};
#pragma unroll
        for (int i = 0; i < kWidth / 32; ++i) {
          const uint4 b = at<uint4>(query + (head * kWidth + i * 32) * sizeof(half));
          mma_half(dots, fragment(keys[0][i], keys[1][i], false), b.x, b.y);
          mma_half(dots, fragment(keys[0][i], keys[1][i], true), b.z, b.w);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[i] += fmaxf(dots[i], 0);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int own = token + 2 * t + i % 2;
        if (own < num_tokens)
          job.scores[static_cast<size_t>(blockIdx.y * kScoreTokens + own) * job.max_blocks + first + g + i / 2 * 8] =
              scores[i];
      }
    }
    first += gridDim.x * kWarps * 16;
    if (first < num_blocks) load_keys(first);
  }
}

// A score that at least `count` of them reach, and seldom many more: about the count-th among the threads' highest.
// Scores are not negative, so they order as their bits do.
BASALT_DEVICE float least_candidate(const float* scores, int num_scores, int count) {
  constexpr int kLastBit = 17;
  if (num_scores <= 4 * kKthKeyThreads) return 0;
  float highest = 0;
#pragma unroll 4
  for (int first = 4 * threadIdx.x; first + 4 <= num_scores; first += 4 * kKthKeyThreads) {
    const float4 quad = at<float4>(scores + first);
    highest = fmaxf(fmaxf(highest, fmaxf(quad.x, quad.y)), fmaxf(quad.z, quad.w));
  }
  uint32_t bound = 0;
#pragma unroll 1
  for (uint32_t bit = 1U << 30; bit >= 1U << kLastBit; bit >>= 1) {
    if (__syncthreads_count(__float_as_uint(highest) >= (bound | bit)) >= count) bound |= bit;
  }
  return __uint_as_float(bound);
}

// A warp lists the blocks from `begin` to `end` whose scores reach `least`, in order, and returns their number.
BASALT_DEVICE int list_candidates(const float* scores, int begin, int end, float least, int32_t* list) {
  const auto load = [&](int first) { return first < end ? at<float4>(scores + first) : float4{}; };
  const uint32_t lower_lanes = (1U << lane_index()) - 1;
  int count = 0;
  float4 next = load(begin + 4 * lane_index());
#pragma unroll 1
  for (int first = begin + 4 * lane_index(); first - 4 * lane_index() < end; first += 4 * kWarpSize) {
    const float4 quad = next;
    next = load(first + 4 * kWarpSize);
    bool reaches[4];
    int place = count;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reaches[i] = first + i < end && (&quad.x)[i] >= least;
      const uint32_t lanes = __ballot_sync(kAllLanes, reaches[i]);
      place += __popc(lanes & lower_lanes);
      count += __popc(lanes);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (reaches[i]) list[place++] = first + i;
    }
  }
  __syncwarp();
  return count;
}

// A block chooses for one token. A warp has a run of consecutive blocks, so that the choice comes out in rising order.
__global__ void __maxnreg__(32) choose_kernel(const __grid_constant__ Indexing job) {
  take_turn();
  const Selection& selection = job.op.selection;
  const int token = job.first_token + blockIdx.x;
  const int num_blocks = job.whole_blocks(token);
  int32_t* chosen = selection.blocks + static_cast<size_t>(token) * selection.budget;
  if (num_blocks <= selection.budget) {
    for (int block = threadIdx.x; block < num_blocks; block += kKthKeyThreads) chosen[block] = block;
    return;
  }

  const size_t row = static_cast<size_t>(blockIdx.x) * job.max_blocks;
  const float* scores = job.scores + row;
  const int run = round_up(ceil_div(num_blocks, kKthKeyThreads / kWarpSize), 4);
  const int begin = uniform_warp_index() * run;
  int32_t* list = job.candidates + row + begin;
  const int size = list_candidates(scores, begin, min(begin + run, num_blocks),
                                   least_candidate(scores, num_blocks, selection.budget), list);

  // The whole warp calls `visit`. Keys past the end of its list are zero, below any other.
  const auto key_at = [&](int index) { return index < size ? rank_key(scores[list[index]], list[index]) : 0; };
  const uint64_t first_key = key_at(lane_index());
  const auto for_each_key = [&](auto visit) {
    visit(first_key);
#pragma unroll 1
    for (int first = kWarpSize; first < size; first += kWarpSize) visit(key_at(first + lane_index()));
  };

  const uint64_t bound = kth_key(selection.budget, for_each_key, [](int, int2&) {});
  int count = 0;
  for_each_key([&](uint64_t key) { count += key >= bound; });
  chosen += __shfl_sync(kAllLanes, scan_block(count).before, 0);
  for_each_key([&](uint64_t key) {
    const uint32_t lanes = __ballot_sync(kAllLanes, key >= bound);
    if (key >= bound) chosen[__popc(lanes & ((1U << lane_index()) - 1))] = rank_index(key);
    chosen += __popc(lanes);
  });
}

}  // namespace

void enqueue(Queue& queue, const Step& step, const SelectBlocks& op) {
  const bool selects = op.selection.blocks != nullptr;
  const int num_heads = selects ? op.num_heads : 0;
  Indexing job{op, step, queue.scratch<half>(static_cast<size_t>(step.num_tokens) * num_heads * op.head_width)};
  queue.launch(prepare_kernel, {dim3(ceil_div(step.num_tokens, kKeepTokens), 1 + num_heads), kKeepThreads}, job);
  if (!selects) return;

  const int max_blocks = job.max_blocks = op.pages.count * op.blocks_per_page();
  const int part_size = std::min<int>(step.num_tokens, std::max<size_t>(kMaxScores / max_blocks, 1));
  job.scores = queue.scratch<float>(static_cast<size_t>(part_size) * max_blocks);
  job.candidates = queue.scratch<int32_t>(static_cast<size_t>(part_size) * max_blocks);
  const auto score = op.head_width == 128  ? score_kernel<128>
                     : op.head_width == 64 ? score_kernel<64>
                                           : score_kernel<32>;
  for (; job.first_token < step.num_tokens; job.first_token += part_size) {
    const int count = std::min(part_size, step.num_tokens - job.first_token);
    job.end_token = job.first_token + count;
    const int token_blocks = ceil_div(count, kScoreTokens);
    const int key_blocks =
        std::min(ceil_div((count > kScoreTokens ? 16 : 4) * queue.device().num_multiprocessors(), token_blocks),
                 ceil_div(max_blocks, kWarps * 16));
    queue.launch(score,
                 {dim3(key_blocks, token_blocks), kThreads, std::min(count, kScoreTokens) * job.query_stride_bytes()},
                 job);
    queue.launch(choose_kernel, {count, kKthKeyThreads}, job);
  }
}

}  // namespace basalt::cuda
