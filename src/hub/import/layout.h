#pragma once

// From the tensors of transformers to those of GGUF, by the steps of llama.cpp's converter, which defines the layout.

#include <map>
#include <string>

#include "hub/import/lazy_tensor.h"
#include "model/geometry.h"

namespace basalt::hub {

using LazyTensors = std::map<std::string, LazyTensor>;  // By GGUF name.

bool has_draft_layer(const Safetensors& weights);

// Leaves out the vision tower, and a head that only repeats the embedding. Throws for a tensor that it does not know.
LazyTensors lay_out(const Safetensors& weights, const model::Geometry& geometry, bool is_head_tied);

}  // namespace basalt::hub
