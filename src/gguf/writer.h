#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "gguf/model.h"

namespace basalt::gguf {

class PendingFile;

// Writes a model whose weights need not fit in memory. Nothing appears under the final names until `finish`.
class Writer {
 public:
  // The tensors give names, types and shapes; their data is not read. `tensors_per_shard`, if it has several entries,
  // splits "NAME.gguf" into "NAME-00001-of-0000N.gguf" and so on.
  Writer(const std::string& path, Metadata metadata, std::vector<Tensor> tensors,
         std::vector<size_t> tensors_per_shard = {});
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer();

  // Appends the next bytes of the tensors' data: in their order, cut anywhere, with no padding.
  void write(std::span<const std::byte> data);

  // Throws unless all the data has been written.
  void finish();

 private:
  std::vector<Tensor> tensors_;
  std::vector<std::unique_ptr<PendingFile>> shards_;
  std::vector<size_t> shard_of_tensor_;
  size_t current_tensor_ = 0;
  size_t written_bytes_ = 0;  // Of the current tensor.
};

// Writes a model that is in memory.
void write(const std::string& path, const Model& model, std::vector<size_t> tensors_per_shard = {});

}  // namespace basalt::gguf
