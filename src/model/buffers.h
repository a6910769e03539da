#pragma once

// The memory that a forward pass writes.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "model/allocator.h"
#include "model/geometry.h"
#include "model/pages.h"
#include "ops/feed_forward.h"

namespace basalt::model {

// What a sequence carries from one step to the next.
struct State {
  struct Layer {
    float* ngram_history = nullptr;
    float* delta = nullptr;
    float* recent_keys = nullptr;
    PagePool::Layer pooled;
  };

  State(const Geometry& geometry, int context, const PagePool& pool, Allocator& allocator);

  Pages pages;  // A PageTable fills it.
  Type cache_type;
  std::vector<Layer> layers;  // With the MTP layer as the last.
  // The parts that each token overwrites. They start as zeros and cannot be wound back; the caches can.
  std::vector<std::span<float>> recurrent;
};

// What the operations of one step hand to each other. All layers use the same arrays.
struct Activations {
  Activations(const Geometry& geometry, int max_tokens, Allocator& allocator);

  float* residual;
  float* block_input;  // What hyper-connections read from the residual, and their weights for writing back.
  float* write_weights;

  // The results of a token mixer's projections, named as attention uses them.
  float* queries;  // Or the delta rule's qkv, or the n-gram keys.
  float* keys;     // Or the delta rule's z.
  float* values;   // Or the n-gram value.
  float* alpha;
  float* beta;
  float* indexer_queries;
  float* indexer_keys;
  int32_t* selected_blocks;
  float* mixed;  // The input of the token mixer's last projection.

  float* router_logits;
  float* shared_gate;
  Routes routes;

  float* draft_embeddings;
  float* draft_residual;  // For a tentative window.
};

}  // namespace basalt::model
