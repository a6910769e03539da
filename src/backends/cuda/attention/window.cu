// A window's attention, in one kernel from the projections to the output.
//
// The list of positions that a token sees is cut into tiles, which are dealt to the blocks in turn. That order depends
// on neither the window nor the depth, so a token always gets the same bits. A block copies its first tile before the
// kernel ahead has ended. It prepares the queries, and the window's own keys and values, for itself.
//
// On a modern GPU, each split is a cluster of eight blocks, which join their results through shared memory. That is all
// for a short list; for a longer one, the last cluster to finish joins the splits. Elsewhere a split is one block, and
// a second kernel joins them.

#include <algorithm>

#include "backends/cuda/attention/block_keys.cuh"
#include "backends/cuda/attention/job.cuh"
#include "backends/cuda/fragments.cuh"

namespace basalt::cuda {
namespace attention {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kCluster = kWarps;  // Warp i has the columns that block i joins.
constexpr int kHeadsAtOnce = kThreads / kHeadLanes;
static_assert(kThreads == kKeepThreads && kMaxWindow <= kCluster * kKeepTokens);

template <int kWidth>
constexpr int kTileSize = kWidth == 256 ? 64 : 128;

// The grid is [split][KV head][run of rows][block of the cluster]. With an indexer, one more split keeps its keys.
struct Window : Job {
  int cluster = 1;
  int num_row_runs = 1;
  int splits_at_once = 1;
  unsigned* arrivals = nullptr;  // Of the splits, for each block of the first.
  SelectBlocks indexer = {};
};

template <int kWidth, int kRows>
struct Shared {
  static constexpr int kTile = kTileSize<kWidth>;

  // What the cluster's blocks send takes the place of what the last tile no longer needs.
  union {
    Tile<kWidth, kTile> keys;
    float4 received_sums[kCluster][kRows][kWidth / kCluster / 4];
  };
  Tile<kWidth, kTile> values;
  Tile<kWidth, kRows> queries;
  Tile<kTile, kRows> weights;
  union {
    float scores[kRows][kTile + 8];
    float2 received_totals[kCluster][kRows];
  };
  float gains[2][kWidth];  // Of queries and keys.
  float frequencies[kWidth / 2];
  float fades[kRows];
  Barrier received;
};

template <int kWidth, int kRowTiles>
class Block {
 public:
  BASALT_DEVICE explicit Block(const Window& job)
      : job_(job),
        shared_(at<Shared<kWidth, kRows>>(dynamic_shared())),
        kv_head_(blockIdx.y / job.num_row_runs),
        cache_(job.op, kv_head_),
        rows_(job.run(blockIdx.y % job.num_row_runs, kRows, job.op.selection.blocks != nullptr)),
        last_token_((rows_.end - 1) / job.group),
        start_(*job.step.position),
        visible_(job.op.selection, last_token_, start_ + last_token_) {}

  BASALT_DEVICE void run() {
    const int num_splits = job_.num_splits(visible_.count);
    if (blockIdx.z >= num_splits) return;
    stage_constants();
    if (visible_.blocks != nullptr) take_turn();
    int parity = 0;
#pragma unroll 1
    for (int split = blockIdx.z; split < num_splits; split += job_.splits_at_once, parity ^= 1) {
      gather(split);
      if (job_.cluster == 1) {
        store_split(split);
      } else {
        join_cluster(split, num_splits, parity);
      }
      __syncthreads();
    }
  }

 private:
  static constexpr int kRows = 16 * kRowTiles;
  static constexpr int kTile = kTileSize<kWidth>;
  static constexpr int kOwnPositions = kTile / kWarps;  // A warp fetches and scores so many,
  static constexpr int kOwnColumns = kWidth / kWarps;   // and sums so many columns of the values.

  // Where one of the warp's positions of a tile is cached. The window's own are not yet.
  struct Place {
    unsigned row;
    bool is_cached;
  };

  // A head to prepare, and where it goes.
  struct Task {
    enum class To : uint8_t { kNowhere, kQueries, kTile, kCache };

    To to = To::kNowhere;
    Part part = Part::kKey;
    int row = 0;
    int token = 0;
    const float* raw;
  };

  BASALT_DEVICE void stage_constants() {
    const Attend& op = job_.op;
    const int i = threadIdx.x;
    if (i < kWidth && op.query_norm.gain != nullptr) copy_4_async(&shared_.gains[0][i], op.query_norm.gain + i);
    if (i < kWidth && op.key_norm.gain != nullptr) copy_4_async(&shared_.gains[1][i], op.key_norm.gain + i);
    if (i < op.rope.num_pairs) copy_4_async(&shared_.frequencies[i], op.rope.frequencies + i);
    if (i == 0) shared_.received.init_for_cluster();
  }

  BASALT_DEVICE Place locate(int first) const {
    const int index = first + warp_index() * kOwnPositions + lane_index();
    if (lane_index() >= kOwnPositions || index >= visible_.count) return {};
    const int position = visible_[index];
    return {cache_.row_of(position), position < start_};
  }

  BASALT_DEVICE void fetch(Tile<kWidth, kTile>& tile, Part part, Place place) const {
    cache_.template fetch<kWarps>(tile, part, __popc(__ballot_sync(kAllLanes, place.is_cached)),
                                  [&](int row) { return __shfl_sync(kAllLanes, place.row, row); });
  }

  // The next keys arrive while the values are summed, and the next values while the keys are scored.
  BASALT_DEVICE void gather(int split) {
    const int begin = (split * job_.cluster + blockIdx.x) * kTile;
    const int stride = job_.max_splits * job_.cluster * kTile;
    Place place = locate(begin);
    fetch(shared_.keys, Part::kKey, place);
    fetch(shared_.values, Part::kValue, place);
    commit_copies();
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      best_[m] = kNoScore;
      total_[m] = 0;
#pragma unroll
      for (auto& sums : sums_[m]) at<float4>(sums) = {};
    }

#pragma unroll 1
    for (int first = begin;; first += stride) {
      const bool is_last = first + stride >= visible_.count;
      const bool prepares = first == begin || first + kTile + last_token_ >= visible_.count;
      const bool was_cached = place.is_cached;
      place = locate(first + stride);
      prepares ? await_copies<0>() : await_copies<1>();
      cache_.template expand<kWarps>(shared_.keys);
      if (prepares) cache_.template expand<kWarps>(shared_.values);
      const int num_cached = __syncthreads_count(was_cached);
      if (prepares) prepare_heads(first, num_cached, first == begin && split == blockIdx.z);

      score();
      __syncthreads();
      if (!is_last) fetch(shared_.keys, Part::kKey, place);
      commit_copies();
      weigh(first);
      await_copies<1>();
      if (!prepares) cache_.template expand<kWarps>(shared_.values);
      __syncthreads();
      if (is_last && job_.cluster > 1) arrive_in_cluster();
      add_values();
      if (is_last) return;
      __syncthreads();
      fetch(shared_.values, Part::kValue, place);
      commit_copies();
    }
  }

  // The tile's positions that the window brings, and at the start the queries. The block with the least else to do also
  // appends the tokens whose rows begin in its run.
  BASALT_DEVICE void prepare_heads(int first, int num_cached, bool starts) {
    const int first_appended = ceil_div(rows_.first, job_.group);
    const bool appends = starts && blockIdx.z == 0 && blockIdx.x == job_.cluster - 1;
    const int end_queries = starts ? rows_.end - rows_.first : 0;
    const int end_new = end_queries + 2 * (std::clamp(visible_.count - first, 0, +kTile) - num_cached);
    const int end = end_new + (appends ? 2 * (last_token_ + 1 - first_appended) : 0);
    const auto task_at = [&](int index) -> Task {
      using To = typename Task::To;
      if (index >= end) return {.raw = job_.op.keys};
      if (index < end_queries) {
        const int row = rows_.first + index;
        return {To::kQueries, Part::kKey, index, row / job_.group, job_.raw_query(job_.head_of(kv_head_, row))};
      }
      const auto part = static_cast<Part>((index - end_queries) % 2);
      const int row = num_cached + (index - end_queries) / 2;
      const int token = index < end_new ? visible_[first + row] - start_ : first_appended + (index - end_new) / 2;
      if (index < end_new) return {To::kTile, part, row, token, job_.raw(part, token, kv_head_)};
      return {To::kCache, part, static_cast<int>(cache_.row_of(start_ + token)), token,
              job_.raw(part, token, kv_head_)};
    };

    int index = threadIdx.x / kHeadLanes;
    Task next_task = task_at(index);
    take_turn();
    Head<kWidth> next_head(next_task.raw);
#pragma unroll 1
    while (index < end) {
      const Task task = next_task;
      Head<kWidth> head = next_head;
      index += kHeadsAtOnce;
      if (index < end) {
        next_task = task_at(index);
        next_head = Head<kWidth>(next_task.raw);
      }
      finish(task, head);
    }
    __syncthreads();
  }

  BASALT_DEVICE void finish(const Task& task, Head<kWidth>& head) {
    const bool is_query = task.to == Task::To::kQueries;
    Norm norm = is_query ? job_.op.query_norm : job_.op.key_norm;
    if (norm.gain != nullptr) norm.gain = shared_.gains[is_query ? 0 : 1];
    Rope rope = job_.op.rope;
    rope.frequencies = shared_.frequencies;
    if (task.part == Part::kKey) head.prepare(norm, rope, start_ + task.token);

    if (task.to == Task::To::kCache) return cache_.store(head, task.part, task.row);
    auto& tile = task.part == Part::kKey ? shared_.keys : shared_.values;
    head.for_each_quad([&](int column, float (&x)[4]) {
      if (is_query) {
        shared_.queries.quad(task.row, column) = round_to_halves(x);
      } else {
        tile.quad(task.row, column) = cache_.as_cached(x);
      }
    });
  }

  BASALT_DEVICE void score() {
    constexpr int kTiles = kOwnPositions / 8;
    const int lane = lane_index();
    const int first = warp_index() * kOwnPositions;
    float dots[kRowTiles][kTiles][2][4] = {};  // Two chains of sums halve the wait.
#pragma unroll
    for (int k = 0; k < kWidth / 32; ++k) {
      uint4 keys[kTiles];
#pragma unroll
      for (int n = 0; n < kTiles; ++n)
        keys[n] = load_matrices(shared_.keys.chunk(first + n * 8 + lane % 8, 4 * k + lane / 8));
      for_each_left_operand(shared_.queries, k, [&](int m, uint4 even, uint4 odd) {
#pragma unroll
        for (int n = 0; n < kTiles; ++n) {
          mma_half(dots[m][n][0], even, keys[n].x, keys[n].y);
          mma_half(dots[m][n][1], odd, keys[n].z, keys[n].w);
        }
      });
    }
#pragma unroll
    for (int i = 0; i < kRowTiles * kTiles * 2; ++i) {
      const auto& [even, odd] = dots[i / 2 / kTiles][i / 2 % kTiles];
      const int h = i % 2 * 2;
      at<float2>(&shared_.scores[i / 2 / kTiles * 16 + h * 4 + lane / 4][first + i / 2 % kTiles * 8 + lane % 4 * 2]) = {
          even[h] + odd[h], even[h + 1] + odd[h + 1]};
    }
  }

  // Half a warp turns a row's scores into weights.
  BASALT_DEVICE void weigh(int first) {
    constexpr int kQuads = kTile / (4 * kHeadLanes);
    const auto column = [](int quad) { return 4 * (quad * kHeadLanes + static_cast<int>(threadIdx.x % kHeadLanes)); };
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      const int row = m * 16 + threadIdx.x / kHeadLanes;
      const int num_seen = visible_.count - max(0, last_token_ - (rows_.first + row) / job_.group) - first;
      alignas(16) float scores[kQuads][4];
      float best = best_[m];
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) {
        if (i % 4 == 0) at<float4>(scores[i / 4]) = at<float4>(&shared_.scores[row][column(i / 4)]);
        float& score = scores[i / 4][i % 4];
        score = column(i / 4) + i % 4 < num_seen ? score * kScoreScale<kWidth> : -INFINITY;
        best = fmaxf(best, score);
      }
      best = reduce_lanes<kHeadLanes>(best, Max{});
      const float fade = quick_exp2(best_[m] - best);
      shared_.fades[row] = fade;
      best_[m] = best;
      total_[m] *= fade;
#pragma unroll
      for (int q = 0; q < kQuads; ++q) {
#pragma unroll
        for (float& score : scores[q]) total_[m] += score = quick_exp2(score - best);
        shared_.weights.quad(row, column(q)) = round_to_halves(scores[q]);
      }
    }
  }

  BASALT_DEVICE void add_values() {
    constexpr int kTiles = kOwnColumns / 8;
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m)
      for_each_sum(sums_[m], [&](float& sum, int row, int /*column*/) { sum *= shared_.fades[m * 16 + row]; });
#pragma unroll
    for (int k = 0; k < kTile / 32; ++k) {
      uint4 values[kTiles];
#pragma unroll
      for (int n = 0; n < kTiles; ++n)
        values[n] = load_matrices_transposed(shared_.values.chunk(32 * k + lane_index(), warp_index() * kTiles + n));
      for_each_left_operand(shared_.weights, k, [&](int m, uint4 even, uint4 odd) {
#pragma unroll
        for (int n = 0; n < kTiles; ++n) mma_half(sums_[m][n], even, values[n].x, values[n].y);
#pragma unroll
        for (int n = 0; n < kTiles; ++n) mma_half(sums_[m][n], odd, values[n].z, values[n].w);
      });
    }
  }

  // Inner values 32k to 32k + 31 of each 16 rows.
  template <class Rows, class Visit>
  BASALT_DEVICE static void for_each_left_operand(const Rows& rows, int k, Visit visit) {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m)
      visit(m, left_operand(rows, m * 16, 2 * k), left_operand(rows, m * 16, 2 * k + 1));
  }

  // Calls `on_sum(row, column of the warp's, sum)` and, in all the row's lanes, `on_total(row, best, total)`.
  template <class OnSum, class OnTotal>
  BASALT_DEVICE void hand_over(OnSum on_sum, OnTotal on_total) const {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
#pragma unroll
      for (int n = 0; n < kOwnColumns / 8; ++n)
        on_sum(m * 16 + quad_row(), n * 8 + quad_column(), trade_for_quad(sums_[m][n]));
      on_total(m * 16 + threadIdx.x / kHeadLanes, best_[m], reduce_lanes<kHeadLanes>(total_[m], Sum{}));
    }
  }

  BASALT_DEVICE bool has_row(int row) const { return rows_.first + row < rows_.end; }
  BASALT_DEVICE size_t head_of(int row) const { return job_.head_of(kv_head_, rows_.first + row); }

  BASALT_DEVICE void store_split(int split) const {
    hand_over(
        [&](int row, int column, float4 sum) {
          if (has_row(row)) job_.store_sum(head_of(row), split, warp_index() * kOwnColumns + column, sum);
        },
        [&](int row, float best, float total) {
          if (has_row(row) && threadIdx.x % kHeadLanes == 0) job_.store_total(head_of(row), split, best, total);
        });
  }

  BASALT_DEVICE void join_cluster(int split, int num_splits, int parity) {
    const int row = threadIdx.x / (kOwnColumns / 4);
    const int quad = threadIdx.x % (kOwnColumns / 4);
    const int column = blockIdx.x * kOwnColumns + 4 * quad;
    const bool joins = has_row(row);
    const size_t head = head_of(joins ? row : 0);
    const float4 gate = job_.load_gate(head, column);

    Barrier& received = shared_.received;
    if (threadIdx.x == 0) received.expect_bytes(sizeof shared_.received_sums + sizeof shared_.received_totals);
    await_cluster();
    hand_over(
        [&](int to_row, int to_column, float4 sum) {
          received.send(warp_index(), &shared_.received_sums[blockIdx.x][to_row][to_column / 4], sum);
        },
        [&](int to_row, float best, float total) {
          const int rank = threadIdx.x % kHeadLanes;
          if (rank < kCluster) received.send(rank, &shared_.received_totals[blockIdx.x][to_row], float2{best, total});
        });
    received.wait(parity);
    Gathered all = join(joins ? kCluster : 0, [&](int rank) -> Gathered {
      const float2 total = shared_.received_totals[rank][row];
      return {shared_.received_sums[rank][row][quad], total.x, total.y};
    });

    if (num_splits > 1) {
      // Every block of the cluster stores the same totals, since it reads them without waiting for the others.
      if (joins) job_.store_sum(head, split, column, all.sum);
      if (joins && quad == 0) job_.store_total(head, split, all.best, all.total);
      if (!is_last_to_arrive(job_.arrivals + blockIdx.y * kCluster + blockIdx.x, num_splits)) return;
      all = job_.join_splits(head, column, joins ? num_splits : 0);
    }
    if (joins) job_.write_out(head, column, all, gate);
  }

  // If so, the block sees what the others wrote before, and the counter is zero again.
  BASALT_DEVICE static bool is_last_to_arrive(unsigned* counter, unsigned count) {
    __syncthreads();
    return __syncthreads_or(threadIdx.x == 0 && count_arrival(counter, count) == count - 1) != 0;
  }

  const Window& job_;
  Shared<kWidth, kRows>& shared_;
  int kv_head_;
  Cache<kWidth> cache_;
  RowRange rows_;
  int last_token_;
  int start_;  // The window's first position.
  Visible visible_;

  alignas(16) float sums_[kRowTiles][kOwnColumns / 8][4];
  float best_[kRowTiles];  // Of the row that the thread weighs.
  float total_[kRowTiles];
};

template <int kWidth, int kRowTiles>
__global__ void __launch_bounds__(kThreads, 2) window_kernel(const __grid_constant__ Window job) {
  if (blockIdx.z < job.splits_at_once) return Block<kWidth, kRowTiles>(job).run();
  const int first_token = blockIdx.x * kKeepTokens;
  if (blockIdx.y != 0 || first_token >= job.step.num_tokens) return;
  take_turn();
  keep_keys(job.indexer, job.step, first_token, at<KeyStaging>(dynamic_shared()));
}

template <int kWidth, int kRowTiles>
void launch(Queue& queue, Window job, bool keeps_keys) {
  job.num_row_runs = job.num_runs(16 * kRowTiles, job.op.selection.blocks != nullptr);
  const int num_runs = job.num_row_runs * job.op.num_kv_heads;
  const int num_places = 2 * queue.device().num_multiprocessors();
  const int num_rounds = ceil_div(job.max_splits, std::max(num_places / (num_runs * job.cluster), 1));
  job.splits_at_once = ceil_div(job.max_splits, num_rounds);
  queue.launch(window_kernel<kWidth, kRowTiles>,
               {dim3(job.cluster, num_runs, job.splits_at_once + (keeps_keys ? 1 : 0)), kThreads,
                sizeof(Shared<kWidth, 16 * kRowTiles>), job.cluster},
               job);
}

}  // namespace
}  // namespace attention

void attend_window(Queue& queue, const Step& step, const Attend& op, const SelectBlocks* indexer) {
  using namespace attention;
  const Device& device = queue.device();
  Window job{{op, step}};
  if (device.modern() && kMaxWindow * op.num_heads * kCluster <= Device::kNumCounters) job.cluster = kCluster;
  job.arrivals = device.counters();
  const bool keeps_keys = indexer != nullptr && job.cluster > 1;
  if (keeps_keys) {
    job.indexer = *indexer;
  } else if (indexer != nullptr) {
    enqueue(queue, step, *indexer);
  }

  with_head_width(op, [&]<int kWidth> {
    // Enough splits for one token to fill the GPU.
    job.least_span = job.cluster * kTileSize<kWidth>;
    job.max_splits = std::clamp(device.num_multiprocessors() / (op.num_kv_heads * job.cluster), 1,
                                ceil_div(job.max_visible(), job.least_span));
    job.reserve_splits(queue);
    const bool shares_tiles = op.selection.blocks == nullptr && step.num_tokens * job.group > 16;
    (shares_tiles ? launch<kWidth, 2> : launch<kWidth, 1>)(queue, job, keeps_keys);
  });
  if (job.cluster == 1) join_splits(queue, job);
}

}  // namespace basalt::cuda
