// The second half of MixStreams for a window. A task is 16 values of the output: a tile of `up` for each stream.

#include <algorithm>

#include "backends/cuda/window/stream.cuh"

namespace basalt::cuda::window {
namespace {

struct Mixing {
  StreamMix mix;
  Operand up;
  Divisor items_per_task;
  int tasks_per_block;
  PreparedInput input;
  RingPlan ring;
};

struct MixJob {
  static constexpr bool kGathers = false;
  static constexpr bool kRoutes = false;

  const Mixing& mixing;

  BASALT_DEVICE int first_tile() const { return blockIdx.x * mixing.tasks_per_block; }
  BASALT_DEVICE int tiles_per_stream() const { return mixing.mix.residual.width / kTileRows; }
  BASALT_DEVICE int partials_per_token() const { return mixing.mix.residual.num_streams * mixing.up.num_partials; }

  BASALT_DEVICE Schedule schedule(bool /*whole*/) const {
    return {min(mixing.tasks_per_block, tiles_per_stream() - first_tile()), mixing.items_per_task};
  }

  // The first warp has the least to prepare.
  BASALT_DEVICE void acquire_input() const {
    stage_grid(mixing.up);
    acquire(mixing.input, mixing.mix.low);
    if (blockIdx.x != 0 || warp_index() != 0) return;
    for (int i = lane_index(); i < mixing.input.num_tokens.value() * mixing.mix.residual.num_streams; i += kWarpSize)
      write_stream_weight(mixing.mix, i);
  }

  BASALT_DEVICE Item item(int task, int index) const {
    const Operand& up = mixing.up;
    const int stream = index / up.items_per_tile;
    return Item::of(up, up.matrix.tile(stream * tiles_per_stream() + first_tile() + task), index % up.items_per_tile, 0,
                    mixing.input.num_tokens.value(), stream * up.num_partials, partials_per_token());
  }

  BASALT_DEVICE void finish(const Round& round) const {
    const Divisor& num_tokens = mixing.input.num_tokens;
    const auto expect = [&](unsigned i) {
      const int column = i / kTileRows;  // Over tasks and tokens.
      return MixDestination<float>(mixing.mix, column % num_tokens,
                                   (first_tile() + round.first_task + column / num_tokens) * kTileRows + i % kTileRows);
    };
    round.for_each(round.num_tasks * num_tokens.value() * kTileRows, expect,
                   [&](unsigned i, const MixDestination<float>& destination) {
                     const float* sums =
                         round.partials + i / kTileRows * partials_per_token() * kTileRows + i % kTileRows;
                     destination.write(mixing.mix, [&](int stream) {
                       return add_partials(sums + stream * mixing.up.num_partials * kTileRows, mixing.up);
                     });
                   });
  }
};

template <int kRows>
__global__ void __launch_bounds__(kThreads, 2) mix_kernel(const __grid_constant__ Mixing mixing) {
  if (blockIdx.x * mixing.tasks_per_block * kTileRows >= mixing.mix.residual.width) return stand_by();
  Stream<kRows, MixJob>::run(mixing.ring, {mixing});
}

StreamMix from_token(StreamMix mix, int first) {
  const int num_streams = mix.residual.num_streams;
  mix.residual = window::from_token(mix.residual, first);
  mix.low.slices += first * mix.low.width;
  mix.out += first * mix.residual.width;
  if (mix.inject_slices != nullptr) {
    mix.inject_slices += first * num_streams;
    mix.write_weights += first * num_streams;
  }
  return mix;
}

}  // namespace

void mix(Queue& queue, int num_tokens, const StreamMix& mix) {
  const int num_streams = mix.residual.num_streams;
  const int num_tasks = mix.residual.width / kTileRows;
  const int tasks_per_block = ceil_div(num_tasks, queue.device().num_multiprocessors());
  const int most =
      tokens_per_launch(queue, num_tokens, RowLayout::of(mix.up).stride, num_streams * mix.up.num_segments());
  for (int first = 0; first < num_tokens; first += most) {
    const int count = std::min(most, num_tokens - first);
    BlockPlan plan(queue);
    Mixing mixing{.mix = from_token(mix, first), .tasks_per_block = tasks_per_block};
    mixing.input = prepare(queue, mixing.mix.low, count, 1, {&mix.up, 1});
    mixing.input.forms[0] = plan.place(mixing.input.forms[0]);
    mixing.up = plan.operand(mix.up, mixing.input.forms[0], plan.item_segments(mix.up, tasks_per_block * num_streams));
    mixing.items_per_task = Divisor(num_streams * mixing.up.items_per_tile.value());
    mixing.ring =
        plan.ring(tasks_per_block, mixing.items_per_task.value(), count * num_streams * mixing.up.num_partials);
    const int num_blocks = ceil_div(num_tasks, tasks_per_block);
    mixing.ring.fills_gpu = fills_gpu(queue, num_blocks, mixing.input.forms[0].global != nullptr);
    const Grid grid = grid_of(queue, num_blocks, mixing.ring, plan.size_bytes());
    queue.launch(count <= 4 ? mix_kernel<1> : mix_kernel<2>, grid, mixing);
  }
}

}  // namespace basalt::cuda::window
