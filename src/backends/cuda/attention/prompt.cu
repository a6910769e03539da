// A prompt's attention: one kernel prepares the queries and appends to the cache, one or two attend, and one joins the
// splits if there are any.

#include "backends/cuda/attention/prompt.cuh"

#include <algorithm>

namespace basalt::cuda {
namespace attention {
namespace {

constexpr int kThreads = 256;
constexpr int kLeastSpan = 1024;
constexpr int kMaxSplits = 32;
constexpr int kFlashAdvantage = 8;  // Masking so many positions costs as much as gathering one.
constexpr int kMaxMasked = 32768;

// Half a warp takes one query, key or value head of one token.
template <int kWidth>
__global__ void __launch_bounds__(kThreads) prepare_kernel(const __grid_constant__ Prompt job) {
  take_turn();
  const int item = blockIdx.x * (kThreads / kHeadLanes) + threadIdx.x / kHeadLanes;
  if (item < job.num_appended()) return job.append<kWidth>(item, job.op.cache_type);
  const int token = (item - job.num_appended()) / job.op.num_heads;
  const int head = (item - job.num_appended()) % job.op.num_heads;
  if (token >= job.step.num_tokens || job.op.out == nullptr) return;
  job.query_source(item - job.num_appended())
      .template prepared<kWidth>(*job.step.position + token)
      .store(job.query(head / job.group, token * job.group + head % job.group));
}

// A block makes the mask of one token.
__global__ void __launch_bounds__(kThreads) mask_kernel(const __grid_constant__ Prompt job) {
  __shared__ uint32_t mask[kMaxMasked / 32];
  take_turn();
  const int position = *job.step.position + blockIdx.x;
  if (position >= job.end_of_flash) return;
  const int num_words = job.end_of_flash / 32;
  const Visible visible(job.op.selection, blockIdx.x, position);
  for (int i = threadIdx.x; i < num_words; i += kThreads)
    mask[i] = lowest_bits(position + 1 - 32 * i) & ~lowest_bits(visible.tail - 32 * i);
  __syncthreads();
  const int block_size = job.op.selection.block_size;
  for (int i = threadIdx.x * block_size; i < visible.num_selected; i += kThreads * block_size) {
    const int first = visible[i];
    atomicOr(&mask[first / 32], lowest_bits(block_size) << first % 32);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < num_words; i += kThreads)
    job.masks[static_cast<size_t>(blockIdx.x) * num_words + i] = mask[i];
}

template <int kWidth, int kWarps>
struct Shared {
  static constexpr int kTile = kWarps == 1 ? 32 : 64;
  Tile<kWidth, 16 * kWarps> queries;
  Tile<kWidth, kTile> keys;
  Tile<kWidth, kTile> values;
};

// Flash attention on mma.sync. A block is four warps that see a run of positions, or one that gathers a token's list.
template <int kWidth, int kWarps>
__global__ void __launch_bounds__(kWarps* kWarpSize) attend_kernel(const __grid_constant__ Prompt job) {
  constexpr bool kGathers = kWarps == 1;
  constexpr int kTile = Shared<kWidth, kWarps>::kTile;
  auto& shared = at<Shared<kWidth, kWarps>>(dynamic_shared());
  take_turn();

  // Later tokens have more to do, so they start first.
  const RowRange rows = job.run(gridDim.x - 1 - blockIdx.x, 16 * kWarps, kGathers);
  const int last_token = (rows.end - 1) / job.group;
  const int last_position = *job.step.position + last_token;
  if (last_position < job.end_of_flash || blockIdx.z >= job.num_splits()) return;
  const Visible visible(job.op.selection, last_token, last_position);
  const auto [begin, end] = job.share_of(visible.count, kTile);
  const Cache<kWidth> cache(job.op, blockIdx.y, job.op.cache_type);

  const int lane = lane_index();
  const int first_row = rows.first + warp_index() * 16;
  int limits[2];  // How much of the list each of the lane's rows sees.
#pragma unroll
  for (int h = 0; h < 2; ++h)
    limits[h] = visible.count - max(0, last_token - (first_row + lane / 4 + 8 * h) / job.group);

  const auto locate = [&](int first) { return cache.row_of(visible[kGathers ? first + lane : first]); };
  const auto fetch = [&](auto& tile, Part part, int first, unsigned place) {
    if (first < end && kGathers) {
      cache.template fetch<kWarps>(tile, part, end - first,
                                   [&](int row) { return __shfl_sync(kAllLanes, place, row); });
    } else if (first < end) {
      cache.template fetch_run<kWarps>(tile, part, place, end - first);
    }
    commit_copies();
  };
  const auto receive = [&](auto& tile) {
    await_copies<1>();
    cache.template expand<kWarps>(tile);
    __syncthreads();
  };
  if (begin < end) job.fetch_queries<kWarps>(shared.queries, blockIdx.y, rows);
  unsigned place = locate(begin);
  unsigned next_place = locate(begin + kTile);
  fetch(shared.keys, Part::kKey, begin, place);

  Softmax<kWidth> softmax;
  for (int first = begin; first < end; first += kTile) {
    fetch(shared.values, Part::kValue, first, place);
    place = next_place;
    next_place = locate(first + 2 * kTile);
    receive(shared.keys);
    float scores[kTile / 8][4] = {};
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k)
      add_times_transposed(scores, left_operand(shared.queries, warp_index() * 16, k), shared.keys, k);
    __syncthreads();
    fetch(shared.keys, Part::kKey, first + kTile, place);

    if (first + kTile > limits[0]) {
      for_each_sum(scores, [&](float& score, int row, int column) {
        if (first + column >= (row < 8 ? limits[0] : limits[1])) score = -INFINITY;
      });
    }
    softmax.weigh(scores);
    softmax.fade_sums();
    receive(shared.values);
#pragma unroll
    for (int k = 0; k < kTile / 16; ++k) add_times(softmax.sums, left_operand(scores, k), shared.values, k);
    __syncthreads();
  }
  softmax.write(job, blockIdx.y, {first_row, rows.end});
}

// A thread joins four values of a head.
__global__ void __launch_bounds__(kThreads) join_kernel(const __grid_constant__ Job job) {
  take_turn();
  const int start = *job.step.position;
  const int prompt_splits = job.num_splits(start + job.step.num_tokens);
  const bool is_prompt = job.step.phase == Phase::kPrompt;
  if (is_prompt && prompt_splits == 1) return;
  const int num_quads = job.op.head_width / 4;
  const int count = job.step.num_tokens * job.op.num_heads * num_quads;
  for (int item = blockIdx.x * kThreads + threadIdx.x; item < count; item += gridDim.x * kThreads) {
    const int head = item / num_quads;
    const int column = item % num_quads * 4;
    const int token = head / job.op.num_heads;
    const int num_splits =
        is_prompt ? prompt_splits : job.num_splits(Visible(job.op.selection, token, start + token).count);
    const float4 gate = load_gate(job.gate(head, column));
    write_out(job.out(head, column), job.join_splits(head, column, num_splits), gate);
  }
}

template <int kWidth, int kWarps>
void launch_attend(Queue& queue, const Prompt& job) {
  queue.launch(attend_kernel<kWidth, kWarps>,
               {dim3(job.num_runs(16 * kWarps, kWarps == 1), job.op.num_kv_heads, job.max_splits), kWarps * kWarpSize,
                sizeof(Shared<kWidth, kWarps>)},
               job);
}

template <int kWidth>
void attend_prompt(Queue& queue, const Step& step, const Attend& op) {
  Prompt job{{op, step}};
  const size_t num_queries = op.out != nullptr ? step.num_tokens * op.num_heads : 0;
  job.queries = queue.scratch<half>(num_queries * kWidth);
  const size_t num_heads = num_queries + job.num_appended();
  queue.launch(prepare_kernel<kWidth>, {ceil_div(num_heads * kHeadLanes, kThreads), kThreads}, job);
  if (op.out == nullptr) return;

  // A few tokens at a great depth need splits to fill the GPU, a few times over so that the last wave matters little.
  const int capacity = op.pages.capacity();
  const int num_blocks = op.num_kv_heads * job.num_runs(kFlashRows, false);
  job.least_span = kLeastSpan;
  job.max_splits = std::clamp(3 * queue.device().num_multiprocessors() / num_blocks, 1,
                              std::min(kMaxSplits, ceil_div(capacity, kLeastSpan)));
  if (job.max_splits > 1) job.reserve_splits(queue);

  const bool selects = op.selection.blocks != nullptr;
  if (queue.device().has_wgmma()) {
    job.end_of_flash = capacity;
    if (selects) {
      const int num_selected = std::min(op.selection.budget * op.selection.block_size, kMaxMasked);
      job.end_of_flash = std::min({capacity, kMaxMasked, round_up(kFlashAdvantage * num_selected, kPageSize)});
      job.masks = queue.scratch<uint32_t>(static_cast<size_t>(step.num_tokens) * job.end_of_flash / 32);
      queue.launch(mask_kernel, {step.num_tokens, kThreads}, job);
    }
    flash(queue, job);
  }
  if (job.end_of_flash < capacity) (selects ? launch_attend<kWidth, 1> : launch_attend<kWidth, 4>)(queue, job);
  if (job.max_splits > 1) join_splits(queue, job);
}

}  // namespace

void join_splits(Queue& queue, const Job& job) {
  const int num_quads = job.step.num_tokens * job.op.num_heads * job.op.head_width / 4;
  const int num_blocks = std::min(ceil_div(num_quads, kThreads), 4 * queue.device().num_multiprocessors());
  queue.launch(join_kernel, {num_blocks, kThreads}, job);
}

}  // namespace attention

void enqueue(Queue& queue, const Step& step, const Attend& op) {
  if (step.phase == Phase::kDecode && op.out != nullptr) return attend_window(queue, step, op, nullptr);
  attention::with_head_width(op, [&]<int kWidth> { attention::attend_prompt<kWidth>(queue, step, op); });
}

}  // namespace basalt::cuda
