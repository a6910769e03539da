#include "model/forward.h"

#include <algorithm>

namespace basalt::model {

void ForwardPass::embed(const int32_t* tokens) {
  operations_.emplace_back(Embed{weights_.embedding, tokens, geometry_.num_streams, activations_.residual});
}

void ForwardPass::run_layers(size_t first, size_t end, const float* ngram_embeddings) {
  float* residual = activations_.residual;
  for (size_t i = first; i < end; ++i) {
    const LayerGeometry& layer = geometry_.layers[i];
    const LayerWeights& weights = weights_.layers[i];
    const State::Layer& state = state_.layers[i];

    if (layer.adds_ngrams) add_ngrams(weights.ngrams, state, ngram_embeddings);
    if (layer.recurrent) {
      delta_net(weights.delta, state, connect(weights.mixer_read, residual));
    } else {
      attention(weights.attention, state, layer.block_size, connect(weights.mixer_read, residual));
    }
    feed_forward(weights.feed_forward, connect(weights.feed_forward_read, residual));
  }
}

void ForwardPass::run_head(int first_token, const Output& logits) {
  float* residual = activations_.residual + static_cast<size_t>(first_token) * geometry_.residual_width();
  project(connect(weights_.head_read, residual).input, {{weights_.head, logits}});
}

void ForwardPass::brief_draft_layer(const int32_t* followers, float* draft_residual) {
  const LayerWeights& weights = weights_.draft.layer;
  join_draft_input(followers, activations_.residual, nullptr, draft_residual);
  attend(weights.attention, state_.layers.back(), geometry_.all_layers().back().block_size,
         connect(weights.mixer_read, draft_residual).input, false);
}

void ForwardPass::run_draft_layer(const int32_t* follower, const int32_t* row) {
  const LayerWeights& weights = weights_.draft.layer;
  float* residual = activations_.draft_residual;
  join_draft_input(follower, row != nullptr ? activations_.residual : residual, row, residual);
  attention(weights.attention, state_.layers.back(), geometry_.all_layers().back().block_size,
            connect(weights.mixer_read, residual));
  feed_forward(weights.feed_forward, connect(weights.feed_forward_read, residual));
}

void ForwardPass::run_draft_head(std::span<const Project::Target> parts) {
  const Input input = connect(weights_.draft.head_read, activations_.draft_residual).input;
  while (!parts.empty()) {
    const auto some = parts.first(std::min<size_t>(parts.size(), Project::kMaxProjections));
    project(input, {some.begin(), some.end()});
    parts = parts.subspan(some.size());
  }
}

// A plain residual is taken after its final norm, and hyper-connections before their final mixer.
void ForwardPass::join_draft_input(const int32_t* followers, const float* hidden, const int32_t* first_row,
                                   float* out) {
  const DraftWeights& weights = weights_.draft;
  const ReadWeights& final_read = hidden == activations_.residual ? weights_.head_read : weights.head_read;
  operations_.emplace_back(Embed{weights.embedding, followers, 1, activations_.draft_embeddings});
  operations_.emplace_back(DraftInput{
      .num_streams = geometry_.num_streams,
      .embedding_norm = weights.embedding_norm,
      .final_norm = geometry_.architecture.hyper_connections ? Norm{} : final_read.norm,
      .hidden_norm = weights.hidden_norm,
      .projection = weights.projection,
      .embeddings = activations_.draft_embeddings,
      .hidden = hidden,
      .first_row = first_row,
      .out = out,
  });
}

ForwardPass::Connection ForwardPass::connect(const ReadWeights& weights, float* residual) {
  if (!geometry_.architecture.hyper_connections) return {{residual, weights.norm}, {residual, Output::Mode::kAdd}};

  float* write_weights = weights.inject != nullptr ? activations_.write_weights : nullptr;
  operations_.emplace_back(MixStreams{
      .residual = residual,
      .num_streams = geometry_.num_streams,
      .norm = weights.norm,
      .down = weights.down,
      .up = weights.up,
      .inject = weights.inject,
      .out = activations_.block_input,
      .write_weights = write_weights,
  });
  return {{activations_.block_input}, {residual, Output::Mode::kAdd, geometry_.num_streams, write_weights}};
}

void ForwardPass::add_ngrams(const NgramWeights& weights, const State::Layer& state, const float* embeddings) {
  project({embeddings}, {{weights.key, {activations_.queries}}, {weights.value, {activations_.values}}});

  AddNgrams op = geometry_.ngram_block;
  op.key_norm = weights.key_norm;
  op.query_norm = weights.query_norm;
  op.convolution_norm = weights.convolution_norm;
  op.convolution = weights.convolution;
  op.key = activations_.queries;
  op.value = activations_.values;
  op.history = state.ngram_history;
  op.residual = activations_.residual;
  operations_.emplace_back(op);
}

void ForwardPass::delta_net(const DeltaWeights& weights, const State::Layer& state, const Connection& connection) {
  float* qkv = activations_.queries;
  float* z = activations_.keys;
  project(connection.input, {
                                {weights.qkv, {qkv}},
                                {weights.z, {z}},
                                {weights.alpha, {activations_.alpha}},
                                {weights.beta, {activations_.beta}},
                            });

  DeltaRule op = geometry_.delta;
  op.convolution = weights.convolution;
  op.decay_rate = weights.decay_rate;
  op.decay_bias = weights.decay_bias;
  op.norm = weights.norm;
  op.qkv = qkv;
  op.z = z;
  op.alpha = activations_.alpha;
  op.beta = activations_.beta;
  op.state = state.delta;
  op.out = activations_.mixed;
  operations_.emplace_back(op);

  project({op.out}, {{weights.out, connection.output}});
}

void ForwardPass::attention(const AttentionWeights& weights, const State::Layer& state, int block_size,
                            const Connection& connection) {
  attend(weights, state, block_size, connection.input, true);
  project({activations_.mixed}, {{weights.out, connection.output}});
}

void ForwardPass::attend(const AttentionWeights& weights, const State::Layer& state, int block_size, const Input& input,
                         bool attends) {
  // Within the budget every block is selected, so the indexer only keeps its keys for later.
  const bool selects = attends && state_.pages.capacity() > geometry_.indexer_budget;
  project(input, {
                     {attends ? weights.query : nullptr, {activations_.queries}},
                     {weights.key, {activations_.keys}},
                     {weights.value, {activations_.values}},
                     {selects ? weights.indexer.query : nullptr, {activations_.indexer_queries}},
                     {weights.indexer.key, {activations_.indexer_keys}},
                 });

  Attend op = geometry_.attention;
  op.query_norm = weights.query_norm;
  op.key_norm = weights.key_norm;
  op.rope = weights_.rope;
  op.queries = activations_.queries;
  op.keys = activations_.keys;
  op.values = activations_.values;
  op.cache = state.pooled.cache;
  op.cache_type = state_.cache_type;
  op.pages = state_.pages;
  if (block_size != 0) op.selection = select_blocks(weights.indexer, state, block_size, selects);
  if (attends) op.out = activations_.mixed;
  operations_.emplace_back(op);
}

Selection ForwardPass::select_blocks(const QueryKeyWeights& weights, const State::Layer& state, int block_size,
                                     bool selects) {
  SelectBlocks op = geometry_.indexer;
  op.query_norm = weights.query_norm;
  op.key_norm = weights.key_norm;
  op.rope = weights_.rope;
  op.queries = activations_.indexer_queries;
  op.keys = activations_.indexer_keys;
  op.recent_keys = state.recent_keys;
  op.block_keys = state.pooled.block_keys;
  op.pages = state_.pages;
  op.selection = {block_size, geometry_.indexer_budget / block_size, selects ? activations_.selected_blocks : nullptr};
  operations_.emplace_back(op);
  return op.selection;
}

void ForwardPass::feed_forward(const FeedForwardWeights& weights, const Connection& connection) {
  if (weights.experts) {
    project(connection.input,
            {{weights.router, {activations_.router_logits}}, {weights.shared_gate, {activations_.shared_gate}}});
    const auto num_experts = static_cast<int>(weights.router->source.rows);
    operations_.emplace_back(Route{activations_.router_logits, num_experts, activations_.routes});
  }
  operations_.emplace_back(FeedForward{
      .input = connection.input,
      .experts = weights.experts,
      .routes = activations_.routes,
      .shared = weights.shared,
      .shared_gate = activations_.shared_gate,
      .output = connection.output,
  });
}

void ForwardPass::project(const Input& input, std::vector<Project::Target> targets) {
  std::erase_if(targets, [](const Project::Target& target) { return target.matrix == nullptr; });
  operations_.emplace_back(Project{input, std::move(targets)});
}

}  // namespace basalt::model
