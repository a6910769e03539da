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
  InputPlan input;
  RingPlan ring;
};

struct MixJob {
  const Mixing& mixing;
  int first_tile;
  int num_tasks;
  const Divisor& items_per_task;
  const std::byte* prepared = nullptr;

  BASALT_DEVICE Item item(int task, int index) const {
    const Operand& up = mixing.up;
    const int stream = index / up.items_per_tile;
    const std::byte* tile = up.matrix.tile(stream * (mixing.mix.residual.width / kTileRows) + first_tile + task);
    Item item = Item::of(up, tile, index % up.items_per_tile, stream * up.num_partials);
    item.work.assign(0, 0, mixing.input.num_tokens.value());
    return item;
  }

  BASALT_DEVICE int partials_per_token() const { return mixing.mix.residual.num_streams * mixing.up.num_partials; }
  BASALT_DEVICE const Operand& operand(const Work& /*work*/) const { return mixing.up; }
  BASALT_DEVICE const std::byte* input(const Work& /*work*/) const { return prepared; }
  BASALT_DEVICE Column column(const Work& /*work*/, int token) const { return {token, token * partials_per_token()}; }

  BASALT_DEVICE void finish(int first_task, int count, const float* partials) const {
    const Divisor& num_tokens = mixing.input.num_tokens;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < count * num_tokens.value() * kTileRows; i += blockDim.x) {
      const int column = i / kTileRows;  // Over tasks and tokens.
      const float* sums = partials + column * partials_per_token() * kTileRows + i % kTileRows;
      const int row = (first_tile + first_task + column / num_tokens) * kTileRows + i % kTileRows;
      emit_mixed(mixing.mix, column % num_tokens, row, [&](int stream) {
        return add_partials(sums + stream * mixing.up.num_partials * kTileRows, mixing.up);
      });
    }
  }
};

template <int kRows>
__global__ void __launch_bounds__(kMaxThreads, 2) mix_kernel(const __grid_constant__ Mixing mixing) {
  const int first_tile = blockIdx.x * mixing.tasks_per_block;
  const int num_tasks = min(mixing.tasks_per_block, mixing.mix.residual.width / kTileRows - first_tile);
  MixJob job{mixing, first_tile, num_tasks, mixing.items_per_task};

  Stream<kRows> stream(mixing.ring);
  stream.fill(job);
  stage_grid(mixing.up);
  job.prepared = acquire_input(mixing.input, mixing.mix.low, {0, 0, mixing.input.layout.num_segments}, [] {});
  stream.run(job);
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
  const int num_segments = mix.up.num_segments();
  const int num_tasks = mix.residual.width / kTileRows;
  const int tasks_per_block = ceil_div(num_tasks, queue.device().num_multiprocessors());
  const int most = tokens_per_launch(num_tokens, num_streams * num_segments);
  for (int first = 0; first < num_tokens; first += most) {
    const int count = std::min(most, num_tokens - first);
    BlockPlan plan(queue);
    Mixing mixing{.mix = from_token(mix, first), .tasks_per_block = tasks_per_block};
    const PreparedLayout layout = PreparedLayout::of(count, {&mix.up, 1});
    mixing.input = plan.input(layout, count, prepare(queue, mixing.mix.low, layout, count, 1));
    mixing.up = plan.operand(mix.up, layout, plan.item_segments(mix.up, tasks_per_block * num_streams, num_segments),
                             num_segments);
    mixing.items_per_task = Divisor(num_streams * mixing.up.items_per_tile.value());
    mixing.ring =
        plan.ring(tasks_per_block, mixing.items_per_task.value(), count * num_streams * mixing.up.num_partials);
    const Grid grid{ceil_div(num_tasks, tasks_per_block), plan.num_threads(), plan.size_bytes()};
    queue.launch(count <= 4 ? mix_kernel<1> : mix_kernel<2>, grid, mixing);
  }
}

}  // namespace basalt::cuda::window
