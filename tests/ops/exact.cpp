#include "ops/exact.h"

#include <cmath>

#include "ops/arithmetic.h"

namespace basalt::parity {
namespace {

std::span<const float> input_of(const Input& input, const Matrix& matrix, int token) {
  return {input.values + token * matrix.source.columns, static_cast<size_t>(matrix.source.columns)};
}

std::vector<float> product(const Matrix& matrix, std::span<const float> x, int index = 0) {
  const TensorView& weights = matrix.source;
  std::vector<float> y(weights.rows);
  for (int64_t row = 0; row < weights.rows; ++row) {
    y[row] = decode_product(weights.type, weights.row(index * weights.rows + row), x);
  }
  return y;
}

void add_mlp(const Mlp& mlp, int expert, float weight, std::span<const float> x, std::vector<float>& y) {
  std::vector<float> hidden = product(*mlp.gate, x, expert);
  const std::vector<float> up = product(*mlp.up, x, expert);
  for (size_t i = 0; i < hidden.size(); ++i) hidden[i] = silu(hidden[i]) * up[i];
  const std::vector<float> f = product(*mlp.down, hidden, expert);
  y.resize(f.size());
  for (size_t i = 0; i < y.size(); ++i) y[i] = std::fma(weight, f[i], y[i]);
}

void deliver(const Output& output, int token, const std::vector<float>& y) {
  for (int stream = token * output.num_streams; stream < (token + 1) * output.num_streams; ++stream) {
    float* values = output.values + stream * y.size();
    const float weight = output.weights != nullptr ? output.weights[stream] : 1;
    for (size_t i = 0; i < y.size(); ++i) {
      values[i] = output.mode == Output::Mode::kStore ? y[i] : std::fma(weight, y[i], values[i]);
    }
  }
}

void run_token(const Project& op, int token) {
  for (const auto& [matrix, output] : op.targets) {
    deliver(output, token, product(*matrix, input_of(op.input, *matrix, token)));
  }
}

void run_token(const FeedForward& op, int token) {
  const auto x = input_of(op.input, op.experts ? *op.experts.gate : *op.shared.gate, token);
  std::vector<float> y;
  for (int route = token * op.routes.per_token; route < (token + 1) * op.routes.per_token; ++route) {
    add_mlp(op.experts, op.routes.experts[route], op.routes.weights[route], x, y);
  }
  if (op.shared) add_mlp(op.shared, 0, op.shared_gate != nullptr ? sigmoid(op.shared_gate[token]) : 1, x, y);
  deliver(op.output, token, y);
}

}  // namespace

void run_exactly(const Step& step, const Operation& operation) {
  for (int token = 0; token < step.num_tokens; ++token) {
    if (const auto* project = std::get_if<Project>(&operation)) {
      run_token(*project, token);
    } else {
      run_token(std::get<FeedForward>(operation), token);
    }
  }
}

}  // namespace basalt::parity
