#include "hub/import/layout.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/fail.h"
#include "model/weights.h"

namespace basalt::hub {
namespace {

struct Renaming {
  std::string_view from;
  std::string_view to;
};

constexpr auto kRenamings = std::to_array<Renaming>({
    {"embed_tokens", "token_embd"},
    {"lm_head", "output"},
    {"norm", "output_norm"},
    {"input_layernorm", "attn_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"self_attn.indexer.q_layernorm", "indexer.q_norm"},
    {"self_attn.indexer.k_layernorm", "indexer.k_norm"},
    {"linear_attn.in_proj_qkv", "attn_qkv"},
    {"linear_attn.in_proj_z", "attn_gate"},
    {"linear_attn.in_proj_a", "ssm_alpha"},
    {"linear_attn.in_proj_b", "ssm_beta"},
    {"linear_attn.conv1d", "ssm_conv1d"},
    {"linear_attn.A_log", "ssm_a"},
    {"linear_attn.dt_bias", "ssm_dt"},
    {"linear_attn.norm", "ssm_norm"},
    {"linear_attn.out_proj", "ssm_out"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.experts.gate_proj", "ffn_gate_exps"},
    {"mlp.experts.up_proj", "ffn_up_exps"},
    {"mlp.experts.down_proj", "ffn_down_exps"},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
    {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
    {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
    {"ple.key_proj", "ple_key"},
    {"ple.value_proj", "ple_value"},
    {"ple.norm_key", "ple_norm_key"},
    {"ple.norm_query", "ple_norm_query"},
    {"ple.norm_conv", "ple_norm_conv"},
    {"ple.conv1d", "ple_conv1d"},
    {"mtp.fc", "nextn.eh_proj"},
    {"mtp.norm", "nextn.shared_head_norm"},
    {"mtp.pre_fc_norm_embedding", "nextn.enorm"},
    {"mtp.pre_fc_norm_hidden", "nextn.hnorm"},
});

// A mixer's tensors have one of these owners and one of these parts.
constexpr auto kMixers = std::to_array<Renaming>({
    {"attn_hyper_connection.", "hc_attn_"},
    {"mlp_hyper_connection.", "hc_ffn_"},
    {"hyper_connection_mixer.", "output_hc_"},
    {"mtp.hyper_connection_mixer.", "nextn.hc_head_"},
});
constexpr auto kMixerParts = std::to_array<Renaming>({
    {"hc_norm", "norm"},
    {"input_mix_weight_down", "down"},
    {"input_mix_weight_up", "up"},
    {"block_inject_weight", "inject"},
});

constexpr std::string_view kNgramTable = "ple.ple_embedding.ngram_embedding";

std::string_view look_up(std::span<const Renaming> renamings, std::string_view name) {
  const auto found = std::ranges::find_if(renamings, [&](const Renaming& r) { return r.from == name; });
  return found == renamings.end() ? "" : found->to;
}

bool strip_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// Takes PREFIX, a number and any dot off the front; if they are not there, returns -1 and takes nothing.
int strip_numbered(std::string_view& text, std::string_view prefix) {
  int number = -1;
  std::string_view rest = text;
  if (!strip_prefix(rest, prefix)) return -1;
  const char* end = std::from_chars(rest.data(), rest.data() + rest.size(), number).ptr;
  if (number < 0) return -1;
  text = rest.substr(end - rest.data());
  strip_prefix(text, ".");
  return number;
}

// "model.layers.3.mlp.experts.7.up_proj.weight" is piece 7 of "mlp.experts.up_proj" in block 3.
struct Place {
  int block = -1;
  std::string role;
  int piece = -1;
};

Place locate(std::string_view name, int draft_block) {
  strip_prefix(name, "model.");
  strip_prefix(name, "language_model.");
  if (name.ends_with(".weight")) name = name.substr(0, name.rfind('.'));
  const bool is_draft = strip_prefix(name, "mtp.layers.0.") || name.starts_with("mtp.");
  const int block = is_draft ? draft_block : strip_numbered(name, "layers.");
  if (const int expert = strip_numbered(name, "mlp.experts."); expert >= 0) {
    return {block, str("mlp.experts.{}", name), expert};
  }
  if (const int shard = strip_numbered(name, str("{}.shard_", kNgramTable)); shard >= 0) {
    return {block, std::string(kNgramTable), shard};
  }
  return {block, std::string(name)};
}

bool is_left_out(std::string_view role) {
  const bool is_hash_constant = role.starts_with("ple.ple_embedding.") && !role.starts_with(kNgramTable);
  return role.starts_with("visual.") || role.ends_with("rotary_emb.inv_freq") || is_hash_constant;
}

// After `start` places that stay, a `rows` by `columns` grid of groups is transposed.
Order transposed_groups(int64_t start, int64_t rows, int64_t columns, int64_t group_size) {
  Order order(start + rows * columns * group_size);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 0; i < rows * columns * group_size; ++i) {
    const int64_t group = i / group_size;
    order[start + i] = start + (group % rows * columns + group / rows) * group_size + i % group_size;
  }
  return order;
}

class Layout {
 public:
  explicit Layout(const model::Geometry& geometry) : geometry_(geometry) {}

  void add(int block, std::string_view role, LazyTensor tensor) {
    const int64_t rows = tensor.shape.size() > 1 ? tensor.shape[1] : 1;
    if (role == "mlp.experts.gate_up_proj") {
      put(block, "ffn_gate_exps", slice_rows(tensor, 0, rows / 2));
      put(block, "ffn_up_exps", slice_rows(std::move(tensor), rows / 2, rows - rows / 2));
    } else if (role == "self_attn.indexer.index_qk_proj") {
      const int64_t key_rows = geometry_.indexer.head_width;
      put(block, "indexer.q_proj", slice_rows(tensor, 0, rows - key_rows));
      put(block, "indexer.k_proj", slice_rows(std::move(tensor), rows - key_rows, key_rows));
    } else if (role == kNgramTable) {
      put(-1, "per_layer_token_embd", std::move(tensor));
    } else {
      const std::string stem = rename(role);
      if (stem.empty()) fail("the checkpoint's tensor {} is not supported", tensor.name);
      put(block, stem, transform(role, stem, std::move(tensor)));
    }
  }

  LazyTensors finish() { return std::move(tensors_); }

 private:
  std::string rename(std::string_view role) const {
    if (role == "post_attention_layernorm") return std::string(geometry_.architecture.feed_forward_norm);
    const size_t split = role.rfind('.') + 1;
    const std::string_view mixer = look_up(kMixers, role.substr(0, split));
    const std::string_view part = look_up(kMixerParts, role.substr(split));
    return mixer.empty() || part.empty() ? std::string(look_up(kRenamings, role)) : str("{}{}", mixer, part);
  }

  LazyTensor transform(std::string_view role, std::string_view stem, LazyTensor tensor) const {
    const model::Architecture& architecture = geometry_.architecture;
    if (stem == "ssm_norm") return tensor;
    if (architecture.hybrid && stem.find("norm") != std::string_view::npos) {
      return map_values(std::move(tensor), [](float gain) { return gain + 1; });
    }
    if (stem == "ssm_a") tensor = map_values(std::move(tensor), [](float logarithm) { return -std::exp(logarithm); });
    if (architecture.hybrid && role.starts_with("linear_attn.")) return tile_value_heads(stem, std::move(tensor));
    if (architecture.rope_pairs == Rope::Pairs::kAdjacent && (stem == "attn_q" || stem == "attn_k")) {
      return interleave_halves(stem == "attn_q" ? geometry_.query_width() : geometry_.key_width(), std::move(tensor));
    }
    return tensor;
  }

  // In the checkpoint a key head's value heads are neighbours. In GGUF, value head j has key head j mod their number.
  LazyTensor tile_value_heads(std::string_view stem, LazyTensor tensor) const {
    const DeltaRule& delta = geometry_.delta;
    const bool follows_keys = stem == "attn_qkv" || stem == "ssm_conv1d";
    const bool is_wide = follows_keys || stem == "attn_gate" || stem == "ssm_out";
    Order order =
        transposed_groups(follows_keys ? delta.num_channels() - geometry_.delta_value_width() : 0, delta.num_key_heads,
                          delta.num_value_heads / delta.num_key_heads, is_wide ? delta.head_width : 1);
    const bool is_by_column = stem == "ssm_out" || stem == "ssm_a" || stem == "ssm_dt";
    return (is_by_column ? reorder_columns : reorder_rows)(std::move(tensor), std::move(order));
  }

  // The checkpoint rotates row i of a head with row i + width / 2, and GGUF rotates neighbours.
  LazyTensor interleave_halves(int64_t rows, LazyTensor tensor) const {
    const int64_t width = geometry_.attention.head_width;
    Order order(rows);
    for (int64_t row = 0; row < rows; ++row) order[row] = row / width * width + row % 2 * width / 2 + row % width / 2;
    return reorder_rows(std::move(tensor), std::move(order));
  }

  void put(int block, std::string_view stem, LazyTensor tensor) {
    const std::string_view suffix = stem == "ssm_a" ? "" : stem == "ssm_dt" ? ".bias" : ".weight";
    const std::string name = str("{}{}{}", block < 0 ? "" : str("blk.{}.", block), stem, suffix);
    if (!tensors_.emplace(name, std::move(tensor)).second) fail("two tensors of the checkpoint would become {}", name);
  }

  const model::Geometry& geometry_;
  LazyTensors tensors_;
};

using Pieces = std::map<int, LazyTensor>;

// Checkpoints keep experts, and the n-gram table, either whole or as numbered pieces.
LazyTensor assemble(std::string_view role, Pieces pieces) {
  if (pieces.size() == 1 && pieces.contains(-1)) return std::move(pieces.at(-1));
  std::vector<LazyTensor> parts;
  for (auto& [number, piece] : pieces) {
    if (number != std::ssize(parts)) fail("the checkpoint has the tensor {}, but not all before it", piece.name);
    parts.push_back(std::move(piece));
  }
  return role == kNgramTable ? join_rows(std::move(parts)) : stack(std::move(parts));
}

bool have_same_values(const LazyTensor& first, const LazyTensor& second) {
  if (first.shape != second.shape) return false;
  std::vector<float> first_row(first.columns());
  std::vector<float> second_row(first.columns());
  for (int64_t row = 0; row < first.total_rows(); ++row) {
    first.read_row(row, first_row);
    second.read_row(row, second_row);
    if (first_row != second_row) return false;
  }
  return true;
}

}  // namespace

bool has_draft_layer(const Safetensors& weights) {
  return std::ranges::any_of(weights.tensors(),
                             [](const auto& entry) { return entry.first.find("mtp.layers.0.") != std::string::npos; });
}

LazyTensors lay_out(const Safetensors& weights, const model::Geometry& geometry, bool is_head_tied) {
  const int draft_block = static_cast<int>(geometry.layers.size());
  std::map<std::pair<int, std::string>, Pieces> groups;
  for (const auto& [name, stored] : weights.tensors()) {
    const Place place = locate(name, draft_block);
    if (!is_left_out(place.role)) groups[{place.block, place.role}].emplace(place.piece, read_stored(name, stored));
  }

  Layout layout(geometry);
  // Flash-Next has the draft layer's input projection in two halves.
  if (groups.contains({draft_block, "mtp.fc_embedding"}) && groups.contains({draft_block, "mtp.fc_hidden"})) {
    const auto take = [&](const char* role) { return assemble(role, groups.extract({draft_block, role}).mapped()); };
    layout.add(draft_block, "mtp.fc", join_columns(take("mtp.fc_embedding"), take("mtp.fc_hidden")));
  }
  for (auto& [place, pieces] : groups) layout.add(place.first, place.second, assemble(place.second, std::move(pieces)));

  LazyTensors tensors = layout.finish();
  const auto embedding = tensors.find(std::string(model::kEmbeddingName));
  const auto head = tensors.find(std::string(model::kHeadName));
  if (head == tensors.end()) {
    if (!is_head_tied) fail("the checkpoint lacks the tensor lm_head.weight, and tie_word_embeddings is not set");
  } else if (embedding != tensors.end() && have_same_values(head->second, embedding->second)) {
    tensors.erase(head);
  }
  return tensors;
}

}  // namespace basalt::hub
