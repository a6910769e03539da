#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "model/allocator.h"
#include "model/checkpoint.h"

namespace basalt::model {

// A checkpoint's weights on a back end. The checkpoint outlives them.
class LoadedWeights : TensorSource {
 public:
  using Progress = std::function<void(size_t loaded_bytes, size_t total_bytes)>;

  // `on_progress` may be empty. `experts` is kProduct or kMapped.
  LoadedWeights(const Checkpoint& checkpoint, Backend& backend, Progress on_progress,
                Backend::Use experts = Backend::Use::kProduct);
  LoadedWeights(const LoadedWeights&) = delete;
  LoadedWeights& operator=(const LoadedWeights&) = delete;

  // What they will take of the back end's memory.
  static size_t size_bytes(const Checkpoint& checkpoint, const Backend& backend, Backend::Use experts);

  const Weights& weights() const { return weights_; }

 private:
  const Matrix* matrix(const TensorSpec& spec) override;
  const float* floats(const TensorSpec& spec) override;
  const float* upload(const std::vector<float>& values);
  Rope make_rope();
  void finish(const StoredTensor& tensor);

  const Checkpoint& checkpoint_;
  Backend& backend_;
  Progress on_progress_;
  std::map<std::string, Backend::Use> uses_;
  size_t loaded_bytes_ = 0;
  size_t total_bytes_ = 0;

  Allocator allocator_;
  std::vector<std::vector<std::byte>> gathered_;  // Sources that the back end still reads.
  std::deque<Matrix> matrices_;
  Weights weights_;
};

}  // namespace basalt::model
