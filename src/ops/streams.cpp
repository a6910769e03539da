#include "ops/streams.h"

#include "ops/plain.h"

namespace basalt {

void run_reference(const Step& step, const MixStreams& op) {
  const int64_t size = op.down->source.columns;
  const int64_t width = size / op.num_streams;
  const auto streams = static_cast<float>(op.num_streams);
  for (int64_t t = 0; t < step.num_tokens; ++t) {
    plain::Vector n;
    for (int64_t first = 0; first < size; first += width) {
      const plain::Vector stream = plain::normalized(op.residual + t * size + first, width, op.norm, first);
      n.insert(n.end(), stream.begin(), stream.end());
    }

    plain::Vector low = plain::product(*op.down, n);
    for (float& value : low) value = silu(value / streams);
    const plain::Vector gates = plain::product(*op.up, low);
    for (int64_t i = 0; i < width; ++i) {
      float sum = 0;
      for (int64_t j = i; j < size; j += width) sum += sigmoid(gates[j]) * n[j];
      op.out[t * width + i] = sum / streams;
    }

    if (op.inject == nullptr) continue;
    const plain::Vector logits = plain::product(*op.inject, n);
    for (int c = 0; c < op.num_streams; ++c)
      op.write_weights[t * op.num_streams + c] = 2 * sigmoid(logits[c] / streams);
  }
}

// The history is [slot][channel].
void run_reference(const Step& step, const AddNgrams& op) {
  const int64_t size = int64_t{op.num_streams} * op.width;
  const int length = op.history_length();
  for (int64_t t = 0; t < step.num_tokens; ++t) {
    const int position = *step.position + static_cast<int>(t);
    for (int64_t first = 0; first < size; first += op.width) {
      float* residual = op.residual + t * size + first;
      const plain::Vector key = plain::normalized(op.key + t * size + first, op.width, op.key_norm, first);
      const plain::Vector query = plain::normalized(residual, op.width, op.query_norm, first);
      const float gate = AddNgrams::gate(plain::dot(key.data(), query.data(), op.width), op.width);

      plain::Vector u(op.value + t * op.width, op.value + (t + 1) * op.width);
      for (float& value : u) value *= gate;
      const plain::Vector n = plain::normalized(u.data(), op.width, op.convolution_norm, first);

      for (int i = 0; i < op.width; ++i) {
        const float* taps = op.convolution + (first + i) * op.num_taps;
        const auto past = [&](int p) -> float& { return op.history[op.ring_slot(p) * size + first + i]; };
        float sum = taps[op.num_taps - 1] * n[i];
        for (int tap = 0; tap < op.num_taps - 1; ++tap) sum += taps[tap] * past(position - length + tap * op.dilation);
        past(position) = n[i];
        residual[i] += u[i] + silu(sum);
      }
    }
  }
}

}  // namespace basalt
