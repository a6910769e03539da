#pragma once

#include <cstdint>
#include <span>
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

  void embed(const int32_t* tokens);
  // The layers from `first` to before `end`, with the tokens' rows of the n-gram table if one of them needs those.
  void run_layers(size_t first, size_t end, const float* ngram_embeddings);
  // From the residual, starting at one of its tokens, to logits.
  void run_head(int first_token, const Output& logits);

  // Adds the keys and values of the MTP layer for the residual's tokens, given the token after each. It works in
  // `draft_residual`, which may be the residual itself.
  void brief_draft_layer(const int32_t* followers, float* draft_residual);
  // The whole MTP layer, on that row of the residual, or without one on its own last result.
  void run_draft_layer(const int32_t* follower, const int32_t* row);
  // With some parts of the head, which may be many.
  void run_draft_head(std::span<const Project::Target> parts);

  void add(Operation operation) { operations_.push_back(std::move(operation)); }
  std::vector<Operation> finish() { return std::move(operations_); }

 private:
  // Where a block of a layer finds its input, and how it adds its result to the residual.
  struct Connection {
    Input input;
    Output output;
  };

  Connection connect(const ReadWeights& weights, float* residual);
  void join_draft_input(const int32_t* followers, const float* hidden, const int32_t* first_row, float* out);
  void add_ngrams(const NgramWeights& weights, const State::Layer& state, const float* embeddings);
  void delta_net(const DeltaWeights& weights, const State::Layer& state, const Connection& connection);
  void attention(const AttentionWeights& weights, const State::Layer& state, int block_size,
                 const Connection& connection);
  // Without `attends`, the tokens only join the caches.
  void attend(const AttentionWeights& weights, const State::Layer& state, int block_size, const Input& input,
              bool attends);
  Selection select_blocks(const QueryKeyWeights& weights, const State::Layer& state, int block_size, bool selects);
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
