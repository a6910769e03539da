#pragma once

// The tensors of a model. Their names and shapes are declared once, in `bind_weights`; checking a file, planning
// memory, loading and making synthetic models all follow that declaration.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "model/geometry.h"
#include "ops/feed_forward.h"

namespace basalt::model {

// How a block reads the residual: through a norm, which hyper-connections follow with three matrices.
struct ReadWeights {
  Norm norm;
  const Matrix* down = nullptr;
  const Matrix* up = nullptr;
  const Matrix* inject = nullptr;
};

struct DeltaWeights {
  const Matrix* qkv = nullptr;
  const Matrix* z = nullptr;
  const Matrix* alpha = nullptr;
  const Matrix* beta = nullptr;
  const float* convolution = nullptr;
  const float* decay_rate = nullptr;
  const float* decay_bias = nullptr;
  Norm norm;
  const Matrix* out = nullptr;
};

// Of attention, and of its indexer.
struct QueryKeyWeights {
  const Matrix* query = nullptr;
  const Matrix* key = nullptr;
  Norm query_norm;
  Norm key_norm;
};

struct AttentionWeights : QueryKeyWeights {
  const Matrix* value = nullptr;
  const Matrix* out = nullptr;
  QueryKeyWeights indexer;
};

struct FeedForwardWeights {
  const Matrix* router = nullptr;
  Mlp experts;
  const Matrix* shared_gate = nullptr;
  Mlp shared;
};

struct NgramWeights {
  const Matrix* key = nullptr;
  const Matrix* value = nullptr;
  Norm key_norm;
  Norm query_norm;
  Norm convolution_norm;
  const float* convolution = nullptr;
};

struct LayerWeights {
  NgramWeights ngrams;
  ReadWeights mixer_read;
  DeltaWeights delta;
  AttentionWeights attention;
  ReadWeights feed_forward_read;
  FeedForwardWeights feed_forward;
};

struct DraftWeights {
  const Matrix* embedding = nullptr;
  Norm embedding_norm;
  Norm hidden_norm;
  const Matrix* projection = nullptr;
  LayerWeights layer;
  ReadWeights head_read;
  const Matrix* head = nullptr;
};

// Pointers to what a TensorSource owns. Those of parts that the model lacks are null.
struct Weights {
  const Matrix* embedding = nullptr;
  std::vector<LayerWeights> layers;
  ReadWeights head_read;
  const Matrix* head = nullptr;
  DraftWeights draft;
  Rope rope;  // Computed by the loader.
};

struct TensorSpec {
  enum class Role : uint8_t {
    kMatrix,
    kExperts,    // A stack of matrices, of which a token reads a few.
    kEmbedding,  // A token reads one row. An embedding that is also the head is a kMatrix.
    kFloats,     // Small, and held as float32: gains, taps and rates.
    kHost,       // It stays in the file, and may have more rows than its shape says.
  };

  std::string name;
  std::vector<int64_t> shape;
  Role role = Role::kMatrix;
};

inline constexpr std::string_view kEmbeddingName = "token_embd.weight";
inline constexpr std::string_view kHeadName = "output.weight";
inline constexpr std::string_view kNgramTableName = "per_layer_token_embd.weight";
inline constexpr std::string_view kRopeDivisorsName = "rope_freqs.weight";

// Gives each tensor its place in memory.
class TensorSource {
 public:
  virtual ~TensorSource() = default;
  virtual const Matrix* matrix(const TensorSpec& spec) = 0;
  virtual const float* floats(const TensorSpec& spec) = 0;
};

// Asks `source` once for each tensor that the operations read.
Weights bind_weights(const Geometry& geometry, TensorSource& source);

// Those tensors, and the ones that the host reads.
std::vector<TensorSpec> list_tensors(const Geometry& geometry);

}  // namespace basalt::model
