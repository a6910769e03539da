// Dense matrices times a window. A task is a tile; each block works on one target.

#include <algorithm>
#include <numeric>

#include "backends/cuda/window/stream.cuh"

namespace basalt::cuda::window {
namespace {

struct Part {
  int end_block;
  int first_block;
  int tiles_per_block;
  int stream;
  Operand operand;
  Output output;
  PreparedInput input;
  RingPlan ring;
};

struct Projection {
  PlainRows rows;
  int num_blocks;
  Part parts[kMaxTargets];
};

struct ProjectJob {
  static constexpr bool kGathers = false;
  static constexpr bool kRoutes = false;

  const PlainRows& rows;
  const Part& part;

  BASALT_DEVICE int first_tile() const { return (blockIdx.x - part.first_block) * part.tiles_per_block; }

  BASALT_DEVICE Schedule schedule(bool /*whole*/) const {
    return {min(part.tiles_per_block, part.operand.matrix.num_tiles() - first_tile()), part.operand.items_per_tile};
  }

  BASALT_DEVICE void acquire_input() const {
    stage_grid(part.operand);
    acquire(part.input, rows, part.stream);
  }

  BASALT_DEVICE Item item(int task, int index) const {
    return Item::of(part.operand, part.operand.matrix.tile(first_tile() + task), index, 0,
                    part.input.num_tokens.value(), 0, part.operand.num_partials);
  }

  BASALT_DEVICE void finish(const Round& round) const {
    if (part.operand.matrix.rows % 4 == 0) return finish<float4>(round);
    finish<float>(round);
  }

  template <class Value>
  BASALT_DEVICE void finish(const Round& round) const {
    constexpr unsigned kWidth = sizeof(Value) / sizeof(float);
    constexpr unsigned kPerColumn = kTileRows / kWidth;
    struct Expected {
      const float* partials;
      float factor;
      bool exists;
      Destination<Value> destination;
    };
    const Divisor& num_tokens = part.input.num_tokens;
    const int num_rows = part.operand.matrix.rows;
    const auto expect = [&](int i) {
      const int column = i / kPerColumn;  // Over tasks and tokens.
      const int token = column % num_tokens;
      const int row = (first_tile() + round.first_task + column / num_tokens) * kTileRows + i % kPerColumn * kWidth;
      const Destination<Value> destination(part.output, num_rows, token, min(row, num_rows - static_cast<int>(kWidth)));
      const float factor = part.input.factor(token, rows);
      if (row == 0 && rows.factors != nullptr) rows.factors[token * rows.num_streams + part.stream] = factor;
      return Expected{round.partials + column * part.operand.num_partials * kTileRows + i % kPerColumn * kWidth, factor,
                      row < num_rows, destination};
    };
    round.for_each(round.num_tasks * num_tokens.value() * kPerColumn, expect, [&](int, const Expected& output) {
      if (output.exists)
        output.destination.write(scale(output.factor, add_partials<Value>(output.partials, part.operand)));
    });
  }
};

template <int kRows>
__global__ void __launch_bounds__(kThreads, 2) project_kernel(const __grid_constant__ Projection projection) {
  if (blockIdx.x >= projection.num_blocks) return stand_by();
  int index = 0;
  while (projection.parts[index].end_block <= blockIdx.x) ++index;
  const Part& part = projection.parts[index];
  Stream<kRows, ProjectJob>::run(part.ring, {projection.rows, part});
}

// The blocks that each target gets, with the busiest one's load as low as it can be.
std::vector<int> share_out(std::span<const Target> targets, int num_blocks) {
  std::vector<int> shares(targets.size());
  const auto fits = [&](size_t load) {
    int total = 0;
    for (size_t i = 0; i < targets.size(); ++i) {
      // Decoding a narrow format takes longer than reading it.
      constexpr int kLeastStepLoad = 640;
      const PackedMatrix& matrix = targets[i].matrix;
      const size_t tile_load = static_cast<size_t>(matrix.num_steps()) * std::max(matrix.step_bytes, kLeastStepLoad);
      total += shares[i] = ceil_div(matrix.num_tiles(), std::clamp<size_t>(load / tile_load, 1, matrix.num_tiles()));
    }
    return total <= std::max<int>(num_blocks, targets.size());
  };
  size_t load = 0;
  for (size_t bit = size_t{1} << 40; bit > 0; bit /= 2) load += fits(load + bit) ? 0 : bit;
  fits(load + 1);
  return shares;
}

void launch(Queue& queue, int first_token, int num_tokens, const PlainRows& rows, std::span<const Target> targets) {
  Projection projection{from_token(rows, first_token)};
  std::vector<PackedMatrix> matrices;
  for (const Target& target : targets) matrices.push_back(target.matrix);
  const PreparedInput input = prepare(queue, projection.rows, num_tokens, rows.num_streams, matrices);
  const std::vector<int> shares = share_out(targets, queue.device().num_multiprocessors());

  const bool fills = fills_gpu(queue, std::reduce(shares.begin(), shares.end()), input.forms[0].global != nullptr);
  int shared_bytes = 0;
  for (size_t i = 0; i < targets.size(); ++i) {
    const PackedMatrix& matrix = targets[i].matrix;
    Part& part = projection.parts[i];
    part.first_block = projection.num_blocks;
    part.end_block = projection.num_blocks += shares[i];
    part.tiles_per_block = ceil_div(matrix.num_tiles(), shares[i]);
    part.stream = targets[i].stream;
    part.output = from_token(targets[i].output, matrix.rows, first_token);

    BlockPlan plan(queue);
    part.input = input;
    part.input.forms[0] = plan.place(form_for(input, matrix));
    part.input.forms[1] = {};
    const bool halved = matrix.type == Type::kF32 && part.tiles_per_block == 1;
    const Form& form = part.input.forms[0];
    part.operand = halved ? plan.halved_operand(matrix, form)
                          : plan.operand(matrix, form, plan.item_segments(matrix, part.tiles_per_block));
    part.ring =
        plan.ring(part.tiles_per_block, part.operand.items_per_tile.value(), num_tokens * part.operand.num_partials);
    part.ring.fills_gpu = fills;
    shared_bytes = std::max(shared_bytes, plan.size_bytes());
  }
  const Grid grid = grid_of(queue, projection.num_blocks, projection.parts[0].ring, shared_bytes);
  queue.launch(num_tokens <= 4 ? project_kernel<1> : project_kernel<2>, grid, projection);
}

}  // namespace

void project(Queue& queue, int num_tokens, const PlainRows& input, std::span<const Target> targets) {
  int input_bytes = 0;
  for (const Target& target : targets) input_bytes = std::max(input_bytes, RowLayout::of(target.matrix).stride);
  const int most = tokens_per_launch(queue, num_tokens, input_bytes, 2 * targets.front().matrix.num_segments());
  for (int first = 0; first < num_tokens; first += most)
    launch(queue, first, std::min(most, num_tokens - first), input, targets);
}

}  // namespace basalt::cuda::window
