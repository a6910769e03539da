#include "ops/draft.h"

#include "ops/plain.h"

namespace basalt {

void run_reference(const Step& step, const DraftInput& op) {
  const int64_t width = op.width();
  const int64_t size = op.num_streams * width;
  const int64_t first_row = op.first_row != nullptr ? *op.first_row : 0;
  for (int64_t t = 0; t < step.num_tokens; ++t) {
    const plain::Vector finished = plain::normalized(op.hidden + (first_row + t) * size, size, op.final_norm);
    const plain::Vector hidden = plain::normalized(finished.data(), size, op.hidden_norm);
    for (int64_t c = 0; c < op.num_streams; ++c) {
      plain::Vector joined = plain::normalized(op.embeddings + t * width, width, op.embedding_norm);
      joined.insert(joined.end(), hidden.begin() + c * width, hidden.begin() + (c + 1) * width);
      plain::emit({op.out}, t * op.num_streams + c, plain::product(*op.projection, joined));
    }
  }
}

}  // namespace basalt
