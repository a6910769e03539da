#include "backends/cpu/linear.h"

#include <algorithm>

#include "backends/cpu/instruction_set.h"
#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/operations.h"

namespace basalt::cpu {
namespace {

bool is_quantized(const Matrix& matrix) { return type_info(matrix.source.type).block_size > 1; }

size_t panel_bytes_for(const Activations& input) { return input.num_rounded_units > 0 ? panel_bytes(input.width) : 0; }

}  // namespace

Activations take_activations(Context& context, const Step& step, std::span<const Matrix* const> matrices,
                             bool has_floats) {
  Activations activations{.num_tokens = step.num_tokens};
  bool for_quantized = false;
  bool for_floats = false;
  for (const Matrix* matrix : matrices) {
    if (matrix == nullptr) continue;
    activations.width = static_cast<int>(matrix->source.columns);
    (is_quantized(*matrix) ? for_quantized : for_floats) = true;
  }
  const size_t num_tokens = step.num_tokens;
  if (step.phase == Phase::kPrompt && uses_amx()) {
    activations.num_rounded_units = activations.width / kUnitSize * (for_floats ? 2 : 1);
    activations.rounded = context.take<BFloat>(activations.num_rounded_units * activations.rounded_stride());
    for_quantized = for_floats = false;
  }
  if (has_floats || for_floats) activations.values = context.take<float>(num_tokens * activations.width);
  if (for_quantized) activations.segments = context.take<Segment>(num_tokens * activations.num_segments());
  return activations;
}

Context::PerThread<std::byte> take_scratch(Context& context, const Activations& input,
                                           std::span<const Matrix* const> matrices) {
  size_t largest_tile = 0;
  for (const Matrix* matrix : matrices) {
    if (matrix != nullptr && !matrix->packed) largest_tile = std::max(largest_tile, tile_bytes(matrix->source, false));
  }
  return context.take_per_thread<std::byte>(panel_bytes_for(input) + kPanelTiles * largest_tile);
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

TensorView mapped_matrix(const Matrix& stack, int index) {
  const TensorView& all = stack.source;
  return {all.type, all.columns, all.rows, 1, all.row(index * std::max(stack.stride_rows, all.rows))};
}

void multiply(const Rows& rows, const Activations& input, Tokens tokens, float* out, ptrdiff_t out_stride,
              std::byte* scratch) {
  const Matrix& matrix = *rows.matrix;
  const auto size = static_cast<ptrdiff_t>(tile_bytes(matrix.source, matrix.widened));
  const auto run = [&](const std::byte* tiles, int num_tiles) {
    const Product product{matrix.source.type, matrix.widened, tiles, size, num_tiles, input, tokens, out, out_stride};
    if (input.rounded != nullptr) {
      multiply_rounded(product, scratch);
    } else {
      (is_quantized(matrix) ? multiply_quantized : multiply_floats)(product);
    }
  };
  const int first = rows.first / kTileRows;
  const int end = first + ceil_div(rows.count, kTileRows);
  if (matrix.packed) {
    run(matrix.packed.get() + (rows.index * tiles_per_matrix(matrix.source) + first) * size, end - first);
    return;
  }

  // Tiles that are packed on the way meet the same kernels, and so give the same bits.
  std::byte* tiles = scratch + panel_bytes_for(input);
  for (int tile = first; tile < end; tile += kPanelTiles, out += ptrdiff_t{kPanelTiles} * kTileRows) {
    const int num_tiles = std::min(kPanelTiles, end - tile);
    pack_tiles(mapped_matrix(matrix, rows.index), false, tile, tile + num_tiles, tiles);
    run(tiles, num_tiles);
  }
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

// An item is some rows for one batch of tokens. Neighbours in a thread's range go through the kernel together.
void project(Context& context, const Activations& input, std::span<const Project::Target> targets) {
  constexpr int kResultsSize = kBatchTokens * 8 * kTileRows;
  const auto results = context.take_per_thread<float>(kResultsSize);
  const auto scratch = take_scratch(context, input, {});
  const int item_rows = least_rows(input);
  const auto items_of = [&](const Project::Target& target) {
    return static_cast<int>(ceil_div(target.matrix->source.rows, item_rows));
  };
  int per_batch = 0;
  for (const Project::Target& target : targets) per_batch += items_of(target);

  context.for_ranges(ceil_div(input.num_tokens, kBatchTokens) * per_batch, [&](int item, int end, int thread) {
    while (item < end) {
      const int first_token = item / per_batch * kBatchTokens;
      const Tokens tokens{first_token, std::min(kBatchTokens, input.num_tokens - first_token)};
      const Project::Target* target = targets.data();
      int index = item % per_batch;
      for (; index >= items_of(*target); ++target) index -= items_of(*target);

      const int most_rows = std::min(end - item, kResultsSize / item_rows / tokens.count) * item_rows;
      const int first_row = index * item_rows;
      const Rows rows{target->matrix, first_row,
                      std::min(most_rows, static_cast<int>(target->matrix->source.rows) - first_row)};
      const ptrdiff_t stride = round_up(rows.count, kTileRows);
      multiply(rows, input, tokens, results[thread], stride, scratch[thread]);
      for (int t = 0; t < tokens.count; ++t) emit(target->output, first_token + t, rows, results[thread] + t * stride);
      item += ceil_div(rows.count, item_rows);
    }
  });
}

void execute(Context& context, const Step& step, const Project& op) {
  std::array<const Matrix*, Project::kMaxProjections> matrices{};
  std::ranges::transform(op.targets, matrices.begin(), &Project::Target::matrix);
  const Activations input = take_activations(context, step, matrices);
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
