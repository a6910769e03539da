#pragma once

#include <map>
#include <string>
#include <vector>

#include "gguf/model.h"
#include "model/geometry.h"
#include "model/weights.h"

namespace basalt::model {

// A tensor that the model declares, and where the file keeps it.
struct StoredTensor {
  TensorSpec::Role role = TensorSpec::Role::kMatrix;
  TensorView view;
  // From one of the view's matrices to the next. More than view.rows if another tensor's rows lie between them.
  int64_t stride_rows = 0;
};

// A GGUF model that is known to hold exactly the tensors of its geometry, in their shapes. No weights are read.
class Checkpoint {
 public:
  using Tensors = std::map<std::string, StoredTensor, std::less<>>;

  // Throws, naming the key or the tensor that is wrong.
  explicit Checkpoint(gguf::Model file);

  const gguf::Model& file() const { return file_; }
  const Geometry& geometry() const { return geometry_; }
  const Tensors& tensors() const { return tensors_; }

  Checkpoint without_draft_layer() const;

  // Whether the keys announce an MTP block that the file does not hold, as happens with fine-tunes.
  bool lacks_draft_layer() const;
  // The weights that decoding one token reads, less its rows of the embedding and of the n-gram table, and less
  // the MTP layer.
  size_t bytes_per_token() const;

 private:
  gguf::Model file_;
  Geometry geometry_;
  Tensors tensors_;
};

}  // namespace basalt::model
