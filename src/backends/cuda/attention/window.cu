// A window's attention, in one kernel from the projections to the output.
//
// The list of positions that a token sees is cut into tiles, which are dealt to the blocks in turn. That order depends
// on neither the window nor the depth, so a token always gets the same bits. A block starts with its last tile, which
// it copies before the kernel ahead has ended. It then prepares the queries, and the window's own keys and values, for
// itself. Other blocks append those to the cache.
//
// It reads the position and the cache before it waits. So a kernel that calls `take_turn` must lie between it and the
// one that last wrote them, as Embed does.
//
// On a modern GPU, each split is a cluster of eight blocks, which join their results through shared memory. That is all
// for a short list; for a longer one, the last cluster to finish joins the splits. Elsewhere a split is one block, and
// a second kernel joins them.

#include <algorithm>

#include "backends/cuda/attention/block_keys.cuh"
#include "backends/cuda/attention/window_softmax.cuh"

namespace basalt::cuda {
namespace attention::window {
namespace {

constexpr int kShortContext = 2048;
constexpr int kHeadsAtOnce = kThreads / kHeadLanes;
static_assert(kThreads == kKeepThreads);

// Copies from this block's shared memory to another block's, and counts the bytes at the same barrier there.
BASALT_DEVICE void send(int rank, void* to, const void* from, int size_bytes, Barrier& done) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %4; mapa.shared::cluster.u32 done, %3, %4;"
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [to], [%1], %2, [done];}" ::"r"(
          shared_address(to)),
      "r"(shared_address(from)), "r"(size_bytes), "r"(shared_address(&done)), "r"(rank)
      : "memory");
#endif
}

// The grid is [split][KV head][run of rows][block of the cluster]. The blocks before the first split append.
struct Window : Job {
  int cluster = 1;
  int num_row_runs = 1;
  unsigned* arrivals = nullptr;  // Of the splits, for each block of the first.
  SelectBlocks indexer = {};     // Without heads if there is none.
};

template <int kWidth, int kRowTiles, Type kCacheType>
class Block {
  using Softmax = BlockSoftmax<kWidth, kRowTiles>;

 public:
  BASALT_DEVICE explicit Block(const Window& job)
      : job_(job),
        shared_(at<Shared<kWidth, kRows>>(dynamic_shared())),
        kv_head_(blockIdx.y / job.num_row_runs),
        cache_(job.op, kv_head_, kCacheType),
        rows_(job.run(blockIdx.y % job.num_row_runs, kRows, job.op.selection.blocks != nullptr)),
        last_token_((rows_.end - 1) / job.group),
        start_(*job.step.position),
        visible_(job.op.selection, last_token_, start_ + last_token_) {}

  BASALT_DEVICE void run() {
    const int split = blockIdx.z - 1;
    const int num_splits = job_.num_splits(visible_.count);
    if (split >= num_splits) return;
    if (threadIdx.x == 0) shared_.received.init_for_bytes((kCluster - 1) * message_bytes());
    if (visible_.blocks != nullptr) await_earlier_kernels();
    const int begin = (split * job_.cluster + blockIdx.x) * kTile;
    const int last = begin + max(visible_.count - 1 - begin, 0) / stride() * stride();
    start(last);
    const Softmax softmax = gather(last);
    if (job_.cluster == 1) return store_split(softmax, split);
    join_cluster(softmax, split, num_splits);
    await_cluster();  // The outbox must last until it has been read.
  }

 private:
  static constexpr int kRows = 16 * kRowTiles;
  static constexpr int kTile = kTileSize<kWidth>;
  static constexpr int kOwnPositions = Softmax::kOwnPositions;
  static constexpr int kOwnColumns = Softmax::kOwnColumns;

  // Where one of the warp's positions of a tile is cached. The window's own are not yet.
  using Place = unsigned;
  static constexpr Place kNotCached = ~0U;

  // A head to prepare, and its row in shared memory.
  struct Task {
    Source source;
    int position;
    int row;
    int offset;  // In bytes, of the lane's first quad. Negative if there is nothing to do.
    bool is_query;
  };

  // What the thread writes if its block joins a cluster's results: a quad of one row.
  struct Result {
    int row = threadIdx.x / (kOwnColumns / 4);
    int quad = threadIdx.x % (kOwnColumns / 4);
    unsigned head;
    float4 gate;

    BASALT_DEVICE int column() const { return blockIdx.x * kOwnColumns + 4 * quad; }
  };

  BASALT_DEVICE int stride() const { return job_.max_splits * job_.cluster * kTile; }

  // Rows past the end are not sent.
  BASALT_DEVICE int message_bytes() const {
    const auto& message = shared_.inbox[0];
    return sizeof message.totals + (rows_.end - rows_.first) * sizeof message.sums[0];
  }

  BASALT_DEVICE Place locate(int first) const {
    const int index = first + warp_index() * kOwnPositions + lane_index();
    if (lane_index() >= kOwnPositions || first < 0 || index >= visible_.count) return kNotCached;
    const int position = visible_[index];
    return position < start_ ? cache_.row_of(position) : kNotCached;
  }

  BASALT_DEVICE void fetch(Tile<kWidth, kTile>& tile, Part part, Place place) const {
    cache_.template fetch<kWarps>(tile, part, __popc(__ballot_sync(kAllLanes, place != kNotCached)),
                                  [&](int row) { return __shfl_sync(kAllLanes, place, row); });
  }

  // Fills shared memory for the block's last tile. All that can be worked out before the kernel ahead ends, is.
  BASALT_DEVICE void start(int first) {
    const Place place = locate(first);
    fetch(shared_.keys, Part::kKey, place);
    fetch(shared_.values, Part::kValue, place);
    commit_copies();
    next_place_ = locate(first - stride());
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      const int token = (rows_.first + m * 16 + threadIdx.x / kHeadLanes) / job_.group;
      num_seen_[m] = opaque(visible_.count - max(0, last_token_ - token));
    }
    result_.head = opaque(static_cast<int>(head_of(has_row(result_.row) ? result_.row : 0)));

    const int num_queries = rows_.end - rows_.first;
    if (threadIdx.x == 0) shared_.first_spoiled = kTile;
    const int num_cached = __syncthreads_count(place != kNotCached);
    const int num_tasks = num_queries + 2 * (std::clamp(visible_.count - first, 0, +kTile) - num_cached);
    const auto offset_of = [](auto& tile, int row) -> int {
      return shared_address(&tile.quad(row, Quads<kWidth>::column(0))) - shared_address(dynamic_shared());
    };
    const auto task_at = [&](int index) -> Task {
      if (index < num_queries) {
        const int position = start_ + (rows_.first + index) / job_.group;
        return {job_.query_source(head_of(index)), position, index, offset_of(shared_.queries, index), true};
      }
      if (index >= num_tasks) return {{job_.op.keys}, 0, 0, -1, false};
      const auto part = static_cast<Part>((index - num_queries) % 2);
      const int row = num_cached + (index - num_queries) / 2;
      const int position = visible_[first + row];
      auto& tile = part == Part::kKey ? shared_.keys : shared_.values;
      return {job_.source(part, position - start_, kv_head_), position, row, offset_of(tile, row), false};
    };

    Task task = task_at(threadIdx.x / kHeadLanes);
    HeadMap<kWidth> map(task.source.norm, task.source.rope, task.position);
    await_copies<0>();
    cache_.template expand<kWarps>(shared_.keys);
    cache_.template expand<kWarps>(shared_.values);
    __syncthreads();
    await_earlier_kernels();
    Head<kWidth> values(task.source.raw, task.source.rope);
#pragma unroll 1
    for (int done = kHeadsAtOnce;; done += kHeadsAtOnce) {
      values.prepare(task.source.norm, task.source.rope, map);
      place_head(task, values);
      if (__builtin_expect(done >= num_tasks, 1)) break;
      task = task_at(done + threadIdx.x / kHeadLanes);
      values = {task.source.raw, task.source.rope};
      map = {task.source.norm, task.source.rope, task.position};
    }
    result_.gate = load_gate(job_.gate(result_.head, result_.column()));
  }

  // A weight of zero would not keep NaN from the tokens before it. So such a head becomes zeros, and `weigh` spoils the
  // rows that see it.
  BASALT_DEVICE void place_head(const Task& task, const Head<kWidth>& head) const {
    const auto quad_at = [&](unsigned column) -> uint2& {
      const int panel_bytes = task.is_query ? shared_.queries.kPanelBytes : shared_.keys.kPanelBytes;
      return at<uint2>(dynamic_shared() + task.offset + column / 64 * panel_bytes);
    };
    const half2 zero = as_half2(0);
    half2 zero_if_finite = zero;
    head.for_each_quad([&](unsigned column, const float (&x)[4]) {
      const uint2 halves = task.is_query ? round_to_halves(x) : cache_.as_cached(x);
      if (task.offset >= 0) quad_at(column) = halves;
      zero_if_finite = __hfma2(as_half2(halves.x), zero, __hfma2(as_half2(halves.y), zero, zero_if_finite));
    });
    if (__builtin_expect(task.offset < 0 || task.is_query || __hbeq2(zero_if_finite, zero), 1)) return;
    head.for_each_quad([&](unsigned column, const float (&)[4]) { quad_at(column) = {}; });
    atomicMin(&shared_.first_spoiled, task.row);
  }

  // The next keys arrive while the values are summed, and the next values while the keys are scored.
  BASALT_DEVICE Softmax gather(int last) {
    Softmax softmax(shared_);
#pragma unroll 1
    for (int first = last;; first -= stride()) {
      const bool ends = __builtin_expect(first < stride(), 1);
      __syncthreads();
      softmax.score();
      __syncthreads();
      if (!ends) fetch(shared_.keys, Part::kKey, next_place_);
      commit_copies();
      softmax.weigh(num_seen_, first, first == last ? shared_.first_spoiled : kTile);
      await_copies<1>();
      if (first != last) cache_.template expand<kWarps>(shared_.values);
      __syncthreads();
      if (ends && job_.cluster > 1) arrive_in_cluster();
      softmax.add_values();
      if (ends) return softmax;

      __syncthreads();
      fetch(shared_.values, Part::kValue, next_place_);
      commit_copies();
      next_place_ = locate(first - 2 * stride());
      await_copies<1>();
      cache_.template expand<kWarps>(shared_.keys);
    }
  }

  BASALT_DEVICE bool has_row(int row) const { return rows_.first + row < rows_.end; }
  BASALT_DEVICE size_t head_of(int row) const { return job_.head_of(kv_head_, rows_.first + row); }

  BASALT_DEVICE void store_split(const Softmax& softmax, int split) const {
    softmax.hand_over(
        [&](int row, int column, float4 sum) {
          if (has_row(row)) job_.store_sum(head_of(row), split, warp_index() * kOwnColumns + column, sum);
        },
        [&](int row, float best, float total) {
          if (has_row(row) && threadIdx.x % kHeadLanes == 0) job_.store_total(head_of(row), split, best, total);
        });
  }

  BASALT_DEVICE void join_cluster(const Softmax& softmax, int split, int num_splits) {
    __syncthreads();
    softmax.hand_over(
        [&](int row, int column, float4 sum) {
          shared_.outbox[warp_index()].sums[row][(column / 4 ^ row) % (kOwnColumns / 4)] = sum;
        },
        [&](int row, float best, float total) { shared_.outbox[threadIdx.x % kCluster].totals[row] = {best, total}; });
    fence_bulk_copies();
    await_cluster();
    __syncthreads();
    if (lane_index() == 0 && warp_index() != blockIdx.x)
      send(warp_index(), &shared_.inbox[blockIdx.x], &shared_.outbox[warp_index()], message_bytes(), shared_.received);
    shared_.received.wait(0);
    arrive_in_cluster();
    const int row = result_.row % kRows;
    const size_t head = result_.head;
    const bool joins = has_row(result_.row);
    Gathered all = join(kCluster, [&](int rank) -> Gathered {
      const auto& message = rank == blockIdx.x ? shared_.outbox[rank] : shared_.inbox[rank];
      const float2 total = message.totals[row];
      return {message.sums[row][(result_.quad ^ row) % (kOwnColumns / 4)], total.x, total.y};
    });

    if (__builtin_expect(num_splits > 1, 0)) {
      // Every block of the cluster stores the same totals, since it reads them without waiting for the others.
      if (joins) job_.store_sum(head, split, result_.column(), all.sum);
      if (joins && result_.quad == 0) job_.store_total(head, split, all.best, all.total);
      if (!is_last_to_arrive(job_.arrivals + blockIdx.y * kCluster + blockIdx.x, num_splits)) return;
      all = job_.join_splits(head, result_.column(), joins ? num_splits : 0);
    }
    if (joins) write_out(job_.out(head, result_.column()), all, result_.gate);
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

  Result result_;
  Place next_place_;
  int num_seen_[kRowTiles];
};

// The first blocks keep the indexer's keys, and the rest append to the cache.
template <int kWidth>
BASALT_DEVICE void append(const Window& job, Type cache_type) {
  const int num_blocks = gridDim.x * gridDim.y;
  const int num_keeping = job.indexer.num_heads > 0 ? ceil_div(job.step.num_tokens, kKeepTokens) : 0;
  const int num_pieces = num_keeping + ceil_div(job.num_appended(), kHeadsAtOnce);
#pragma unroll 1
  for (int piece = blockIdx.y * gridDim.x + blockIdx.x; piece < num_pieces; piece += num_blocks) {
    await_earlier_kernels();
    if (piece < num_keeping) {
      keep_keys(job.indexer, job.step, piece * kKeepTokens, at<KeyStaging>(dynamic_shared()));
    } else if (const int item = (piece - num_keeping) * kHeadsAtOnce + threadIdx.x / kHeadLanes;
               item < job.num_appended()) {
      job.append<kWidth>(item, cache_type);
    }
    __syncthreads();
  }
}

// It leaves registers for a product's block, whichever comes first.
template <int kWidth, int kRowTiles, Type kCacheType>
__global__ void __maxnreg__(96) window_kernel(const __grid_constant__ Window job) {
  allow_next_kernel();
  if (blockIdx.z == 0) {
    append<kWidth>(job, kCacheType);
  } else {
    Block<kWidth, kRowTiles, kCacheType>(job).run();
  }
}

template <int kWidth, int kRowTiles>
void launch(Queue& queue, Window job) {
  job.num_row_runs = job.num_runs(16 * kRowTiles, job.op.selection.blocks != nullptr);
  const int num_runs = job.num_row_runs * job.op.num_kv_heads;
  queue.launch(
      job.op.cache_type == Type::kF16 ? window_kernel<kWidth, kRowTiles, Type::kF16>
                                      : window_kernel<kWidth, kRowTiles, Type::kQ8_0>,
      {dim3(job.cluster, num_runs, 1 + job.max_splits), kThreads, sizeof(Shared<kWidth, 16 * kRowTiles>), job.cluster},
      job);
}

}  // namespace
}  // namespace attention::window

void attend_window(Queue& queue, const Step& step, const Attend& op, const SelectBlocks* indexer) {
  using namespace attention;
  using namespace attention::window;
  const Device& device = queue.device();
  Window job{{op, step}};
  if (device.modern() && kMaxWindow * op.num_heads * kCluster <= Device::kNumCounters) job.cluster = kCluster;
  job.arrivals = device.counters();
  if (indexer != nullptr) job.indexer = *indexer;

  with_head_width(op, [&]<int kWidth> {
    // Enough splits for one token to fill the GPU, and to give a block no two tiles of one window's positions.
    job.least_span = job.cluster * kTileSize<kWidth>;
    job.max_splits =
        std::min(std::max(device.num_multiprocessors() / (op.num_kv_heads * job.cluster), ceil_div(2, job.cluster)),
                 ceil_div(job.max_visible(), job.least_span));
    job.reserve_splits(queue);
    // More rows share a read of the cache, but take longer to prepare.
    const bool shares_tiles =
        op.selection.blocks == nullptr && step.num_tokens * job.group > 16 && op.pages.capacity() > kShortContext;
    (shares_tiles ? launch<kWidth, 2> : launch<kWidth, 1>)(queue, job);
  });
  if (job.cluster == 1) join_splits(queue, job);
}

}  // namespace basalt::cuda
