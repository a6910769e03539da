#include <algorithm>

#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/operations.h"

namespace basalt::cpu {

// Each stream of a token is a token of the product.
void execute(Context& context, const Step& step, const DraftInput& op) {
  const ptrdiff_t width = op.width();
  const int size = op.num_streams * op.width();
  const ptrdiff_t first_row = op.first_row != nullptr ? context.read(op.first_row) : 0;
  auto* joined = context.take<float>(size_t{2} * size * step.num_tokens);
  const auto rows = context.take_per_thread<float>(size);
  context.for_each(step.num_tokens, size, [&](ptrdiff_t t, int thread) {
    normalize(op.hidden + (first_row + t) * size, size, op.final_norm, 0, rows[thread]);
    normalize(rows[thread], size, op.hidden_norm, 0, rows[thread]);
    for (ptrdiff_t c = 0; c < op.num_streams; ++c) {
      float* out = joined + 2 * (t * size + c * width);
      normalize(op.embeddings + t * width, op.width(), op.embedding_norm, 0, out);
      std::copy_n(rows[thread] + c * width, width, out + width);
    }
  });
  execute(context, {step.num_tokens * op.num_streams, step.phase}, Project{{joined}, {{op.projection, {op.out}}}});
}

}  // namespace basalt::cpu
