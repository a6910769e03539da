#pragma once

// The steps of a product that several operations share.

#include <span>

#include "backends/cpu/context.h"
#include "backends/cpu/kernels/product.h"
#include "ops/linear.h"

namespace basalt::cpu {

// A thread multiplies at most this many tokens at once, so that their activations stay in its second-level cache.
inline constexpr int kBatchTokens = 128;

// Room for the input of `matrices`, of which some may be absent. With `has_floats` it has floats even if they need
// none.
Activations take_activations(Context& context, const Step& step, std::span<const Matrix* const> matrices,
                             bool has_floats = false);

// Room for each thread to multiply `input` by any of `matrices`.
Context::PerThread<std::byte> take_scratch(Context& context, const Activations& input,
                                           std::span<const Matrix* const> matrices);

// Normalizes and quantizes. Each of a token's `num_streams` parts has its own mean and gains.
void prepare(Context& context, const Input& input, const Activations& to, int num_streams = 1);

// Some rows of one matrix of a stack. The first is the first of a tile.
struct Rows {
  const Matrix* matrix = nullptr;
  int first = 0;
  int count = 0;
  int index = 0;
};

// The rows that are worth multiplying on their own.
inline int least_rows(const Activations& input) {
  return input.num_rounded_units > 0 ? kPanelTiles * kTileRows : kTileRows;
}

// One matrix of a stack that was not packed.
TensorView mapped_matrix(const Matrix& stack, int index);

// out[i][row] = rows * token i. It writes whole tiles.
void multiply(const Rows& rows, const Activations& input, Tokens tokens, float* out, ptrdiff_t out_stride,
              std::byte* scratch);

// Sends `y`, the results of `rows` for one token, to the output.
void emit(const Output& output, ptrdiff_t token, const Rows& rows, const float* y);

void project(Context& context, const Activations& input, std::span<const Project::Target> targets);

}  // namespace basalt::cpu
