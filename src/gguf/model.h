#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "formats/tensor.h"
#include "gguf/metadata.h"

namespace basalt::gguf {

class MappedFile;

struct Tensor {
  std::string name;
  std::vector<int64_t> shape;  // One to four dimensions, the fastest first.
  TensorView view;             // The third and fourth dimensions together make its `count`.
};

// Throws, naming the tensor, unless the shape is positive, whole blocks wide and of a size that can be addressed.
Tensor make_tensor(std::string name, Type type, std::vector<int64_t> shape, const std::byte* data = nullptr);

// Metadata and named tensors, either mapped from files or assembled in memory. Copies share the tensors' memory.
class Model {
 public:
  // Maps a file, or all the parts of a split model given the name of any one. No weights are read, but every tensor
  // is known to lie inside its file. Errors name the file.
  static Model open(const std::string& path);

  Metadata& metadata() { return metadata_; }
  const Metadata& metadata() const { return metadata_; }

  const std::deque<Tensor>& tensors() const { return tensors_; }  // In the order of the files, or of `add`.
  const Tensor* find(std::string_view name) const;                // Null if absent.
  const Tensor& tensor(std::string_view name) const;              // Throws if absent.
  size_t size_bytes() const;                                      // Of all the tensors.

  // Throws if the name is taken. The model keeps `owner`, which holds the tensor's data, alive.
  void add(Tensor tensor, std::shared_ptr<const void> owner);
  // Keeps the other model's files and memory alive, so that its tensors can be added.
  void share_memory(const Model& other);

  // Advice about a tensor, or any range of its rows. It does nothing for memory that is not mapped from a file.
  // The pages leave the process's resident memory. They can still be read, at the price of a fault.
  void release_pages(const TensorView& view) const;
  // A fault reads one page, and nothing ahead of it.
  void expect_random_reads(const TensorView& view) const;
  // Starts reading the pages from the disk, and does not wait for them.
  void prefetch(const TensorView& view) const;

 private:
  Metadata metadata_;
  std::deque<Tensor> tensors_;
  std::map<std::string, size_t, std::less<>> index_by_name_;
  std::vector<std::shared_ptr<const MappedFile>> files_;
  std::vector<std::shared_ptr<const void>> owners_;
};

}  // namespace basalt::gguf
