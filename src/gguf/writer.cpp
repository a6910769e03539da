#include "gguf/writer.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "base/fail.h"
#include "base/portable.h"
#include "gguf/files.h"
#include "gguf/layout.h"

namespace basalt::gguf {
namespace {

std::string encode_header(const Metadata& metadata, std::span<const Tensor> tensors) {
  std::string header(kMagic);
  append_number(header, kVersion);
  append_number<uint64_t>(header, tensors.size());
  append_number<uint64_t>(header, metadata.entries().size());
  for (const auto& [key, value] : metadata.entries()) {
    append_string(header, key);
    if (value.is_array) append_number(header, static_cast<uint32_t>(ValueType::kArray));
    append_number(header, static_cast<uint32_t>(value.type));
    if (value.is_array) append_number(header, value.count);
    header += value.bytes;
  }
  uint64_t offset = 0;
  for (const Tensor& tensor : tensors) {
    append_string(header, tensor.name);
    append_number(header, static_cast<uint32_t>(tensor.shape.size()));
    for (const int64_t length : tensor.shape) append_number(header, length);
    append_number(header, static_cast<uint32_t>(tensor.view.type));
    append_number(header, offset);
    offset += round_up(tensor.view.size_bytes(), kDefaultAlignment);
  }
  header.resize(round_up(header.size(), kDefaultAlignment));
  return header;
}

}  // namespace

Writer::Writer(const std::string& path, Metadata metadata, std::vector<Tensor> tensors,
               std::vector<size_t> tensors_per_shard)
    : tensors_(std::move(tensors)) {
  if (tensors_per_shard.empty()) tensors_per_shard = {tensors_.size()};
  const size_t assigned = std::accumulate(tensors_per_shard.begin(), tensors_per_shard.end(), size_t{0});
  if (assigned != tensors_.size()) fail("the shards of {} take {} of {} tensors", path, assigned, tensors_.size());
  for (const std::string_view key : {kAlignmentKey, kShardIndexKey, kShardCountKey, kTensorCountKey}) {
    metadata.erase(key);
  }

  const std::string stem = path.ends_with(".gguf") ? path.substr(0, path.rfind('.')) : path;
  for (ShardName name{stem, 0, static_cast<int>(tensors_per_shard.size())}; name.index < name.count; ++name.index) {
    if (name.count > 1) {
      metadata.set(kShardIndexKey, static_cast<uint16_t>(name.index));
      metadata.set(kShardCountKey, static_cast<uint16_t>(name.count));
      metadata.set(kTensorCountKey, static_cast<int32_t>(tensors_.size()));
    }
    const size_t shard = shards_.size();
    const auto own_tensors = std::span(tensors_).subspan(shard_of_tensor_.size(), tensors_per_shard[shard]);
    shard_of_tensor_.insert(shard_of_tensor_.end(), own_tensors.size(), shard);
    shards_.push_back(std::make_unique<PendingFile>(name.count > 1 ? name.path() : path));
    shards_.back()->write(encode_header(metadata, own_tensors));
    metadata = {};
  }
}

Writer::~Writer() = default;

void Writer::write(std::span<const std::byte> data) {
  static constexpr std::array<std::byte, kDefaultAlignment> kPadding{};
  while (!data.empty()) {
    if (current_tensor_ == tensors_.size()) fail("the GGUF writer got {} bytes after the last tensor", data.size());
    PendingFile& shard = *shards_[shard_of_tensor_[current_tensor_]];
    const size_t size = tensors_[current_tensor_].view.size_bytes();
    const size_t taken = std::min(data.size(), size - written_bytes_);
    shard.write(data.first(taken));
    data = data.subspan(taken);
    written_bytes_ += taken;
    if (written_bytes_ == size) {
      shard.write(std::span(kPadding).first(round_up(size, kDefaultAlignment) - size));
      ++current_tensor_;
      written_bytes_ = 0;
    }
  }
}

void Writer::finish() {
  if (current_tensor_ < tensors_.size()) fail("the GGUF writer lacks data for {}", tensors_[current_tensor_].name);
  for (const auto& shard : shards_) shard->sync();
  // The first shard is the one that programs look for, so it appears last.
  for (; !shards_.empty(); shards_.pop_back()) shards_.back()->commit();
}

void write(const std::string& path, const Model& model, std::vector<size_t> tensors_per_shard) {
  Writer writer(path, model.metadata(), {model.tensors().begin(), model.tensors().end()}, std::move(tensors_per_shard));
  for (const Tensor& tensor : model.tensors()) writer.write({tensor.view.data, tensor.view.size_bytes()});
  writer.finish();
}

}  // namespace basalt::gguf
