// The operations that have a version for windows and one for prompts, and runs of operations.

#include <vector>

#include "backends/cuda/operations.h"
#include "backends/cuda/products.h"

namespace basalt::cuda {
namespace {

PackedMlp pack_view(const Device& device, const Mlp& mlp) {
  if (!mlp) return {};
  return {PackedMatrix::of(device, *mlp.gate), PackedMatrix::of(device, *mlp.up), PackedMatrix::of(device, *mlp.down)};
}

ExpertLayer layer_of(const Device& device, const FeedForward& op) {
  ExpertLayer layer;
  layer.experts = pack_view(device, op.experts);
  layer.shared = pack_view(device, op.shared);
  layer.input = {.values = op.input.values,
                 .width = (op.experts ? layer.experts : layer.shared).gate.columns,
                 .norm = op.input.norm};
  if (op.experts) {
    layer.num_experts = static_cast<int>(op.experts.gate->source.count);
    layer.routes = op.routes;
  }
  layer.shared_gate = op.shared_gate;
  layer.output = op.output;
  return layer;
}

void project(Queue& queue, const Step& step, const PlainRows& input, std::span<const Target> targets) {
  (step.phase == Phase::kDecode ? window::project : prompt::project)(queue, step.num_tokens, input, targets);
}

// A window's expert kernels do their own routing.
bool enqueue_fused(Queue& queue, const Step& step, const Operation& first, const Operation& second) {
  const auto* route = std::get_if<Route>(&first);
  const auto* op = std::get_if<FeedForward>(&second);
  if (step.phase != Phase::kDecode || route == nullptr || op == nullptr || !op->experts) return false;
  ExpertLayer layer = layer_of(queue.device(), *op);
  if (layer.routes.experts != route->routes.experts || layer.num_experts != route->num_experts) return false;
  layer.logits = route->logits;
  window::feed_forward(queue, step.num_tokens, layer);
  return true;
}

bool enqueue_fused_attention(Queue& queue, const Step& step, const Operation& first, const Operation& second) {
  const auto* indexer = std::get_if<SelectBlocks>(&first);
  const auto* op = std::get_if<Attend>(&second);
  if (step.phase != Phase::kDecode || indexer == nullptr || op == nullptr) return false;
  if (indexer->selection.blocks != nullptr || op->out == nullptr) return false;
  attend_window(queue, step, *op, indexer);
  return true;
}

}  // namespace

void enqueue(Queue& queue, const Step& step, const Project& op) {
  std::vector<Target> targets;
  targets.reserve(op.targets.size());
  for (const auto& [matrix, output] : op.targets)
    targets.push_back({PackedMatrix::of(queue.device(), *matrix), output});
  project(queue, step, {.values = op.input.values, .width = targets.front().matrix.columns, .norm = op.input.norm},
          targets);
}

void enqueue(Queue& queue, const Step& step, const FeedForward& op) {
  (step.phase == Phase::kDecode ? window::feed_forward : prompt::feed_forward)(queue, step.num_tokens,
                                                                               layer_of(queue.device(), op));
}

// `down` and `inject` have few rows and many columns, so each stream's columns are a product of their own. That gives
// the GPU enough pieces, each of which needs one stream's norm alone.
void enqueue(Queue& queue, const Step& step, const MixStreams& op) {
  const size_t num_tokens = step.num_tokens;
  std::vector<Target> targets;
  const auto add_slices = [&](const Matrix& matrix) {
    const PackedMatrix whole = PackedMatrix::of(queue.device(), matrix);
    auto* slices = queue.scratch<float>(op.num_streams * num_tokens * whole.rows);
    for (int c = 0; c < op.num_streams; ++c) {
      targets.push_back({whole.slice(c, op.num_streams), {slices + c * num_tokens * whole.rows}, c});
    }
    return slices;
  };

  StreamMix mix;
  mix.up = PackedMatrix::of(queue.device(), *op.up);
  mix.residual = {op.residual, mix.up.rows / op.num_streams, op.num_streams, op.norm,
                  queue.scratch<float>(num_tokens * op.num_streams)};
  mix.low = {add_slices(*op.down), mix.up.columns, op.num_streams, num_tokens * mix.up.columns};
  if (op.inject != nullptr) mix.inject_slices = add_slices(*op.inject);
  mix.inject_slice_size = num_tokens * op.num_streams;
  mix.out = op.out;
  mix.write_weights = op.write_weights;
  project(queue, step, mix.residual, targets);
  (step.phase == Phase::kDecode ? window::mix : prompt::mix)(queue, step.num_tokens, mix);
}

// A prompt follows an empty window, which takes in the journal.
void enqueue(Queue& queue, const Step& step, const DeltaRule& op) {
  const bool is_prompt = step.phase == Phase::kPrompt;
  window::delta_rule(queue, is_prompt ? Step{0, Phase::kDecode, step.position} : step, op);
  if (is_prompt) prompt::delta_rule(queue, step.num_tokens, op);
}

void enqueue(Queue& queue, const Step& step, std::span<const Operation> operations) {
  for (size_t i = 0; i < operations.size(); ++i) {
    if (i + 1 < operations.size() && (enqueue_fused(queue, step, operations[i], operations[i + 1]) ||
                                      enqueue_fused_attention(queue, step, operations[i], operations[i + 1]))) {
      ++i;
    } else {
      std::visit([&](const auto& op) { enqueue(queue, step, op); }, operations[i]);
    }
    queue.release_scratch();
  }
}

}  // namespace basalt::cuda
