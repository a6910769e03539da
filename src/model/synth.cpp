#include "model/synth.h"

#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "base/fail.h"
#include "base/portable.h"
#include "model/parallel.h"
#include "model/weights.h"

namespace basalt::model {
namespace {

using Role = TensorSpec::Role;

// Spreads the formats of each mix evenly over the layers, so that a model with fewer layers has the same proportions.
class FormatDealer {
 public:
  explicit FormatDealer(const Recipe& recipe) : recipe_(recipe) {}

  Type deal(const TensorSpec& spec, bool is_draft) {
    const FormatMix* own = is_draft && spec.role != Role::kFloats ? find_mix(recipe_.draft_mixes, spec).first : nullptr;
    const Type type = own != nullptr ? own->shares.front().type : wanted_type(spec);
    return spec.shape[0] % type_info(type).block_size == 0 ? type : Type::kIQ4_NL;
  }

 private:
  static std::pair<const FormatMix*, std::string_view> find_mix(const std::vector<FormatMix>& mixes,
                                                                const TensorSpec& spec) {
    for (const FormatMix& mix : mixes) {
      for (const std::string_view suffix : mix.suffixes) {
        if (spec.name.ends_with(str("{}.weight", suffix))) return {&mix, suffix};
      }
    }
    return {};
  }

  Type wanted_type(const TensorSpec& spec) {
    if (const auto [mix, suffix] = find_mix(recipe_.mixes, spec); mix != nullptr)
      return next_type(*mix, credits_[suffix]);
    return spec.role == Role::kFloats ? Type::kF32 : recipe_.default_type;
  }

  // A weighted round robin: each turn pays every format its count, and the richest pays for being taken.
  static Type next_type(const FormatMix& mix, std::vector<int>& credits) {
    credits.resize(mix.shares.size());
    int total = 0;
    for (size_t i = 0; i < credits.size(); ++i) {
      credits[i] += mix.shares[i].count;
      total += mix.shares[i].count;
    }
    const auto richest = std::ranges::max_element(credits);
    *richest -= total;
    return mix.shares[richest - credits.begin()].type;
  }

  const Recipe& recipe_;
  std::map<std::string_view, std::vector<int>> credits_;
};

// What a pool holds.
struct Contents {
  Type type = Type::kF32;
  float magnitude = 0;  // The root mean square of random weights, or the value of constant ones.
  bool is_constant = false;

  auto operator<=>(const Contents&) const = default;
};

// What layers add to the residual has a part that all tokens share, which would send them to the same experts. So
// matrices are small, and the embedding is large enough to outweigh that part after all the layers.
Contents contents_of(const gguf::Tensor& tensor) {
  const Type type = tensor.view.type;
  if (tensor.name == kEmbeddingName) return {type, 32};
  if (tensor.name.ends_with("conv1d.weight")) return {type, 0.25F};
  if (tensor.name.ends_with("ssm_a")) return {type, -0.5F, true};
  if (tensor.name.find("norm") != std::string::npos) return {type, 1, true};
  return {type, 0.01F};
}

// On huge pages, because faulting in small ones takes longer than filling them.
Buffer allocate_pool(size_t size_bytes) {
  void* memory = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail("there is too little memory for {} bytes of synthetic weights", size_bytes);
  madvise(memory, size_bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), [size_bytes](std::byte* bytes) { munmap(bytes, size_bytes); }};
}

void fill(const Contents& contents, uint64_t seed, std::span<std::byte> pool) {
  if (contents.is_constant) {
    std::fill_n(reinterpret_cast<float*>(pool.data()), pool.size() / sizeof(float), contents.magnitude);
    return;
  }
  const size_t slice_bytes = static_cast<size_t>(type_info(contents.type).block_bytes) << 16;
  for_each_slice(pool.size(), slice_bytes, [&](size_t begin, size_t end) {
    fill_random_blocks(contents.type, mix_bits(seed) + begin, contents.magnitude, pool.subspan(begin, end - begin));
  });
}

}  // namespace

std::vector<gguf::Tensor> list_synthetic_tensors(const Recipe& recipe) {
  Geometry geometry = read_geometry(recipe.metadata);
  geometry.vocabulary_size =
      static_cast<int>(recipe.metadata.integer(str("{}.vocab_size", geometry.architecture.name)));
  if (geometry.num_draft_layers > 0) geometry.draft = geometry.usual_draft();
  FormatDealer dealer(recipe);
  std::vector<gguf::Tensor> tensors;
  for (const TensorSpec& spec : list_tensors(geometry)) {
    tensors.push_back(
        gguf::make_tensor(spec.name, dealer.deal(spec, spec.name.starts_with(geometry.draft_name(""))), spec.shape));
  }
  return tensors;
}

gguf::Model synthesize(const Recipe& recipe) {
  constexpr size_t kBlocksApart = 32;  // It keeps the alignment that a file gives its tensors.
  struct Pool {
    size_t size_bytes = 0;
    size_t next_offset = 0;
    Buffer bytes;
  };

  std::vector<gguf::Tensor> tensors = list_synthetic_tensors(recipe);
  std::map<Contents, Pool> pools;
  std::vector<size_t> offsets;
  for (const gguf::Tensor& tensor : tensors) {
    Pool& pool = pools[contents_of(tensor)];
    offsets.push_back(pool.next_offset);
    pool.size_bytes = std::max(pool.size_bytes, pool.next_offset + tensor.view.size_bytes());
    pool.next_offset += kBlocksApart * type_info(tensor.view.type).block_bytes;
  }
  uint64_t seed = 0;
  for (auto& [contents, pool] : pools) {
    pool.bytes = allocate_pool(pool.size_bytes);
    fill(contents, ++seed, {pool.bytes.get(), pool.size_bytes});
  }

  gguf::Model model;
  model.metadata() = recipe.metadata;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Pool& pool = pools[contents_of(tensors[i])];
    tensors[i].view.data = pool.bytes.get() + offsets[i];
    model.add(std::move(tensors[i]), pool.bytes);
  }
  return model;
}

}  // namespace basalt::model
