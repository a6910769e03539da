#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gguf/metadata.h"
#include "model/rope.h"
#include "ops/attention.h"
#include "ops/delta_rule.h"
#include "ops/streams.h"

namespace basalt::model {

inline constexpr int kMaxLayers = 1024;

// What follows from the name in general.architecture.
struct Architecture {
  std::string_view name;
  bool hybrid = false;  // Most layers are Gated DeltaNet, and attention has an output gate.
  bool experts = false;
  bool shared_expert = false;
  bool hyper_connections = false;  // Such a model may also have indexers and an n-gram table.
  bool normalizes_heads = true;    // Queries and keys have norms.
  DeltaRule::Gate delta_gate = DeltaRule::Gate::kSilu;
  Rope::Pairs rope_pairs = Rope::Pairs::kHalves;
  std::string_view feed_forward_norm = "ffn_norm";
};

struct LayerGeometry {
  bool recurrent = false;  // Gated DeltaNet, not attention.
  int block_size = 0;      // Of the indexer; 0 without one.
  bool adds_ngrams = false;
};

// The MTP layer: an attention layer after the last, between an input and a head of its own.
struct DraftGeometry {
  LayerGeometry layer;
  int num_experts = 0;
  bool has_embedding = false;  // What it lacks of these three, it shares with the model.
  bool has_head_norm = true;
  bool has_head = false;
};

// How the last tokens choose rows of the n-gram table. The heads of 2-grams come first, then those of 3-grams.
struct NgramHash {
  struct Head {
    int64_t first_row = 0;
    int64_t num_rows = 0;
  };

  std::vector<uint64_t> multipliers;  // For the current token, the one before, and so on.
  std::vector<Head> heads;
  int heads_per_length = 0;
  int32_t cut_token = 0;  // No n-gram reaches back past it.
  int row_width = 0;
  int64_t num_rows = 0;

  int width() const { return static_cast<int>(heads.size()) * row_width; }
};

// The sizes of a model, all within the limits of the operations. A part that the model lacks has sizes of zero.
struct Geometry {
  Architecture architecture;
  std::vector<LayerGeometry> layers;
  int num_draft_layers = 0;            // MTP blocks, which follow `layers` in the file.
  std::optional<DraftGeometry> draft;  // The first of them, if it is used.
  int width = 0;
  int vocabulary_size = 0;
  int trained_context = 0;
  float epsilon = 0;
  bool tied_head = false;

  int num_streams = 1;
  int mixer_rank = 0;

  // Operations with their sizes set and no operands.
  DeltaRule delta;
  Attend attention;
  SelectBlocks indexer;
  AddNgrams ngram_block;

  RopeGeometry rope;
  int indexer_budget = 0;  // In tokens.
  NgramHash ngrams;

  int num_experts = 0;
  int experts_per_token = 0;
  int expert_width = 0;
  int shared_width = 0;  // Of the shared expert, or of a dense feed-forward layer.

  int delta_value_width() const { return delta.num_value_heads * delta.head_width; }
  int attended_width() const { return attention.num_heads * attention.head_width; }
  int query_width() const { return attended_width() * (attention.gated ? 2 : 1); }
  int key_width() const { return attention.num_kv_heads * attention.head_width; }
  int residual_width() const { return num_streams * width; }

  // With the MTP layer as the last.
  std::vector<LayerGeometry> all_layers() const;
  // An MTP layer like the model's other attention layers, and the name of one of its tensors.
  DraftGeometry usual_draft() const;
  std::string draft_name(std::string_view suffix) const;
};

// Throws, naming the key, for an unknown architecture or a value that is missing, inconsistent or unsupported. What
// only the tensors can tell is left for the caller: vocabulary_size, tied_head, draft and rope.has_divisors.
Geometry read_geometry(const gguf::Metadata& metadata);

}  // namespace basalt::model
