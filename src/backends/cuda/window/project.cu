// How the blocks share out dense matrices. Where tiles are too few to go round evenly, or the input is long, they form
// clusters.

#include <algorithm>
#include <numeric>

#include "backends/cuda/window/kernel.cuh"

namespace basalt::cuda::window {
namespace {

struct Sharing {
  int spread;
  std::vector<int> clusters;  // Of each target.
  int64_t cost;               // Of the busiest block.
};

// The busiest block's load is as low as it can be. Empty if the targets cannot have this spread.
Sharing share_out(const Queue& queue, int num_tokens, std::span<const Target> targets, int spread) {
  const int num_segments = targets.front().matrix.num_segments();
  const int slice = ceil_div(num_segments, spread);
  const int available = std::min(queue.device().num_clusters(spread), kMaxBlocks / spread);
  Sharing sharing{spread, std::vector<int>(targets.size())};
  bool is_possible = true;
  const auto fits = [&](int64_t load) {
    is_possible = true;
    for (size_t i = 0; i < targets.size(); ++i) {
      const PackedMatrix& matrix = targets[i].matrix;
      const int steps = item_steps(matrix);
      const int items = ceil_div(std::min(slice * kSegmentSteps, matrix.num_steps()), steps);
      const int tiles =
          static_cast<int>(std::clamp<int64_t>(load / (items * item_cost(matrix)), 1, matrix.num_tiles()));
      sharing.clusters[i] = ceil_div(matrix.num_tiles(), tiles);
      sharing.cost = std::max<int64_t>(i == 0 ? 0 : sharing.cost, int64_t{tiles} * items * item_cost(matrix));

      // A cluster keeps all its partial sums at once.
      constexpr int kMaxPartialBytes = 32 << 10;
      const int places = ceil_div(tiles, spread);
      is_possible &= places * ceil_div(matrix.num_steps(), steps) * num_tokens * kPartialBytes <= kMaxPartialBytes;
    }
    return std::reduce(sharing.clusters.begin(), sharing.clusters.end()) <= std::max<int>(available, targets.size());
  };
  int64_t load = 0;
  for (int64_t bit = int64_t{1} << 40; bit > 0; bit /= 2) load += fits(load + bit) ? 0 : bit;
  fits(load + 1);
  is_possible &= ceil_div(num_segments, slice) == spread && available >= std::ssize(targets);
  if (spread > 1 && !is_possible) return {};

  // In the same unit: preparing the input, and sending partial sums.
  constexpr int kPieceCost = 1200;
  constexpr int kClusterCost = 8 << 10;
  sharing.cost += round_up(num_tokens * slice, kMultiplyWarps) * kPieceCost + (spread > 1 ? kClusterCost : 0);
  return sharing;
}

Sharing choose_sharing(const Queue& queue, int num_tokens, std::span<const Target> targets) {
  const int wanted = queue.tuning().spread;
  Sharing best = share_out(queue, num_tokens, targets, 1);
  for (int spread = 2; spread <= (wanted == 0 ? kMaxCluster : wanted); ++spread) {
    Sharing other = share_out(queue, num_tokens, targets, spread);
    if (!other.clusters.empty() && (wanted != 0 || other.cost < best.cost)) best = std::move(other);
  }
  return best;
}

void project_part(Queue& queue, int first_token, int num_tokens, const PlainRows& rows,
                  std::span<const Target> targets) {
  const auto [spread, clusters, cost] = choose_sharing(queue, num_tokens, targets);
  const int num_blocks = std::reduce(clusters.begin(), clusters.end()) * spread;
  Launch plan{.rows = from_token(rows, first_token)};
  std::vector<PackedMatrix> matrices;
  for (const Target& target : targets) matrices.push_back(target.matrix);
  const PreparedInput input = plan_input(queue, plan.rows, num_tokens, matrices, spread);

  int shared_bytes = 0;
  for (size_t i = 0; i < targets.size(); ++i) {
    const PackedMatrix& matrix = targets[i].matrix;
    BlockPlan block(queue);
    Projection& job = plan.job.projections[i];
    job.operand = block.operand(matrix, item_steps(matrix));
    job.output = from_token(targets[i].output, matrix.rows, first_token);
    job.tiles_per_cluster = ceil_div(matrix.num_tiles(), clusters[i]);
    const int num_items = job.operand.items_per_tile.value();
    const int slice_steps = std::min(input.slice_segments.value() * kSegmentSteps, matrix.num_steps());
    job.slice_items = Divisor(ceil_div(slice_steps, job.operand.item_steps));
    job.last_slice_items = Divisor(num_items - (spread - 1) * job.slice_items.value());
    const int outputs_per_task = num_tokens * kTileRows;
    job.writes_fours =
        matrix.rows % 4 == 0 && ceil_div(job.tiles_per_cluster, spread) * outputs_per_task > kFinishThreads;

    Part& part = plan.parts[i];
    part.first_block = std::reduce(clusters.begin(), clusters.begin() + i) * spread;
    std::fill_n(plan.part_of_block + part.first_block, clusters[i] * spread, i);
    part.stream = targets[i].stream;
    part.input = input;
    part.input.forms[0] = block.place(form_for(input, matrix));
    part.input.forms[1] = {};
    part.input.num_forms = 1;
    connect(job.operand, part.input.forms[0]);
    part.ring = block.ring({num_blocks, job.tiles_per_cluster, job.slice_items.value(), num_tokens * num_items,
                            outputs_per_task / (job.writes_fours ? 4 : 1), spread});
    if (spread > 1 && rows.norm.gain != nullptr)
      part.ring.square_bytes = num_tokens * input.num_segments * sizeof(float);
    shared_bytes = std::max(shared_bytes, block.size_bytes());
  }
  launch(queue, plan, num_blocks, shared_bytes, num_tokens);
}

}  // namespace

void project(Queue& queue, int num_tokens, const PlainRows& input, std::span<const Target> targets) {
  if (targets.size() > kMaxParts) {
    project(queue, num_tokens, input, targets.first(kMaxParts));
    return project(queue, num_tokens, input, targets.subspan(kMaxParts));
  }
  int input_bytes = 0;
  int num_partials = 0;
  for (const auto& [matrix, output, stream] : targets) {
    input_bytes = std::max(input_bytes, RowLayout::of(matrix).stride);
    num_partials = std::max(num_partials, ceil_div(matrix.num_steps(), item_steps(matrix)));
  }
  // A slice of the input takes less room, so a window may fit whole only when it is spread.
  const int spread = choose_sharing(queue, num_tokens, targets).spread;
  const bool is_whole = tokens_per_launch(queue, num_tokens, input_bytes / spread, num_partials) == num_tokens;
  const int most = is_whole ? num_tokens : tokens_per_launch(queue, num_tokens, input_bytes, num_partials);
  for (int first = 0; first < num_tokens; first += most)
    project_part(queue, first, std::min(most, num_tokens - first), input, targets);
}

}  // namespace basalt::cuda::window
