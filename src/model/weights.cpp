#include "model/weights.h"

#include <utility>

#include "base/fail.h"

namespace basalt::model {
namespace {

using Role = TensorSpec::Role;

// Declares the tensors whose names have one prefix.
class Scope {
 public:
  Scope(const Geometry& geometry, TensorSource& source, std::string prefix)
      : geometry_(geometry), source_(source), prefix_(std::move(prefix)), width_(geometry.width) {}

  ReadWeights plain_read(std::string_view name) const { return {.norm = norm(name, width_)}; }

  ReadWeights stream_read(std::string_view name, bool writes_back) const {
    const int all_streams = geometry_.residual_width();
    ReadWeights weights;
    weights.norm = norm(str("{}_norm", name), all_streams);
    weights.down = matrix(str("{}_down", name), {all_streams, geometry_.mixer_rank});
    weights.up = matrix(str("{}_up", name), {geometry_.mixer_rank, all_streams});
    if (writes_back) weights.inject = matrix(str("{}_inject", name), {all_streams, geometry_.num_streams});
    return weights;
  }

  LayerWeights layer(const LayerGeometry& layer) const {
    const Architecture& architecture = geometry_.architecture;
    const bool has_streams = architecture.hyper_connections;
    LayerWeights weights;
    if (layer.adds_ngrams) weights.ngrams = ngrams();
    weights.mixer_read = has_streams ? stream_read("hc_attn", true) : plain_read("attn_norm");
    if (layer.recurrent) {
      weights.delta = delta();
    } else {
      weights.attention = attention();
      if (layer.block_size != 0) weights.attention.indexer = indexer();
    }
    weights.feed_forward_read = has_streams ? stream_read("hc_ffn", true) : plain_read(architecture.feed_forward_norm);
    weights.feed_forward = feed_forward();
    return weights;
  }

  DraftWeights draft(const DraftGeometry& sizes, const Weights& model) const {
    const std::vector<int64_t> vocabulary = {width_, geometry_.vocabulary_size};
    return {
        .embedding = sizes.has_embedding ? matrix("nextn.embed_tokens", vocabulary, Role::kEmbedding) : model.embedding,
        .embedding_norm = norm("nextn.enorm", width_),
        .hidden_norm = norm("nextn.hnorm", geometry_.residual_width()),
        .projection = matrix("nextn.eh_proj", {int64_t{2} * width_, width_}),
        .layer = layer(sizes.layer),
        .head_read = geometry_.architecture.hyper_connections ? stream_read("nextn.hc_head", false)
                     : sizes.has_head_norm                    ? plain_read("nextn.shared_head_norm")
                                                              : model.head_read,
        .head = sizes.has_head ? matrix("nextn.shared_head_head", vocabulary) : model.head,
    };
  }

 private:
  DeltaWeights delta() const {
    const DeltaRule& sizes = geometry_.delta;
    return {
        .qkv = matrix("attn_qkv", {width_, sizes.num_channels()}),
        .z = matrix("attn_gate", {width_, geometry_.delta_value_width()}),
        .alpha = matrix("ssm_alpha", {width_, sizes.num_value_heads}),
        .beta = matrix("ssm_beta", {width_, sizes.num_value_heads}),
        .convolution = floats("ssm_conv1d.weight", {sizes.num_taps, sizes.num_channels()}),
        .decay_rate = floats("ssm_a", {sizes.num_value_heads}),
        .decay_bias = floats("ssm_dt.bias", {sizes.num_value_heads}),
        .norm = norm("ssm_norm", sizes.head_width),
        .out = matrix("ssm_out", {geometry_.delta_value_width(), width_}),
    };
  }

  AttentionWeights attention() const {
    AttentionWeights weights;
    weights.query = matrix("attn_q", {width_, geometry_.query_width()});
    weights.key = matrix("attn_k", {width_, geometry_.key_width()});
    weights.value = matrix("attn_v", {width_, geometry_.key_width()});
    if (geometry_.architecture.normalizes_heads) {
      weights.query_norm = norm("attn_q_norm", geometry_.attention.head_width);
      weights.key_norm = norm("attn_k_norm", geometry_.attention.head_width);
    }
    weights.out = matrix("attn_output", {geometry_.attended_width(), width_});
    return weights;
  }

  QueryKeyWeights indexer() const {
    const int64_t head_width = geometry_.indexer.head_width;
    return {
        .query = matrix("indexer.q_proj", {width_, geometry_.indexer.num_heads * head_width}),
        .key = matrix("indexer.k_proj", {width_, head_width}),
        .query_norm = norm("indexer.q_norm", head_width),
        .key_norm = norm("indexer.k_norm", head_width),
    };
  }

  FeedForwardWeights feed_forward() const {
    FeedForwardWeights weights;
    if (!geometry_.architecture.experts) {
      weights.shared = mlp("", geometry_.shared_width);
      return weights;
    }
    weights.router = matrix("ffn_gate_inp", {width_, geometry_.num_experts});
    weights.experts = mlp("_exps", geometry_.expert_width, geometry_.num_experts, Role::kExperts);
    if (geometry_.architecture.shared_expert) {
      weights.shared_gate = matrix("ffn_gate_inp_shexp", {width_});
      weights.shared = mlp("_shexp", geometry_.shared_width);
    }
    return weights;
  }

  Mlp mlp(std::string_view suffix, int inner_width, int count = 1, Role role = Role::kMatrix) const {
    return {
        .gate = matrix(str("ffn_gate{}", suffix), {width_, inner_width, count}, role),
        .up = matrix(str("ffn_up{}", suffix), {width_, inner_width, count}, role),
        .down = matrix(str("ffn_down{}", suffix), {inner_width, width_, count}, role),
    };
  }

  NgramWeights ngrams() const {
    const int all_streams = geometry_.residual_width();
    return {
        .key = matrix("ple_key", {geometry_.ngrams.width(), all_streams}),
        .value = matrix("ple_value", {geometry_.ngrams.width(), width_}),
        .key_norm = norm("ple_norm_key", all_streams),
        .query_norm = norm("ple_norm_query", all_streams),
        .convolution_norm = norm("ple_norm_conv", all_streams),
        .convolution = floats("ple_conv1d.weight", {geometry_.ngram_block.num_taps, all_streams}),
    };
  }

  const Matrix* matrix(std::string_view stem, std::vector<int64_t> shape, Role role = Role::kMatrix) const {
    while (shape.back() == 1) shape.pop_back();
    return source_.matrix({str("{}{}.weight", prefix_, stem), std::move(shape), role});
  }

  const float* floats(std::string_view name, std::vector<int64_t> shape) const {
    return source_.floats({str("{}{}", prefix_, name), std::move(shape), Role::kFloats});
  }

  Norm norm(std::string_view stem, int64_t width) const {
    return {floats(str("{}.weight", stem), {width}), geometry_.epsilon};
  }

  const Geometry& geometry_;
  TensorSource& source_;
  std::string prefix_;
  int width_;
};

struct Lister : TensorSource {
  std::vector<TensorSpec> specs;

  const Matrix* matrix(const TensorSpec& spec) override {
    specs.push_back(spec);
    return nullptr;
  }
  const float* floats(const TensorSpec& spec) override {
    specs.push_back(spec);
    return nullptr;
  }
};

}  // namespace

Weights bind_weights(const Geometry& geometry, TensorSource& source) {
  const std::vector<int64_t> vocabulary = {geometry.width, geometry.vocabulary_size};
  Weights weights;
  weights.embedding =
      source.matrix({std::string(kEmbeddingName), vocabulary, geometry.tied_head ? Role::kMatrix : Role::kEmbedding});
  for (const LayerGeometry& layer : geometry.layers) {
    weights.layers.push_back(Scope(geometry, source, str("blk.{}.", weights.layers.size())).layer(layer));
  }
  const Scope global(geometry, source, "");
  weights.head_read = geometry.architecture.hyper_connections ? global.stream_read("output_hc", false)
                                                              : global.plain_read("output_norm");
  weights.head = geometry.tied_head ? weights.embedding : source.matrix({std::string(kHeadName), vocabulary});
  if (geometry.draft) {
    Geometry sizes = geometry;
    sizes.num_experts = geometry.draft->num_experts;
    weights.draft = Scope(sizes, source, geometry.draft_name("")).draft(*geometry.draft, weights);
  }
  return weights;
}

std::vector<TensorSpec> list_tensors(const Geometry& geometry) {
  Lister lister;
  bind_weights(geometry, lister);
  if (geometry.rope.has_divisors) {
    lister.specs.push_back({std::string(kRopeDivisorsName), {geometry.rope.num_pairs}, Role::kHost});
  }
  if (const NgramHash& hash = geometry.ngrams; !hash.heads.empty()) {
    lister.specs.push_back({std::string(kNgramTableName), {hash.row_width, hash.num_rows}, Role::kHost});
  }
  return std::move(lister.specs);
}

}  // namespace basalt::model
