#include "model/geometry.h"

#include <algorithm>
#include <array>
#include <bit>
#include <string>

#include "base/fail.h"
#include "ops/feed_forward.h"

namespace basalt::model {
namespace {

constexpr std::array<Architecture, 6> kArchitectures = {{
    {.name = "qwen4exp",
     .hybrid = true,
     .experts = true,
     .shared_expert = true,
     .hyper_connections = true,
     .delta_gate = DeltaRule::Gate::kSigmoid},
    {.name = "qwen35moe",
     .hybrid = true,
     .experts = true,
     .shared_expert = true,
     .feed_forward_norm = "post_attention_norm"},
    {.name = "qwen35", .hybrid = true, .feed_forward_norm = "post_attention_norm"},
    {.name = "qwen3moe", .experts = true},
    {.name = "qwen3"},
    {.name = "llama", .normalizes_heads = false, .rope_pairs = Rope::Pairs::kAdjacent},
}};

// Far above any real model, and low enough that no width overflows an int.
constexpr int kMaxHeads = 512;
constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxCount = 1 << 30;
constexpr int kMaxNgramLength = 8;

constexpr int kWidthGranule = 32;  // Of the input of a product.

// The keys under an architecture's prefix, read with their limits.
class Keys {
 public:
  using Fallback = std::optional<int>;

  Keys(const gguf::Metadata& metadata, std::string_view prefix) : metadata_(metadata), prefix_(prefix) {}

  bool has(std::string_view key) const { return metadata_.contains(full(key)); }

  void require(bool holds, std::string_view key, std::string_view requirement) const {
    if (holds) return;
    const auto entry = metadata_.entries().find(full(key));
    fail("the model's key {} is {}, but must be {}", full(key),
         entry == metadata_.entries().end() ? "missing" : entry->second.summary(), requirement);
  }

  int integer(std::string_view key, int least, int most, Fallback fallback = {}) const {
    const int64_t value = fallback ? metadata_.integer(full(key), *fallback) : metadata_.integer(full(key));
    require(value >= least && value <= most, key, least == most ? str("{}", least) : str("{} to {}", least, most));
    return static_cast<int>(value);
  }

  int width(std::string_view key) const {
    const int value = integer(key, kWidthGranule, kMaxWidth);
    require(value % kWidthGranule == 0, key, str("a multiple of {}", kWidthGranule));
    return value;
  }

  // The operations take heads of three widths.
  int head_width(std::string_view key, int least, Fallback fallback = {}) const {
    const int value = integer(key, 0, kMaxWidth, fallback);
    require(value == least || value == 2 * least || value == 4 * least, key,
            str("{}, {} or {}", least, 2 * least, 4 * least));
    return value;
  }

  double positive(std::string_view key, std::optional<double> fallback = {}) const {
    const double value = fallback ? metadata_.real(full(key), *fallback) : metadata_.real(full(key));
    require(value > 1e-30 && value < 1e30, key, "a positive number");
    return value;
  }

  // The first `count` values.
  std::vector<int64_t> list(std::string_view key, size_t count) const {
    std::vector<int64_t> values = list(key);
    require(values.size() >= count, key, str("a list of {} values", count));
    values.resize(count);
    return values;
  }

  std::vector<int64_t> list(std::string_view key) const { return metadata_.integers(full(key)); }

  std::string_view text(std::string_view key, std::string_view fallback) const {
    return metadata_.string(full(key), fallback);
  }

 private:
  std::string full(std::string_view key) const { return str("{}.{}", prefix_, key); }

  const gguf::Metadata& metadata_;
  std::string_view prefix_;
};

const Architecture& find_architecture(std::string_view name) {
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.name == name) return architecture;
    known += str("{}{}", known.empty() ? "" : ", ", architecture.name);
  }
  fail("the architecture {} is not supported; these are: {}", gguf::quote(name), known);
}

void read_attention(const Keys& keys, Geometry& geometry) {
  Attend& attention = geometry.attention;
  attention.gated = geometry.architecture.hybrid;
  attention.num_heads = keys.integer("attention.head_count", 1, kMaxHeads);
  attention.num_kv_heads = keys.integer("attention.head_count_kv", 1, kMaxHeads, attention.num_heads);
  keys.require(attention.num_heads % attention.num_kv_heads == 0, "attention.head_count_kv",
               str("a divisor of the {} query heads", attention.num_heads));
  attention.head_width = keys.head_width("attention.key_length", 64, geometry.width / attention.num_heads);
  keys.integer("attention.value_length", attention.head_width, attention.head_width, attention.head_width);
}

void read_rope(const Keys& keys, Geometry& geometry) {
  RopeGeometry& rope = geometry.rope;
  const int head_width = geometry.attention.head_width;
  const int num_rotated = keys.integer("rope.dimension_count", 8, head_width, head_width);
  keys.require(num_rotated % 8 == 0, "rope.dimension_count", "a multiple of 8");
  rope.num_pairs = num_rotated / 2;
  rope.base = keys.positive("rope.freq_base", 10000);
  keys.require(rope.base > 1, "rope.freq_base", "above 1");

  const std::string_view scaling = keys.text("rope.scaling.type", "linear");
  keys.require(scaling == "none" || scaling == "linear" || scaling == "yarn", "rope.scaling.type",
               "none, linear or yarn");
  if (scaling == "none") return;
  rope.stretch = keys.positive("rope.scaling.factor", keys.positive("rope.scale_linear", 1));
  rope.attention_factor = keys.positive("rope.scaling.attn_factor", 1);
  if (scaling == "yarn") {
    rope.yarn_context = keys.integer("rope.scaling.original_context_length", 1, kMaxCount, geometry.trained_context);
  }
}

void read_delta(const Keys& keys, Geometry& geometry) {
  DeltaRule& delta = geometry.delta;
  delta.gate = geometry.architecture.delta_gate;
  delta.num_taps = keys.integer("ssm.conv_kernel", 2, DeltaRule::kMaxTaps);
  delta.head_width = keys.head_width("ssm.state_size", 32);
  delta.num_key_heads = keys.integer("ssm.group_count", 1, kMaxHeads);
  delta.num_value_heads = keys.integer("ssm.time_step_rank", 1, kMaxHeads);
  keys.require(delta.num_value_heads % delta.num_key_heads == 0, "ssm.time_step_rank",
               str("a multiple of the {} key heads", delta.num_key_heads));
  keys.integer("ssm.inner_size", geometry.delta_value_width(), geometry.delta_value_width());

  std::vector<LayerGeometry>& layers = geometry.layers;
  if (keys.has("attention.recurrent_layers")) {
    const std::vector<int64_t> flags = keys.list("attention.recurrent_layers", layers.size());
    for (size_t i = 0; i < layers.size(); ++i) layers[i].recurrent = flags[i] != 0;
  } else {
    const int interval = keys.integer("full_attention_interval", 1, kMaxLayers, 4);
    for (size_t i = 0; i < layers.size(); ++i) layers[i].recurrent = (i + 1) % interval != 0;
  }
}

void read_feed_forward(const Keys& keys, Geometry& geometry) {
  if (!geometry.architecture.experts) {
    if (keys.integer("expert_count", 0, kMaxCount, 0) > 0) {
      fail("{} models with experts, such as Mixtral, are not supported", geometry.architecture.name);
    }
    geometry.shared_width = keys.width("feed_forward_length");
    return;
  }
  geometry.experts_per_token = keys.integer("expert_used_count", 1, kMaxRoutesPerToken);
  geometry.num_experts = keys.integer("expert_count", geometry.experts_per_token, kMaxExperts);
  geometry.expert_width = keys.width("expert_feed_forward_length");
  if (geometry.architecture.shared_expert) geometry.shared_width = keys.width("expert_shared_feed_forward_length");
}

void read_indexer(const Keys& keys, Geometry& geometry) {
  constexpr std::string_view kBlockSizes = "attention.compress_ratios";
  constexpr int kMaxBlockSize = 16;
  if (!keys.has(kBlockSizes)) return;
  const std::vector<int64_t> sizes = keys.list(kBlockSizes, geometry.layers.size());
  int largest = 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (geometry.layers[i].recurrent || sizes[i] == 0) continue;
    const auto size = static_cast<uint64_t>(sizes[i]);
    keys.require(size <= kMaxBlockSize && std::has_single_bit(size), kBlockSizes, "a list of 0, 1, 2, 4, 8 or 16");
    geometry.layers[i].block_size = static_cast<int>(size);
    largest = std::max(largest, geometry.layers[i].block_size);
  }
  if (largest == 0) return;
  geometry.indexer.num_heads = keys.integer("attention.indexer.head_count", 1, 8);
  geometry.indexer.head_width = keys.head_width("attention.indexer.key_length", 32);
  keys.require(geometry.indexer.head_width >= 2 * geometry.rope.num_pairs, "attention.indexer.key_length",
               str("at least the {} rotated dimensions", 2 * geometry.rope.num_pairs));
  geometry.indexer_budget = keys.integer("attention.indexer.top_k", largest, kMaxWidth);
}

void read_ngrams(const Keys& keys, Geometry& geometry) {
  constexpr int64_t kMaxRows = int64_t{1} << 40;
  if (!keys.has("ple.layers")) return;
  const std::vector<int64_t> layers = keys.list("ple.layers");
  if (layers.empty()) return;
  keys.require(layers.size() == 1 && layers[0] >= 0 && layers[0] < std::ssize(geometry.layers), "ple.layers",
               "one of the model's layers");
  geometry.layers[layers[0]].adds_ngrams = true;

  const int length = keys.integer("ple.ngram_size", 2, kMaxNgramLength);
  AddNgrams& block = geometry.ngram_block;
  block.num_streams = geometry.num_streams;
  block.width = geometry.width;
  block.num_taps = keys.integer("ple.conv_kernel", 2, 8);
  block.dilation = length;

  NgramHash& hash = geometry.ngrams;
  hash.heads_per_length = keys.integer("ple.heads_per_ngram", 1, kMaxHeads / kMaxNgramLength);
  hash.cut_token = keys.integer("ple.eos_token_id", 0, kMaxCount);
  hash.row_width = keys.integer("embedding_length_per_layer_input", 1, kMaxWidth / kMaxHeads);
  for (const int64_t multiplier : keys.list("ple.layer_multipliers", length)) hash.multipliers.push_back(multiplier);
  const int num_heads = (length - 1) * hash.heads_per_length;
  const std::vector<int64_t> offsets = keys.list("ple.head_offsets", num_heads);
  const std::vector<int64_t> sizes = keys.list("ple.head_vocab_sizes", num_heads);
  for (int i = 0; i < num_heads; ++i) {
    keys.require(offsets[i] >= 0 && offsets[i] < kMaxRows, "ple.head_offsets", "a list of rows of the table");
    keys.require(sizes[i] > 0 && sizes[i] < kMaxRows, "ple.head_vocab_sizes", "a list of numbers of rows");
    hash.heads.push_back({offsets[i], sizes[i]});
    hash.num_rows = std::max(hash.num_rows, offsets[i] + sizes[i]);
  }
  keys.require(hash.width() % kWidthGranule == 0, "embedding_length_per_layer_input",
               str("such that {} rows make a multiple of {} values", num_heads, kWidthGranule));
}

}  // namespace

std::vector<LayerGeometry> Geometry::all_layers() const {
  std::vector<LayerGeometry> all = layers;
  if (draft) all.push_back(draft->layer);
  return all;
}

DraftGeometry Geometry::usual_draft() const {
  return {{.block_size = std::ranges::max(layers, {}, &LayerGeometry::block_size).block_size}, num_experts};
}

std::string Geometry::draft_name(std::string_view suffix) const { return str("blk.{}.{}", layers.size(), suffix); }

Geometry read_geometry(const gguf::Metadata& metadata) {
  Geometry geometry;
  geometry.architecture = find_architecture(metadata.string("general.architecture"));
  const Keys keys(metadata, geometry.architecture.name);

  const int num_blocks = keys.integer("block_count", 1, kMaxLayers);
  geometry.num_draft_layers = keys.integer("nextn_predict_layers", 0, num_blocks - 1, 0);
  geometry.layers.resize(num_blocks - geometry.num_draft_layers);
  geometry.width = keys.width("embedding_length");
  geometry.trained_context = keys.integer("context_length", 1, kMaxCount);
  geometry.epsilon = static_cast<float>(keys.positive("attention.layer_norm_rms_epsilon"));

  read_attention(keys, geometry);
  read_rope(keys, geometry);
  read_feed_forward(keys, geometry);
  if (geometry.architecture.hybrid) read_delta(keys, geometry);
  if (geometry.architecture.hyper_connections) {
    keys.require(geometry.width % 64 == 0, "embedding_length", "a multiple of 64");
    geometry.num_streams = keys.integer("hyper_connection.count", 2, kMaxStreams);
    geometry.mixer_rank = keys.width("hyper_connection.low_rank");
    read_indexer(keys, geometry);
    read_ngrams(keys, geometry);
  }
  return geometry;
}

}  // namespace basalt::model
