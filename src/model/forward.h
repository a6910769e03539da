#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "model/buffers.h"
#include "model/weights.h"
#include "ops/backend.h"

namespace basalt::model {

// Writes the forward pass of every architecture as a list of operations. The list holds for any number of tokens that
// the activations have room for.
class ForwardPass {
 public:
  ForwardPass(const Geometry& geometry, const Weights& weights, const State& state, const Activations& activations)
      : geometry_(geometry), weights_(weights), state_(state), activations_(activations) {}

  // From a step's tokens, and their rows of the n-gram table if the model has one, to the last layer's residual.
  void run_layers(const int32_t* tokens, const float* ngram_embeddings);
  // From the residual, starting at one of its tokens, to logits.
  void run_head(int first_token, const Output& logits);

  std::vector<Operation> finish() { return std::move(operations_); }

 private:
  // Where a block of a layer finds its input, and how it adds its result to the residual.
  struct Connection {
    Input input;
    Output output;
  };

  Connection connect(const ReadWeights& weights, float* residual);
  void add_ngrams(const NgramWeights& weights, const State::Layer& state, const float* embeddings);
  void delta_net(const DeltaWeights& weights, const State::Layer& state, const Connection& connection);
  void attention(const AttentionWeights& weights, const State::Layer& state, int block_size,
                 const Connection& connection);
  Selection select_blocks(const QueryKeyWeights& weights, const State::Layer& state, int block_size);
  void feed_forward(const FeedForwardWeights& weights, const Connection& connection);
  // Leaves out the targets whose matrix the model lacks.
  void project(const Input& input, std::vector<Project::Target> targets);

  const Geometry& geometry_;
  const Weights& weights_;
  const State& state_;
  const Activations& activations_;
  std::vector<Operation> operations_;
};

}  // namespace basalt::model
