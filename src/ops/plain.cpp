#include "ops/plain.h"

#include <cmath>

namespace basalt::plain {

float dot(const float* a, const float* b, int64_t size) {
  double sum = 0;
  for (int64_t i = 0; i < size; ++i) sum += static_cast<double>(a[i]) * b[i];
  return static_cast<float>(sum);
}

Vector normalized(const float* x, int64_t size, const Norm& norm, int64_t first_gain) {
  Vector result(x, x + size);
  if (norm.gain == nullptr) return result;
  const float factor = 1 / std::sqrt(dot(x, x, size) / static_cast<float>(size) + norm.epsilon);
  for (int64_t i = 0; i < size; ++i) result[i] *= factor * norm.gain[first_gain + i];
  return result;
}

Vector product(const Matrix& matrix, const Vector& x, int index) {
  const TensorView& weights = matrix.source;
  Vector row(weights.columns);
  Vector y(weights.rows);
  for (int64_t r = 0; r < weights.rows; ++r) {
    decode(weights.type, weights.row(index * weights.rows + r), row);
    y[r] = dot(row.data(), x.data(), weights.columns);
  }
  return y;
}

void emit(const Output& output, int64_t token, const Vector& y) {
  for (int64_t stream = token * output.num_streams; stream < (token + 1) * output.num_streams; ++stream) {
    const float weight = output.weights != nullptr ? output.weights[stream] : 1;
    float* values = output.values + stream * y.size();
    for (size_t i = 0; i < y.size(); ++i) {
      values[i] = output.mode == Output::Mode::kStore ? y[i] : std::fma(weight, y[i], values[i]);
    }
  }
}

}  // namespace basalt::plain
