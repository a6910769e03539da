#include "model/loader.h"

#include <utility>

namespace basalt::model {
namespace {

using Role = TensorSpec::Role;

using Use = Backend::Use;

// Resident weights may take this much of their size in the file.
constexpr double kMostGrowth = 1.08;

struct Plan {
  std::map<std::string, Use> uses;  // Of the matrices.
  size_t size_bytes = 0;
};

// Every token reads the dense matrices, so they get whatever room is left.
Plan plan_weights(const Checkpoint& checkpoint, const Backend& backend, Use experts) {
  Plan plan;
  size_t file_bytes = 0;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (tensor.role == Role::kHost) continue;
    const Use use = tensor.role == Role::kEmbedding ? Use::kLookup
                    : tensor.role == Role::kExperts ? experts
                                                    : Use::kProduct;
    if (use != Use::kMapped) file_bytes += tensor.view.size_bytes();
    if (tensor.role == Role::kFloats) {
      plan.size_bytes += tensor.view.columns * tensor.view.rows * sizeof(float);
    } else {
      plan.uses[name] = use;
      plan.size_bytes += backend.matrix_bytes(tensor.view, use);
    }
  }
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (tensor.role != Role::kMatrix) continue;
    const size_t grown = plan.size_bytes - backend.matrix_bytes(tensor.view, Use::kProduct) +
                         backend.matrix_bytes(tensor.view, Use::kRoomyProduct);
    if (static_cast<double>(grown) > kMostGrowth * static_cast<double>(file_bytes)) continue;
    plan.uses[name] = Use::kRoomyProduct;
    plan.size_bytes = grown;
  }
  return plan;
}

std::vector<float> decode_first_matrix(const TensorView& view) {
  std::vector<float> values(view.columns * view.rows);
  decode(view.type, view.data, values);
  return values;
}

// The matrices of a merged stack of experts, with nothing between them.
std::vector<std::byte> gather(const StoredTensor& tensor) {
  const TensorView& view = tensor.view;
  std::vector<std::byte> bytes;
  bytes.reserve(view.size_bytes());
  for (int64_t i = 0; i < view.count; ++i) {
    bytes.insert(bytes.end(), view.row(i * tensor.stride_rows), view.row(i * tensor.stride_rows + view.rows));
  }
  return bytes;
}

}  // namespace

LoadedWeights::LoadedWeights(const Checkpoint& checkpoint, Backend& backend, Progress on_progress, Use experts)
    : checkpoint_(checkpoint),
      backend_(backend),
      on_progress_(std::move(on_progress)),
      uses_(plan_weights(checkpoint, backend, experts).uses),
      allocator_(backend) {
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (tensor.role != Role::kHost) total_bytes_ += tensor.view.size_bytes();
  }
  weights_ = bind_weights(checkpoint.geometry(), *this);
  weights_.rope = make_rope();
  // Reading a tensor also maps the pages around it, those of tensors that were done with included.
  for (const gguf::Tensor& tensor : checkpoint.file().tensors()) checkpoint.file().release_pages(tensor.view);
}

size_t LoadedWeights::size_bytes(const Checkpoint& checkpoint, const Backend& backend, Use experts) {
  return plan_weights(checkpoint, backend, experts).size_bytes;
}

const Matrix* LoadedWeights::matrix(const TensorSpec& spec) {
  const StoredTensor& tensor = checkpoint_.tensors().at(spec.name);
  TensorView view = tensor.view;
  std::vector<std::byte> gathered;
  const Use use = uses_.at(spec.name);
  if (view.count > 1 && tensor.stride_rows != view.rows && use != Use::kMapped) {
    gathered = gather(tensor);
    view.data = gathered.data();
  }
  Matrix& loaded = matrices_.emplace_back(backend_.load(view, use));
  if (use == Use::kMapped) loaded.stride_rows = tensor.stride_rows;
  // Only Embed reads the source of a packed matrix, and it reads no experts.
  if (!gathered.empty() && !loaded.packed) gathered_.push_back(std::move(gathered));
  finish(tensor);
  return &loaded;
}

const float* LoadedWeights::floats(const TensorSpec& spec) {
  const StoredTensor& tensor = checkpoint_.tensors().at(spec.name);
  const float* values = upload(decode_first_matrix(tensor.view));
  finish(tensor);
  return values;
}

const float* LoadedWeights::upload(const std::vector<float>& values) {
  auto* memory = allocator_.take<float>(values.size());
  backend_.write(memory, std::as_bytes(std::span(values)));
  return memory;
}

Rope LoadedWeights::make_rope() {
  const Geometry& geometry = checkpoint_.geometry();
  const RopeGeometry& rope = geometry.rope;
  std::vector<float> divisors;
  if (rope.has_divisors) divisors = decode_first_matrix(checkpoint_.file().tensor(kRopeDivisorsName).view);
  return {rope.num_pairs, geometry.architecture.rope_pairs, upload(rope.frequencies(divisors)), rope.magnitude()};
}

void LoadedWeights::finish(const StoredTensor& tensor) {
  TensorView extent = tensor.view;
  extent.rows += (extent.count - 1) * tensor.stride_rows;
  extent.count = 1;
  checkpoint_.file().release_pages(extent);
  loaded_bytes_ += tensor.view.size_bytes();
  if (on_progress_) on_progress_(loaded_bytes_, total_bytes_);
}

}  // namespace basalt::model
