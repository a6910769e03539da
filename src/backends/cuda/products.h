#pragma once

// The kernels that the operations are built from, in two families. A *window* streams packed weights past a few
// tokens' 8-bit activations, and is bound by memory. A *prompt* decodes weights to fp16 inside a tiled product, and is
// bound by the tensor cores.

#include <span>

#include "backends/cuda/packed.h"
#include "ops/delta_rule.h"
#include "ops/feed_forward.h"
#include "ops/streams.h"

namespace basalt::cuda {

// Rows of activations as they lie in memory: one for each token, or for each of its streams with their own gains.
struct PlainRows {
  const float* values = nullptr;
  int width = 0;
  int num_streams = 1;
  Norm norm = {};
  float* factors = nullptr;  // If set, receives each row's 1 / rms.
};

// silu(mean over the streams' slices), each [token][width].
struct LowRankRows {
  const float* slices = nullptr;
  int width = 0;
  int num_streams = 0;
  size_t slice_size = 0;
};

// A matrix that multiplies one stream of each token.
struct Target {
  PackedMatrix matrix;
  Output output;
  int stream = 0;
};

inline constexpr int kMaxTargets = 2 * kMaxStreams;

// The second half of MixStreams.
struct StreamMix {
  PlainRows residual;  // With its factors known.
  LowRankRows low;
  PackedMatrix up;
  const float* inject_slices = nullptr;  // Each [token][stream].
  size_t inject_slice_size = 0;
  float* out = nullptr;
  float* write_weights = nullptr;
};

struct PackedMlp {
  PackedMatrix gate;
  PackedMatrix up;
  PackedMatrix down;

  constexpr explicit operator bool() const { return gate.data != nullptr; }
};

// FeedForward, and before it Route if there are `logits`.
struct ExpertLayer {
  PlainRows input;
  PackedMlp experts;
  int num_experts = 0;
  const float* logits = nullptr;
  Routes routes;  // None without experts.
  PackedMlp shared;
  const float* shared_gate = nullptr;
  Output output;
};

namespace window {
void project(Queue& queue, int num_tokens, const PlainRows& input, std::span<const Target> targets);
void mix(Queue& queue, int num_tokens, const StreamMix& mix);
void feed_forward(Queue& queue, int num_tokens, const ExpertLayer& layer);
void delta_rule(Queue& queue, const Step& step, const DeltaRule& op);
}  // namespace window

namespace prompt {
void project(Queue& queue, int num_tokens, const PlainRows& input, std::span<const Target> targets);
void mix(Queue& queue, int num_tokens, const StreamMix& mix);
void feed_forward(Queue& queue, int num_tokens, const ExpertLayer& layer);
void delta_rule(Queue& queue, int num_tokens, const DeltaRule& op);
}  // namespace prompt

}  // namespace basalt::cuda
