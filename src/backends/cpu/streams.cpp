#include <algorithm>

#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/linear.h"
#include "backends/cpu/operations.h"

namespace basalt::cpu {

void execute(Context& context, const Step& step, const MixStreams& op) {
  const size_t num_tokens = step.num_tokens;
  const auto size = static_cast<int>(op.down->source.columns);
  const auto rank = static_cast<int>(op.down->source.rows);
  const int width = size / op.num_streams;
  const float share = 1 / static_cast<float>(op.num_streams);

  const Activations normalized = take_activations(context, step, std::array{op.down, op.inject}, true);
  prepare(context, {op.residual, op.norm}, normalized, op.num_streams);
  auto* low = context.take<float>(num_tokens * rank);
  const std::array<Project::Target, 2> targets = {{{op.down, {low}}, {op.inject, {op.write_weights}}}};
  project(context, normalized, std::span(targets).first(op.inject != nullptr ? 2 : 1));

  const Activations hidden = take_activations(context, step, std::array{op.up});
  context.for_each(step.num_tokens, rank, [&](int t, int /*thread*/) {
    float* values = low + ptrdiff_t{t} * rank;
    scale(share, values, rank, values);
    apply_silu(values, rank, values);
    hidden.set(t, 0, values, rank);
    for (int c = t * op.num_streams; c < (t + 1) * op.num_streams && op.inject != nullptr; ++c) {
      op.write_weights[c] = 2 * sigmoid(op.write_weights[c] * share);
    }
  });

  // A thread takes the same rows of every stream's gate, so that it can sum them.
  constexpr int kRows = 4 * kTileRows;
  const auto results = context.take_per_thread<float>(size_t{kBatchTokens} * kRows);
  const auto scratch = take_scratch(context, hidden, {});
  const int num_strips = width / kRows;
  context.for_each(
      ceil_div(step.num_tokens, kBatchTokens) * num_strips, int64_t{kRows} * rank, [&](int item, int thread) {
        const int first_token = item / num_strips * kBatchTokens;
        const Tokens tokens{first_token, std::min(kBatchTokens, step.num_tokens - first_token)};
        const int first = item % num_strips * kRows;
        for (int row = first; row < size; row += width) {
          multiply({op.up, row, kRows}, hidden, tokens, results[thread], kRows, scratch[thread]);
          for (int i = 0; i < tokens.count; ++i) {
            float* gates = results[thread] + ptrdiff_t{i} * kRows;
            gate_by_sigmoid(gates, normalized.values + ptrdiff_t{first_token + i} * size + row, kRows, gates);
            (row == first ? scale : add_scaled)(share, gates, kRows,
                                                op.out + ptrdiff_t{first_token + i} * width + first);
          }
        }
      });
}

// The history is [slot][channel].
void execute(Context& context, const Step& step, const AddNgrams& op) {
  const ptrdiff_t width = op.width;
  const int size = op.num_streams * op.width;
  auto* normalized = context.take<float>(size_t{1} * step.num_tokens * size);
  const auto rows = context.take_per_thread<float>(width);
  context.for_each(step.num_tokens * op.num_streams, 4 * width, [&](int item, int thread) {
    const ptrdiff_t first_gain = item % op.num_streams * width;
    float* residual = op.residual + item * width;
    float* n = normalized + item * width;
    normalize(op.key + item * width, op.width, op.key_norm, first_gain, n);
    normalize(residual, op.width, op.query_norm, first_gain, rows[thread]);
    const float gate = AddNgrams::gate(dot(n, rows[thread], op.width), op.width);
    scale(gate, op.value + item / op.num_streams * width, op.width, n);
    add_scaled(1, n, op.width, residual);
    normalize(n, op.width, op.convolution_norm, first_gain, n);
  });

  constexpr int kStripChannels = 128;
  const auto taps = context.take_per_thread<float>(size_t{kStripChannels} * op.num_taps);
  const auto histories = context.take_per_thread<float>(size_t{kStripChannels} * op.history_length());
  const int position = context.read(step.position);
  const auto sums = context.take_per_thread<float>(size_t{kStripChannels} * step.num_tokens);
  context.for_each(ceil_div(size, kStripChannels), int64_t{kStripChannels} * op.num_taps * step.num_tokens,
                   [&](int strip, int thread) {
                     const ptrdiff_t first = ptrdiff_t{strip} * kStripChannels;
                     const int count = std::min(kStripChannels, size - strip * kStripChannels);
                     const auto slot = [&](int token) {
                       return op.history + ptrdiff_t{op.ring_slot(position + token)} * size + first;
                     };
                     for (int i = 0; i < op.history_length(); ++i) {
                       std::copy_n(slot(i - op.history_length()), count, histories[thread] + ptrdiff_t{i} * count);
                     }
                     for (int t = std::max(0, step.num_tokens - op.ring_length()); t < step.num_tokens; ++t) {
                       std::copy_n(normalized + ptrdiff_t{t} * size + first, count, slot(t));
                     }
                     const Convolution convolution{.num_channels = count,
                                                   .num_taps = op.num_taps,
                                                   .dilation = op.dilation,
                                                   .taps = op.convolution + first * op.num_taps,
                                                   .history = histories[thread],
                                                   .scratch = taps[thread]};
                     convolve(convolution, step.num_tokens, normalized + first, size, sums[thread], kStripChannels);
                     for (ptrdiff_t t = 0; t < step.num_tokens; ++t) {
                       add_scaled(1, sums[thread] + t * kStripChannels, count, op.residual + t * size + first);
                     }
                   });
}

}  // namespace basalt::cpu
