#pragma once

#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "engine/make_backend.h"
#include "engine/sequence.h"
#include "model/loader.h"

namespace basalt::test {

// A model on a back end, with one pool of pages for the sequences that are added. The checkpoint outlives it.
class LoadedModel {
 public:
  LoadedModel(const model::Checkpoint& checkpoint, std::unique_ptr<Backend> backend, int num_positions,
              Backend::Use experts = Backend::Use::kProduct)
      : checkpoint_(checkpoint),
        backend_(std::move(backend)),
        weights_(checkpoint, *backend_, {}, experts),
        allocator_(*backend_),
        pool_(checkpoint.geometry(), num_positions, Type::kF16, *backend_, allocator_) {}

  Sequence& add(SequenceLimits limits) {
    return sequences_.emplace_back(checkpoint_, weights_.weights(), *backend_, pool_, limits);
  }

  void remove_sequences() { sequences_.clear(); }

  // Of the first tokens that were read last.
  std::vector<float> logits(Sequence& sequence, int num_tokens) const {
    std::vector<float> rows(static_cast<size_t>(num_tokens) * checkpoint_.geometry().vocabulary_size);
    sequence.compute_logits(0, num_tokens);
    sequence.copy_logits(rows);
    return rows;
  }

 private:
  const model::Checkpoint& checkpoint_;
  std::unique_ptr<Backend> backend_;
  model::LoadedWeights weights_;
  model::Allocator allocator_;
  model::PagePool pool_;
  std::deque<Sequence> sequences_;
};

}  // namespace basalt::test
