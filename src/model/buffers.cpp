#include "model/buffers.h"

#include <algorithm>

#include "base/portable.h"

namespace basalt::model {

State::State(const Geometry& geometry, int context, const PagePool& pool, Allocator& allocator)
    : pages{allocator.take<int32_t>(ceil_div(context, kPageSize)), ceil_div(context, kPageSize)},
      cache_type(pool.cache_type()) {
  const auto take_recurrent = [&](size_t count) {
    auto* memory = allocator.take<float>(count);
    if (memory != nullptr) recurrent.emplace_back(memory, count);
    return memory;
  };
  const size_t indexer_width = geometry.indexer.head_width;

  for (const LayerGeometry& sizes : geometry.all_layers()) {
    Layer& layer = layers.emplace_back();
    if (sizes.adds_ngrams) layer.ngram_history = take_recurrent(geometry.ngram_block.history_size());
    if (sizes.recurrent) layer.delta = take_recurrent(geometry.delta.state_size());
    if (sizes.block_size != 0) layer.recent_keys = take_recurrent(SelectBlocks::kRecentKeys * indexer_width);
    layer.pooled = pool.layer(layers.size() - 1);
  }
}

Activations::Activations(const Geometry& geometry, int max_tokens, Allocator& allocator) {
  const auto floats = [&](int width) { return allocator.take<float>(static_cast<size_t>(max_tokens) * width); };
  const auto indices = [&](int width) { return allocator.take<int32_t>(static_cast<size_t>(max_tokens) * width); };
  const bool has_streams = geometry.architecture.hyper_connections;
  const AddNgrams& ngrams = geometry.ngram_block;
  int most_blocks = 0;
  for (const LayerGeometry& layer : geometry.layers) {
    if (layer.block_size != 0) most_blocks = std::max(most_blocks, geometry.indexer_budget / layer.block_size);
  }

  residual = floats(geometry.residual_width());
  block_input = floats(has_streams ? geometry.width : 0);
  write_weights = floats(has_streams ? geometry.num_streams : 0);
  queries =
      floats(std::max({geometry.query_width(), geometry.delta.num_channels(), ngrams.num_streams * ngrams.width}));
  keys = floats(std::max(geometry.key_width(), geometry.delta_value_width()));
  values = floats(std::max(geometry.key_width(), ngrams.width));
  alpha = floats(geometry.delta.num_value_heads);
  beta = floats(geometry.delta.num_value_heads);
  indexer_queries = floats(geometry.indexer.num_heads * geometry.indexer.head_width);
  indexer_keys = floats(geometry.indexer.head_width);
  selected_blocks = indices(most_blocks);
  mixed = floats(std::max(geometry.attended_width(), geometry.delta_value_width()));
  router_logits = floats(std::max(geometry.num_experts, geometry.draft ? geometry.draft->num_experts : 0));
  shared_gate = floats(geometry.architecture.shared_expert ? 1 : 0);
  routes = {geometry.experts_per_token, indices(geometry.experts_per_token), floats(geometry.experts_per_token)};
  draft_embeddings = floats(geometry.draft ? geometry.width : 0);
  draft_residual = allocator.take<float>(geometry.draft ? kMaxTentative * geometry.residual_width() : 0);
}

}  // namespace basalt::model
