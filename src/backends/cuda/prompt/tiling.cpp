#include "backends/cuda/prompt/tiling.h"

#include <algorithm>
#include <limits>
#include <vector>

namespace basalt::cuda::prompt {
namespace {

int slab_steps(const PackedMatrix& matrix) { return ceil_div(type_info(matrix.type).block_size, kStepColumns); }

// As many whole runs as fit, and at least one.
int stage_steps(const PackedMatrix& matrix, const BlockShape& shape, int size_bytes) {
  const int run_steps = shape.run_steps(slab_steps(matrix), matrix.step_bytes);
  return std::max(1, size_bytes / (run_steps * matrix.step_bytes)) * run_steps;
}

int count_bands(const PackedMatrix& matrix, const BlockShape& shape) {
  return ceil_div(matrix.num_tiles(), shape.warps);
}

bool allows_tall(const Queue& queue, std::span<const Target> targets) {
  return queue.device().has_wgmma() &&
         std::ranges::all_of(targets, [](const Target& target) { return target.matrix.quantized; });
}

const BlockShape& usual_shape(const Queue& queue) { return queue.device().has_wgmma() ? kWide : kPortable; }

struct Tiling {
  BlockShape shape;
  int tokens;
  int split_steps;
};

// About how long a dense product takes, in an H100's cycles. A warp's step takes long however few its tokens, so a
// product of few pieces ends sooner if its steps are split, at the price of another kernel.
int64_t estimate_cycles(const Queue& queue, const Tiling& tiling, int num_tokens, std::span<const Target> targets) {
  const int num_splits = ceil_div(targets.front().matrix.num_steps(), tiling.split_steps);
  int64_t num_pieces = 0;
  int64_t num_results = 0;
  for (const Target& target : targets) {
    num_pieces += int64_t{count_bands(target.matrix, tiling.shape)} * ceil_div(num_tokens, tiling.tokens) * num_splits;
    num_results += int64_t{target.matrix.rows} * num_tokens * num_splits;
  }
  const int groups = tiling.shape.warps / kGroupWarps;
  const int columns = groups * tiling.tokens;
  const int piece = tiling.split_steps * (380 + 60 * groups + columns * 9 / 8) + 6 * columns + 1000;
  return ceil_div(num_pieces, queue.device().num_multiprocessors()) * piece +
         (num_splits > 1 ? 5000 + num_results / 400 : 0);
}

// The splits decide the order of the sums, so the tuning has no say in them.
Tiling choose_tiling(const Queue& queue, int num_tokens, std::span<const Target> targets, bool may_split) {
  const int num_steps = targets.front().matrix.num_steps();
  Tiling best = {};
  int64_t least = std::numeric_limits<int64_t>::max();
  const auto consider = [&](const BlockShape& shape, int split_steps) {
    for (const int tokens : shape.widths) {
      const Tiling tiling = {shape, tokens, split_steps};
      const int64_t cycles = estimate_cycles(queue, tiling, num_tokens, targets);
      if (cycles >= least) continue;
      least = cycles;
      best = tiling;
    }
  };
  for (int splits = 1; splits <= (may_split ? kMaxSplits : 1); ++splits) {
    const int split_steps = round_up(ceil_div(num_steps, splits), kSegmentSteps);
    consider(usual_shape(queue), split_steps);
    if (allows_tall(queue, targets)) consider(kTall, split_steps);
  }

  const Tuning& tuning = queue.tuning();
  if (tuning.prompt_warps != 0)
    best.shape = tuning.prompt_warps == kTall.warps && allows_tall(queue, targets) ? kTall : usual_shape(queue);
  best.tokens = std::min(tuning.prompt_tokens != 0 ? tuning.prompt_tokens : best.tokens, best.shape.max_tokens());
  return best;
}

// Each ring gets two stages, and then the one that reaches fewer steps ahead gets more.
void deepen_rings(Product& product, const BlockShape& shape, int room_bytes) {
  RingPlan& activations = product.activations;
  RingPlan& weights = product.weights;
  activations = {kControlBytes, shape.stage_steps * shape.step_bytes(), 2};
  weights = {0, shape.warps * product.warp_bytes, 2};
  const auto grow = [&](RingPlan& ring) {
    weights.offset = activations.end();
    if (ring.num_stages == kMaxStages || weights.end() + ring.stage_bytes > room_bytes) return false;
    ++ring.num_stages;
    return true;
  };
  const auto activations_are_behind = [&] {
    return (activations.num_stages - 2) * shape.stage_steps < (weights.num_stages - 1) * product.parts[0].stage_steps;
  };
  while ((activations_are_behind() && grow(activations)) || grow(weights) || grow(activations)) {
  }
}

// Two blocks can share their activations if all neighbouring bands have the same. That spares the L2 cache, whose speed
// limits wide tiles.
int choose_cluster(const Queue& queue, const Product& product, const BlockShape& shape) {
  if (!shape.wgmma) return 1;
  for (int i = 1; i < product.num_parts; ++i) {
    const Product::Part& part = product.parts[i];
    if (part.first_band % 2 != 0 && part.target.stream != product.parts[i - 1].target.stream) return 1;
  }
  if (queue.tuning().prompt_cluster != 0) return queue.tuning().prompt_cluster;
  return product.tiles.capacity > 128 && (product.num_bands % 2 == 0 || product.num_bands > 32) ? 2 : 1;
}

void launch(Queue& queue, const HalfRows& input, const TokenTiles& tiles, const Tiling& tiling,
            std::span<const Target> targets, std::span<const HalfResults> halves) {
  const Device& device = queue.device();
  const BlockShape& shape = tiling.shape;
  const int num_steps = targets.front().matrix.num_steps();
  Product product{.input = input,
                  .tiles = tiles,
                  .num_parts = static_cast<int>(targets.size()) / (tiles.has_stand_ins ? 2 : 1),
                  .num_steps = num_steps,
                  .num_splits = ceil_div(num_steps, tiling.split_steps),
                  .split_steps = tiling.split_steps,
                  .bulk = device.modern()};
  int grid_bytes = 0;
  for (const auto& [matrix, output, stream] : targets) {
    product.warp_bytes = std::max(product.warp_bytes, stage_steps(matrix, shape, kWarpStageBytes) * matrix.step_bytes);
    grid_bytes = std::max(grid_bytes, matrix.grid_bytes);
  }
  for (int i = 0; i < std::ssize(targets); ++i) {
    const PackedMatrix& matrix = targets[i].matrix;
    product.parts[i] = {targets[i], halves.empty() ? HalfResults{} : halves[i], product.num_bands,
                        count_bands(matrix, shape), stage_steps(matrix, shape, product.warp_bytes)};
    if (i < product.num_parts) product.num_bands += product.parts[i].num_bands;
  }
  deepen_rings(product, shape, device.shared_bytes_per_block() - grid_bytes);
  const int shared_bytes = product.weights.end() + grid_bytes;
  // One matrix's float weights and another's large codebook may not fit together.
  if (shared_bytes > device.shared_bytes_per_block() && targets.size() > 1) {
    for (size_t i = 0; i < targets.size(); ++i)
      launch(queue, input, tiles, tiling, targets.subspan(i, 1), halves.empty() ? halves : halves.subspan(i, 1));
    return;
  }

  product.cluster = choose_cluster(queue, product, shape);
  const int64_t num_pieces =
      int64_t{round_up(product.num_bands, product.cluster)} * tiles.max_count * product.num_splits;
  const int num_places = device.num_multiprocessors() / product.cluster * product.cluster;
  const Grid grid{static_cast<unsigned>(std::min<int64_t>(num_pieces, num_places)), shape.threads(), shared_bytes,
                  product.cluster};
  queue.launch(shape == kWide ? wide_product() : shape == kTall ? tall_product() : portable_product(), grid, product);
}

}  // namespace

int tile_capacity(const Queue& queue, int group_size) {
  const Tuning& tuning = queue.tuning();
  // Groups vary, and one that just overflows its tile decodes its weights twice.
  const bool tall =
      tuning.prompt_warps == 0 ? group_size * 5 <= kTall.max_tokens() * 4 : tuning.prompt_warps == kTall.warps;
  const int most = (tall && queue.device().has_wgmma() ? kTall : usual_shape(queue)).max_tokens();
  return tuning.prompt_tokens == 0 ? most : std::min(most, tuning.prompt_tokens);
}

void multiply(Queue& queue, const HalfRows& input, TokenTiles tiles, std::span<const Target> targets,
              std::span<const HalfResults> halves) {
  const int num_steps = targets.front().matrix.num_steps();
  if (tiles.list != nullptr) {
    const bool tall = tiles.capacity <= kTall.max_tokens() && queue.tuning().prompt_warps != kWide.warps &&
                      allows_tall(queue, targets);
    launch(queue, input, tiles, {tall ? kTall : usual_shape(queue), tiles.capacity, num_steps}, targets, halves);
    return;
  }

  const Tiling tiling = choose_tiling(queue, tiles.num_tokens, targets, halves.empty());
  tiles.capacity = tiling.tokens;
  tiles.max_count = ceil_div(tiles.num_tokens, tiling.tokens);
  const int num_splits = ceil_div(num_steps, tiling.split_steps);
  if (num_splits == 1) {
    launch(queue, input, tiles, tiling, targets, halves);
    return;
  }

  std::vector<Target> partial(targets.begin(), targets.end());
  for (Target& target : partial)
    target.output = {queue.scratch<float>(static_cast<size_t>(num_splits) * tiles.num_tokens * target.matrix.rows)};
  launch(queue, input, tiles, tiling, partial, {});
  sum_splits(queue, tiles.num_tokens, num_splits, partial, targets);
}

}  // namespace basalt::cuda::prompt
