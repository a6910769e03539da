#include "backends/cpu/linear.h"

#include <algorithm>

#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/operations.h"

namespace basalt::cpu {
namespace {

bool is_quantized(const Matrix& matrix) { return type_info(matrix.source.type).block_size > 1; }

}  // namespace

Activations take_activations(Context& context, int num_tokens, std::span<const Matrix* const> matrices,
                             bool has_floats) {
  Activations activations{.num_tokens = num_tokens};
  bool has_quantized = false;
  for (const Matrix* matrix : matrices) {
    if (matrix == nullptr) continue;
    activations.width = static_cast<int>(matrix->source.columns);
    (is_quantized(*matrix) ? has_quantized : has_floats) = true;
  }
  const size_t width = activations.width;
  if (has_floats) activations.values = context.take<float>(num_tokens * width);
  if (has_quantized) activations.segments = context.take<Segment>(num_tokens * ceil_div(width, kSegmentSize));
  return activations;
}

void prepare(Context& context, const Input& input, const Activations& to, int num_streams) {
  const int width = to.width / num_streams;
  const auto rows = context.take_per_thread<float>(width);
  context.for_each(to.num_tokens * num_streams, width, [&](int item, int thread) {
    const int first = item % num_streams * width;
    const float* x = input.values + ptrdiff_t{item} * width;
    if (input.norm.gain != nullptr) {
      normalize(x, width, input.norm, first, rows[thread]);
      x = rows[thread];
    }
    to.set(item / num_streams, first, x, width);
  });
}

void multiply(const Rows& rows, const Activations& input, Tokens tokens, float* out, ptrdiff_t out_stride) {
  const TensorView& shape = rows.matrix->source;
  const size_t first_tile = size_t{1} * rows.index * tiles_per_matrix(shape) + rows.first / kTileRows;
  const Product product{.type = shape.type,
                        .widened = rows.matrix->widened,
                        .tiles = rows.matrix->packed.get() + first_tile * tile_bytes(shape, rows.matrix->widened),
                        .num_tiles = ceil_div(rows.count, kTileRows),
                        .input = input,
                        .tokens = tokens,
                        .out = out,
                        .out_stride = out_stride};
  (is_quantized(*rows.matrix) ? multiply_quantized : multiply_floats)(product);
}

void emit(const Output& output, ptrdiff_t token, const Rows& rows, const float* y) {
  for (ptrdiff_t stream = token * output.num_streams; stream < (token + 1) * output.num_streams; ++stream) {
    float* values = output.values + stream * rows.matrix->source.rows + rows.first;
    if (output.mode == Output::Mode::kStore) {
      std::copy_n(y, rows.count, values);
    } else {
      add_scaled(output.weights != nullptr ? output.weights[stream] : 1, y, rows.count, values);
    }
  }
}

// An item is one tile for one batch of tokens. Neighbours in a thread's range go through the kernel together.
void project(Context& context, const Activations& input, std::span<const Project::Target> targets) {
  constexpr int kResultsSize = kBatchTokens * 4 * kTileRows;
  const auto results = context.take_per_thread<float>(kResultsSize);
  int num_tiles = 0;
  for (const Project::Target& target : targets) num_tiles += tiles_per_matrix(target.matrix->source);

  context.for_ranges(ceil_div(input.num_tokens, kBatchTokens) * num_tiles, [&](int item, int end, int thread) {
    while (item < end) {
      const int first_token = item / num_tiles * kBatchTokens;
      const Tokens tokens{first_token, std::min(kBatchTokens, input.num_tokens - first_token)};
      const Project::Target* target = targets.data();
      int tile = item % num_tiles;
      for (; tile >= tiles_per_matrix(target->matrix->source); ++target)
        tile -= tiles_per_matrix(target->matrix->source);

      const int most_rows = std::min(end - item, kResultsSize / kTileRows / tokens.count) * kTileRows;
      const int first_row = tile * kTileRows;
      const Rows rows{target->matrix, first_row,
                      std::min(most_rows, static_cast<int>(target->matrix->source.rows) - first_row)};
      const ptrdiff_t stride = round_up(rows.count, kTileRows);
      multiply(rows, input, tokens, results[thread], stride);
      for (int t = 0; t < tokens.count; ++t) emit(target->output, tokens[t], rows, results[thread] + t * stride);
      item += ceil_div(rows.count, kTileRows);
    }
  });
}

void execute(Context& context, const Step& step, const Project& op) {
  std::array<const Matrix*, Project::kMaxProjections> matrices{};
  std::ranges::transform(op.targets, matrices.begin(), &Project::Target::matrix);
  const Activations input = take_activations(context, step.num_tokens, matrices);
  prepare(context, op.input, input);
  project(context, input, op.targets);
}

void execute(Context& context, const Step& step, const Embed& op) {
  const TensorView& table = op.table->source;
  const size_t width = table.columns;
  context.for_each(step.num_tokens, table.columns, [&](size_t t, int /*thread*/) {
    float* out = op.out + t * op.num_streams * width;
    decode(table.type, table.row(op.tokens[t]), {out, width});
    for (int stream = 1; stream < op.num_streams; ++stream) std::copy_n(out, width, out + stream * width);
  });
}

}  // namespace basalt::cpu
