// The indexer in three kernels: queries and new block keys, scores on tensor cores, and each token's choice.
// Block keys are [block][head_width].

#include <algorithm>

#include "backends/cuda/heads.cuh"
#include "backends/cuda/kth_key.cuh"
#include "backends/cuda/octet.cuh"
#include "backends/cuda/operations.h"

namespace basalt::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kScoreTokens = 16;                // In a block of the scoring kernel.
constexpr size_t kMaxScores = size_t{1} << 26;  // At a time; a longer prompt goes in parts.

struct Indexing {
  SelectBlocks op;
  Step step;
  half* queries;  // [token][head][head_width]
  float* scores;  // [token of the part][max_blocks]
  int max_blocks;
  int first_token;  // Of the part.
  int end_token;

  BASALT_DEVICE half* block_key(int block) const {
    return reinterpret_cast<half*>(op.block_keys) +
           op.pages.page_of(block * op.selection.block_size) * op.numbers_per_page() +
           block % op.blocks_per_page() * op.head_width;
  }
  BASALT_DEVICE int whole_blocks(int token) const { return (*step.position + token + 1) / op.selection.block_size; }
  constexpr int query_row_bytes() const { return op.num_heads * op.head_width * sizeof(half); }
  // In shared memory, where neighbouring tokens start in different banks.
  constexpr int query_stride_bytes() const { return query_row_bytes() | 64; }
};

// A warp takes one query head of a token, or the key of the block that the token ends.
__global__ void __launch_bounds__(kThreads) prepare_kernel(const __grid_constant__ Indexing job) {
  __shared__ float staging[kWarps][kMaxHeadWidth];
  take_turn();
  const SelectBlocks& op = job.op;
  const int width = op.head_width;
  const int block_size = op.selection.block_size;
  const int token = blockIdx.x;
  const int position = *job.step.position + token;
  const int head = blockIdx.y * kWarps + warp_index();
  if (head < op.num_heads && op.selection.blocks != nullptr) {
    const size_t first = (static_cast<size_t>(token) * op.num_heads + head) * width;
    write_head([&](int i) { return op.queries[first + i]; }, width, op.query_norm, op.rope, position,
               staging[warp_index()], job.queries + first);
  } else if (head == op.num_heads && (position + 1) % block_size == 0) {
    const auto mean = [&](int i) {
      float sum = 0;
#pragma unroll 4
      for (int member = 0; member < block_size; ++member) {
        const int source = token + 1 - block_size + member;
        sum += *(source < 0 ? op.recent_keys + (position - token + source) % SelectBlocks::kRecentKeys * width + i
                            : op.keys + static_cast<size_t>(source) * width + i);
      }
      return __fdividef(sum, block_size);
    };
    write_head(mean, width, op.key_norm, op.rope, position + 1 - block_size, staging[warp_index()],
               job.block_key(position / block_size));
  }
}

// A warp holds 16 keys at a time, and multiplies them by one head of eight tokens at a time.
template <int kWidth>
__global__ void __launch_bounds__(kThreads) score_kernel(const __grid_constant__ Indexing job) {
  take_turn();
  const SelectBlocks& op = job.op;
  const int first_token = job.first_token + blockIdx.y * kScoreTokens;
  const int num_tokens = min(kScoreTokens, job.end_token - first_token);
  const int num_blocks = job.whole_blocks(first_token + num_tokens - 1);
  if (op.selection.blocks == nullptr || num_blocks <= op.selection.budget || blockIdx.x * kWarps * 16 >= num_blocks) return;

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
      keys[i % 2][i / 2] = at<uint4>(job.block_key(min(first + g + i % 2 * 8, num_blocks - 1)) + i / 2 * 32 + t * 8);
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

// A block chooses for one token. It also keeps the token's raw key if the step leaves its block open.
__global__ void __maxnreg__(32) choose_kernel(const __grid_constant__ Indexing job) {
  take_turn();
  const SelectBlocks& op = job.op;
  const Selection& selection = op.selection;
  const int token = job.first_token + blockIdx.x;
  const int position = *job.step.position + token;
  if (job.step.num_tokens - token <= SelectBlocks::kRecentKeys && threadIdx.x < op.head_width) {
    op.recent_keys[position % SelectBlocks::kRecentKeys * op.head_width + threadIdx.x] =
        op.keys[static_cast<size_t>(token) * op.head_width + threadIdx.x];
  }
  if (selection.blocks == nullptr) return;

  const int num_blocks = job.whole_blocks(token);
  int32_t* chosen = selection.blocks + static_cast<size_t>(token) * selection.budget;
  if (num_blocks <= selection.budget) {
    for (int block = threadIdx.x; block < num_blocks; block += kKthKeyThreads) chosen[block] = block;
    return;
  }

  // A thread has a run of consecutive blocks, so that the choice comes out in rising order.
  const float* scores = job.scores + static_cast<size_t>(blockIdx.x) * job.max_blocks;
  const int run = round_up(ceil_div(num_blocks, kKthKeyThreads), 4);
  const auto for_each_key = [&](auto visit) {
    const int end = min((static_cast<int>(threadIdx.x) + 1) * run, num_blocks);
#pragma unroll 2
    for (int first = threadIdx.x * run; first < end; first += 4) {
      const float4 four = at<float4>(scores + first);
      const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < end) visit(rank_key(values[i], first + i));
      }
    }
  };
  const uint64_t bound = kth_key(selection.budget, for_each_key, [](int, int2&) {});
  int count = 0;
  for_each_key([&](uint64_t key) { count += key >= bound; });
  chosen += scan_block(count).before;
  if (count == 0) return;
  for_each_key([&](uint64_t key) {
    if (key >= bound) *chosen++ = rank_index(key);
  });
}

}  // namespace

void enqueue(Queue& queue, const Step& step, const SelectBlocks& op) {
  const int max_blocks = op.pages.capacity() / op.selection.block_size;
  const int part_size = std::min<int>(step.num_tokens, std::max<size_t>(kMaxScores / max_blocks, 1));
  Indexing job{op, step, queue.scratch<half>(static_cast<size_t>(step.num_tokens) * op.num_heads * op.head_width),
               queue.scratch<float>(static_cast<size_t>(part_size) * max_blocks), max_blocks};
  queue.launch(prepare_kernel, {dim3(step.num_tokens, ceil_div(op.num_heads + 1, kWarps)), kThreads}, job);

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
