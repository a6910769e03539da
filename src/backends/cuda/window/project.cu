// Dense matrices times a window. A task is a tile; each block works on one target.

#include <algorithm>

#include "backends/cuda/window/stream.cuh"

namespace basalt::cuda::window {
namespace {

struct Part {
  int end_cluster;
  int first_cluster;
  int tiles_per_cluster;
  int stream;
  Operand operand;
  Output output;
  InputPlan input;
  RingPlan ring;
};

// The grid is [cluster][block of the cluster].
struct Projection {
  PlainRows rows;
  Divisor segments_per_block;
  Part parts[kMaxTargets];
};

struct ProjectJob {
  const PlainRows& rows;
  const Part& part;
  int first_tile;
  int num_tasks;
  const Divisor& items_per_task;
  int steps_per_block;
  const std::byte* prepared = nullptr;

  BASALT_DEVICE Item item(int task, int index) const {
    const int first_step = blockIdx.x * steps_per_block;
    Item item = Item::of(part.operand, part.operand.matrix.tile(first_tile + task), index, 0, first_step,
                         first_step + steps_per_block);
    item.work.assign(0, 0, part.input.num_tokens.value());
    return item;
  }

  BASALT_DEVICE const Operand& operand(const Work& /*work*/) const { return part.operand; }
  BASALT_DEVICE const std::byte* input(const Work& /*work*/) const { return prepared; }
  BASALT_DEVICE Column column(const Work& /*work*/, int token) const {
    return {token, token * part.operand.num_partials};
  }

  BASALT_DEVICE void finish(int first_task, int count, const float* partials) const {
    if (blockIdx.x != 0) return;
    const Divisor& num_tokens = part.input.num_tokens;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < count * num_tokens.value() * kTileRows; i += blockDim.x) {
      const int column = i / kTileRows;  // Over tasks and tokens.
      const int token = column % num_tokens;
      const int row = (first_tile + first_task + column / num_tokens) * kTileRows + i % kTileRows;
      const float factor = part.input.layout.factor(prepared, token, rows);
      const float y =
          add_partials(partials + column * part.operand.num_partials * kTileRows + i % kTileRows, part.operand) *
          factor;
      if (row < part.operand.matrix.rows) emit(part.output, part.operand.matrix.rows, token, row, y);
      if (row == 0 && rows.factors != nullptr) rows.factors[token * rows.num_streams + part.stream] = factor;
    }
  }
};

template <int kRows>
__global__ void __launch_bounds__(kMaxThreads, 2) project_kernel(const __grid_constant__ Projection projection) {
  int index = 0;
  while (projection.parts[index].end_cluster <= blockIdx.y) ++index;
  const Part& part = projection.parts[index];
  const int first_tile = (blockIdx.y - part.first_cluster) * part.tiles_per_cluster;
  const int num_segments = projection.segments_per_block.value();
  ProjectJob job{projection.rows,
                 part,
                 first_tile,
                 min(part.tiles_per_cluster, part.operand.matrix.num_tiles() - first_tile),
                 part.operand.items_per_tile,
                 num_segments * kSegmentSteps};

  Stream<kRows> stream(part.ring);
  stream.fill(job);
  stage_grid(part.operand);
  const bool clustered = gridDim.x > 1;
  if (clustered) await_cluster();
  // The block that finishes needs the whole row for its norm.
  const bool whole_row = blockIdx.x == 0 && projection.rows.norm.gain != nullptr;
  const Slice slice{part.stream, static_cast<int>(blockIdx.x) * num_segments,
                    whole_row ? part.input.layout.num_segments : projection.segments_per_block};
  job.prepared = acquire_input(part.input, projection.rows, slice, [] {});
  stream.run(job, clustered);
}

// Splitting columns over a cluster pays when there are too few tiles to share out evenly.
int choose_split(const Queue& queue, std::span<const Target> targets) {
  if (!queue.device().modern()) return 1;
  const int num_segments = targets.front().matrix.num_segments();
  int split = queue.tuning().window_split;
  if (split == 0) {
    int num_tiles = 0;
    for (const Target& target : targets) num_tiles += target.matrix.num_tiles();
    const int most = queue.device().num_multiprocessors() / num_tiles;
    split = num_segments < 8 ? 1 : most >= 5 ? 4 : most >= 2 ? 2 : 1;
  }
  while (num_segments % split != 0) split /= 2;
  return split;
}

// The clusters that each target gets: in proportion to its bytes, with the busiest one's load as low as it can be.
std::vector<int> share_out(std::span<const Target> targets, int num_clusters) {
  std::vector<int> shares(targets.size());
  const auto fits = [&](size_t load_bytes) {
    int total = 0;
    for (size_t i = 0; i < targets.size(); ++i) {
      const PackedMatrix& matrix = targets[i].matrix;
      const int tiles_each = std::clamp<size_t>(load_bytes / matrix.tile_bytes, 1, matrix.num_tiles());
      total += shares[i] = ceil_div(matrix.num_tiles(), tiles_each);
    }
    return total <= std::max<int>(num_clusters, targets.size());
  };
  size_t load_bytes = 0;
  for (size_t bit = size_t{1} << 40; bit > 0; bit /= 2) load_bytes += fits(load_bytes + bit) ? 0 : bit;
  fits(load_bytes + 1);
  return shares;
}

void launch(Queue& queue, int first_token, int num_tokens, const PlainRows& input, std::span<const Target> targets) {
  const int split = choose_split(queue, targets);
  const int num_segments = targets.front().matrix.num_segments() / split;
  Projection projection{from_token(input, first_token), Divisor(num_segments)};
  std::vector<PackedMatrix> matrices;
  for (const Target& target : targets) matrices.push_back(target.matrix);
  const PreparedLayout all_forms = PreparedLayout::of(num_tokens, matrices);
  const std::byte* prepared = prepare(queue, projection.rows, all_forms, num_tokens, input.num_streams, split);
  const std::vector<int> shares = share_out(targets, queue.device().num_multiprocessors() / split);

  Grid grid{.blocks = dim3(split, 0), .cluster_size = split};
  for (size_t i = 0; i < targets.size(); ++i) {
    const PackedMatrix& matrix = targets[i].matrix;
    Part& part = projection.parts[i];
    part.first_cluster = grid.blocks.y;
    part.end_cluster = grid.blocks.y += shares[i];
    part.tiles_per_cluster = ceil_div(matrix.num_tiles(), shares[i]);
    part.stream = targets[i].stream;
    part.output = from_token(targets[i].output, matrix.rows, first_token);

    BlockPlan plan(queue);
    part.input = plan.input(prepared != nullptr ? all_forms : PreparedLayout::of(num_tokens, {&matrix, 1}), num_tokens,
                            prepared);
    part.operand = plan.operand(matrix, part.input.layout,
                                plan.item_segments(matrix, part.tiles_per_cluster, num_segments), num_segments);
    part.ring =
        plan.ring(part.tiles_per_cluster, part.operand.items_per_tile.value(), num_tokens * part.operand.num_partials);
    grid.threads = plan.num_threads();
    grid.shared_bytes = std::max(grid.shared_bytes, plan.size_bytes());
  }
  queue.launch(num_tokens <= 4 ? project_kernel<1> : project_kernel<2>, grid, projection);
}

}  // namespace

void project(Queue& queue, int num_tokens, const PlainRows& input, std::span<const Target> targets) {
  const int most = tokens_per_launch(num_tokens, targets.front().matrix.num_segments());
  for (int first = 0; first < num_tokens; first += most)
    launch(queue, first, std::min(most, num_tokens - first), input, targets);
}

}  // namespace basalt::cuda::window
