#include "ops/linear.h"

#include "ops/plain.h"

namespace basalt {

void run_reference(const Step& step, const Embed& op) {
  const TensorView& table = op.table->source;
  const auto width = static_cast<size_t>(table.columns);
  for (int i = 0; i < step.num_tokens * op.num_streams; ++i) {
    decode(table.type, table.row(op.tokens[i / op.num_streams]), {op.out + i * width, width});
  }
}

void run_reference(const Step& step, const Project& op) {
  const int64_t width = op.targets.front().matrix->source.columns;
  for (int t = 0; t < step.num_tokens; ++t) {
    const plain::Vector x = plain::normalized(op.input.values + t * width, width, op.input.norm);
    for (const Project::Target& target : op.targets) plain::emit(target.output, t, plain::product(*target.matrix, x));
  }
}

}  // namespace basalt
