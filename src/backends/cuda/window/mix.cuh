#pragma once

// The second half of MixStreams for a window. A task is 16 values of the output: a tile of `up` for each stream.

#include "backends/cuda/window/job.cuh"

namespace basalt::cuda::window {

struct Mixing {
  Operand up;
  int tasks_per_block;
  int tiles_per_stream;
  Divisor items;  // Of a task.
  Divisor streams;
  StreamMix mix;

  BASALT_DEVICE int first_tile(const Block& block) const { return block.index * tasks_per_block; }

  BASALT_DEVICE int num_tasks(const Block& block) const {
    return min(tasks_per_block, tiles_per_stream - first_tile(block));
  }
  BASALT_DEVICE Divisor items_per_task(const Block& /*block*/) const { return items; }

  // The streams come in turn, so that the longer items go to different schedulers.
  BASALT_DEVICE Item item(const Block& block, int task, int index) const {
    const int stream = index % streams;
    const int within = index / streams;
    return Item::of(up, up.matrix.tile(stream * tiles_per_stream + first_tile(block) + task), within,
                    {block.num_tokens().value()}, stream * up.items_per_tile.value() + within, items.value());
  }

  // The multiplying warps await the earlier kernels and prepare the input. It is short, so a lane takes one value.
  BASALT_DEVICE void prepare(const Block& block, int warp) const {
    constexpr int kFew = 4;
    const LowRankRows& low = mix.low;
    const Form& form = block.part.input.forms[0];
    const int num_tokens = block.num_tokens().value();
    const int num_streams = opaque(low.num_streams);
    const float mean = opaque(quick_inverse(num_streams));
#pragma unroll 1
    for (int column = warp * kWarpSize + lane_index(); column < up.num_steps * kStepColumns;
         column += kMultiplyThreads) {
      const float* source = low.slices + min(column, low.width - 1);
      const bool exists = opaque(column < low.width) != 0;
      UnitPlace place = form.layout.place_of(dynamic_shared() + form.offset, column);
      compute_now(source);
      await_earlier_kernels();
      // The next token's slices are on their way while one is stored.
      float slices[kFew];
      const auto load_slices = [&] {
#pragma unroll
        for (int c = 0; c < kFew; ++c) slices[c] = c < num_streams ? source[c * low.slice_size] : 0;
      };
      load_slices();
#pragma unroll 1
      for (int token = 0; token < num_tokens; ++token) {
        float sum = slices[0] + slices[1] + slices[2] + slices[3];
#pragma unroll 1
        for (int c = kFew; c < num_streams; ++c) sum += source[c * low.slice_size];
        source += low.width;
        if (token + 1 < num_tokens) load_slices();
        place.store(exists ? quick_silu(sum * mean) : 0);
        place.number += form.layout.stride;
        place.scale += form.layout.stride;
      }
    }
  }

  BASALT_DEVICE void finish(const Block& block, const Round& round) const {
    struct Expected {
      MixDestination<float> destination;
      Partials partials;
    };
    const Divisor& num_tokens = block.num_tokens();
    const int num_partials = opaque(up.items_per_tile.value());
    const auto expect = [&](unsigned i) {
      const int column = i / kTileRows;  // Over tasks and tokens.
      const int within = i % kTileRows;
      return Expected{
          {mix, column % num_tokens, (first_tile(block) + round.task(column / num_tokens)) * kTileRows + within},
          round.partials(0, column * items.value(), within)};
    };
    // The last warp usually has no other outputs.
    if (blockIdx.x == 0 && round.first_task == 0 && finishing_thread() >= kFinishThreads - kWarpSize) {
      for (int i = lane_index(); i < num_tokens.value() * streams.value(); i += kWarpSize) write_stream_weight(mix, i);
    }
    round.for_each(round.num_tasks * num_tokens.value() * kTileRows, expect, [&](const Expected& output) {
      const auto first = [&](int stream) { return output.partials.from(stream * num_partials); };
      if (num_partials <= 2) {
        output.destination.write(mix, [&](int c) { return add_few<float, kTileRows, 2>(0, first(c), num_partials); });
      } else {
        output.destination.write(mix, [&](int c) { return add_in_order<float, kTileRows, 2>(first(c), num_partials); });
      }
    });
  }
};

}  // namespace basalt::cuda::window
