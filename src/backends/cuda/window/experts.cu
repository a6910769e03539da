// The expert layer for a window: the two kernels of gate_up.cu and down.cu, on as many tokens at a time as fit.

#include "backends/cuda/window/groups.cuh"

namespace basalt::cuda::window {
namespace {

ExpertLayer from_token(ExpertLayer layer, int first) {
  layer.input = window::from_token(layer.input, first);
  layer.output = window::from_token(layer.output, (layer.experts ? layer.experts : layer.shared).down.rows, first);
  if (layer.logits != nullptr) layer.logits += first * layer.num_experts;
  if (layer.shared_gate != nullptr) layer.shared_gate += first;
  layer.routes.experts += first * layer.routes.per_token;
  layer.routes.weights += first * layer.routes.per_token;
  return layer;
}

}  // namespace

void feed_forward(Queue& queue, int num_tokens, const ExpertLayer& layer) {
  const int per_token = layer.routes.per_token;
  const RowLayout routed = RowLayout::of(layer.experts.down);
  const RowLayout shared = RowLayout::of(layer.shared.down);
  int input_bytes[2] = {};
  for (const PackedMatrix& matrix : {layer.experts.gate, layer.experts.up, layer.shared.gate, layer.shared.up}) {
    if (matrix.data != nullptr) input_bytes[matrix.quantized ? 0 : 1] = RowLayout::of(matrix).stride;
  }
  const int most =
      std::min(tokens_per_launch(queue, num_tokens, input_bytes[0] + input_bytes[1],
                                 4 * ceil_div(layer.input.width, kSegmentSize)),
               tokens_per_launch(queue, num_tokens, per_token * routed.stride + shared.stride,
                                 per_token * layer.experts.down.num_segments() + layer.shared.down.num_segments()));

  for (int first = 0; first < num_tokens; first += most) {
    const int count = std::min(most, num_tokens - first);
    const auto form = [&](const RowLayout& layout, int num_rows) {
      return Form{.layout = layout,
                  .global = queue.scratch<std::byte>(num_rows * layout.stride),
                  .size_bytes = num_rows * layout.stride};
    };
    const Hidden hidden{{form(routed, count * per_token), form(shared, count)},
                        std::min(count * per_token, layer.num_experts)};
    launch_gate_up(queue, count, from_token(layer, first), hidden);
    launch_down(queue, count, from_token(layer, first), hidden);
  }
}

}  // namespace basalt::cuda::window
