// The launches of mix.cuh.

#include <algorithm>

#include "backends/cuda/window/kernel.cuh"

namespace basalt::cuda::window {
namespace {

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
  const int num_blocks = ceil_div(num_tasks, tasks_per_block);
  const int num_items = num_streams * ceil_div(mix.up.num_steps(), item_steps(mix.up));
  const int most = tokens_per_launch(queue, num_tokens, RowLayout::of(mix.up).stride, num_items);
  for (int first = 0; first < num_tokens; first += most) {
    const int count = std::min(most, num_tokens - first);
    Mixing job{.tasks_per_block = tasks_per_block,
               .tiles_per_stream = num_tasks,
               .items = Divisor(num_items),
               .streams = Divisor(num_streams),
               .mix = from_token(mix, first)};
    const RowLayout layout = RowLayout::of(mix.up);
    Part part{
        .input = {.forms = {{.layout = layout, .size_bytes = count * layout.stride}}, .num_tokens = Divisor(count)}};
    BlockPlan block(queue);
    job.up = block.operand(mix.up, item_steps(mix.up));
    part.input.forms[0] = block.place(part.input.forms[0]);
    connect(job.up, part.input.forms[0]);
    part.ring = block.ring({num_blocks, tasks_per_block, num_items, count * num_items, count * kTileRows});
    launch(queue, {.job = Job(job), .parts = {part}}, num_blocks, block.size_bytes(), count);
  }
}

}  // namespace basalt::cuda::window
