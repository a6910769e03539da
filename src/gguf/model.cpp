#include "gguf/model.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "gguf/files.h"
#include "gguf/layout.h"
#include "gguf/parser.h"

namespace basalt::gguf {
namespace {

struct Shard {
  std::shared_ptr<const MappedFile> file;
  Contents contents;
  int64_t index = 0;
  int64_t count = 1;
};

Shard open_shard(const std::string& path) {
  Shard shard{std::make_shared<MappedFile>(path), {}};
  try {
    shard.contents = parse(shard.file->text());
    shard.index = shard.contents.metadata.integer(kShardIndexKey, 0);
    // A file merged from shards keeps the key, with a count of 0.
    shard.count = std::max<int64_t>(shard.contents.metadata.integer(kShardCountKey, 1), 1);
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
  return shard;
}

std::vector<Shard> open_all_shards(const std::string& path) {
  std::vector<Shard> shards;
  Shard given = open_shard(path);
  if (given.count == 1) {
    shards.push_back(std::move(given));
    return shards;
  }
  const std::optional<ShardName> given_name = ShardName::parse(path);
  if (!given_name) {
    fail("{} is one of {} parts, which are found by names that end like -00001-of-{:05}.gguf", path, given.count,
         given.count);
  }
  for (ShardName name{given_name->stem, 0, given_name->count}; name.index < name.count; ++name.index) {
    const std::string part = name.path();
    if (access(part.c_str(), F_OK) != 0) fail("{}: part {} of {} is missing", part, name.index + 1, name.count);
    shards.push_back(name.index == given_name->index ? std::exchange(given, {}) : open_shard(part));
    const Shard& shard = shards.back();
    if (shard.index != name.index || shard.count != name.count) {
      fail("{}: its header has {} = {} and {} = {}, which do not fit its name", part, kShardIndexKey, shard.index,
           kShardCountKey, shard.count);
    }
  }
  return shards;
}

void advise(const std::vector<std::shared_ptr<const MappedFile>>& files, const TensorView& view, int advice) {
  const std::span range(view.data, view.size_bytes());
  for (const auto& file : files) file->advise(range, advice);
}

}  // namespace

Tensor make_tensor(std::string name, Type type, std::vector<int64_t> shape, const std::byte* data) {
  constexpr int64_t kMaxElements = int64_t{1} << 48;
  if (shape.empty() || shape.size() > kMaxDimensions) fail("the tensor {} has {} dimensions", name, shape.size());
  int64_t elements = 1;
  for (const int64_t length : shape) {
    if (length <= 0 || length > kMaxElements / elements) {
      fail("the tensor {} has an impossible dimension of {}", name, length);
    }
    elements *= length;
  }
  const TypeInfo& info = type_info(type);
  if (shape[0] % info.block_size != 0) {
    fail("the tensor {} has rows of {} values, but {} needs a multiple of {}", name, shape[0], info.name,
         info.block_size);
  }
  const int64_t rows = shape.size() > 1 ? shape[1] : 1;
  const TensorView view{type, shape[0], rows, elements / shape[0] / rows, data};
  return {std::move(name), std::move(shape), view};
}

Model Model::open(const std::string& path) {
  std::vector<Shard> shards = open_all_shards(path);
  Model model;
  model.metadata_ = std::move(shards.front().contents.metadata);
  try {
    for (Shard& shard : shards) {
      model.files_.push_back(shard.file);
      for (Tensor& tensor : shard.contents.tensors) model.add(std::move(tensor), nullptr);
    }
    const int64_t found = std::ssize(model.tensors_);
    const int64_t expected = model.metadata_.integer(kTensorCountKey, found);
    if (shards.size() > 1 && found != expected) {
      fail("the parts hold {} tensors, not {}; they may come from different uploads", found, expected);
    }
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
  return model;
}

const Tensor* Model::find(std::string_view name) const {
  const auto entry = index_by_name_.find(name);
  return entry == index_by_name_.end() ? nullptr : &tensors_[entry->second];
}

const Tensor& Model::tensor(std::string_view name) const {
  const Tensor* found = find(name);
  if (found == nullptr) fail("the model lacks the tensor {}", name);
  return *found;
}

size_t Model::size_bytes() const {
  size_t total = 0;
  for (const Tensor& tensor : tensors_) total += tensor.view.size_bytes();
  return total;
}

void Model::add(Tensor tensor, std::shared_ptr<const void> owner) {
  if (!index_by_name_.emplace(tensor.name, tensors_.size()).second) fail("the tensor {} occurs twice", tensor.name);
  tensors_.push_back(std::move(tensor));
  if (owner) owners_.push_back(std::move(owner));
}

void Model::share_memory(const Model& other) {
  files_.insert(files_.end(), other.files_.begin(), other.files_.end());
  owners_.insert(owners_.end(), other.owners_.begin(), other.owners_.end());
}

void Model::release_pages(const TensorView& view) const { advise(files_, view, MADV_DONTNEED); }

void Model::expect_random_reads(const TensorView& view) const { advise(files_, view, MADV_RANDOM); }

void Model::prefetch(const TensorView& view) const { advise(files_, view, MADV_WILLNEED); }

}  // namespace basalt::gguf
