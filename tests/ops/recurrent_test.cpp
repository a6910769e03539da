// DeltaRule, AddNgrams and DraftInput.

#include <limits>

#include "ops/parity.h"

namespace basalt::parity {
namespace {

constexpr double kFloat32Tolerance = 5e-5;
constexpr double kHalfTolerance = 2e-3;  // A few roundings to 11 bits.

Rig::Problem delta_rule(const DeltaRule& shape, bool with_nan = false) {
  return [=](Rig& rig) -> std::vector<Operation> {
    DeltaRule op = shape;
    const int width = op.num_value_heads * op.head_width;
    op.convolution = rig.constant(rig.random(static_cast<size_t>(op.num_channels()) * op.num_taps, 0.5F));
    // Heads that remember for hundreds of tokens, and heads that forget at once.
    std::vector<float> rates(op.num_value_heads);
    for (size_t head = 0; head < rates.size(); ++head)
      rates[head] = head % 3 == 2 ? -8 : head % 3 == 1 ? -0.2F : -0.003F;
    op.decay_rate = rig.constant(rates);
    op.decay_bias = rig.constant(rig.random(op.num_value_heads));
    op.norm = rig.norm(op.head_width);

    std::vector<float> qkv = rig.random_rows(op.num_channels());
    if (with_nan) qkv[op.num_channels() - 1] = std::numeric_limits<float>::quiet_NaN();
    std::vector<float> alpha = rig.random_rows(op.num_value_heads);
    alpha[5] = 30;  // Past where softplus is linear.
    op.qkv = rig.input(qkv);
    op.z = rig.input(rig.random_rows(width));
    op.alpha = rig.input(alpha);
    op.beta = rig.input(rig.random_rows(op.num_value_heads, 2));
    op.state = rig.state(op.state_size());
    op.out = rig.output(
        {.name = "out", .width = width, .tolerance = kFloat32Tolerance, .rounded_prompt_tolerance = kHalfTolerance});
    return {op};
  };
}

DeltaRule delta_shape(int num_key_heads, int num_value_heads, int head_width, int num_taps, DeltaRule::Gate gate) {
  DeltaRule op;
  op.num_key_heads = num_key_heads;
  op.num_value_heads = num_value_heads;
  op.head_width = head_width;
  op.num_taps = num_taps;
  op.gate = gate;
  return op;
}

TEST_P(Parity, DeltaRule) {
  using enum DeltaRule::Gate;
  for (const DeltaRule& op :
       {delta_shape(1, 1, 32, 2, kSigmoid), delta_shape(2, 4, 32, 4, kSilu), delta_shape(3, 3, 64, 3, kSilu),
        delta_shape(2, 6, 64, 4, kSigmoid), delta_shape(1, 3, 128, 4, kSilu), delta_shape(16, 48, 128, 4, kSigmoid)}) {
    check({str("{}/{} heads of {}, {} taps", op.num_key_heads, op.num_value_heads, op.head_width, op.num_taps),
           op.num_value_heads > 8 ? 26 : 300},
          delta_rule(op));
  }
  check({"NaN", 30}, delta_rule(delta_shape(2, 4, 32, 4, kSilu), true));
}

Rig::Problem add_ngrams(int num_streams, int width, int num_taps, int dilation) {
  return [=](Rig& rig) -> std::vector<Operation> {
    const int total = num_streams * width;
    AddNgrams op = {num_streams, width, num_taps, dilation, rig.norm(total), rig.norm(total), rig.norm(total)};
    op.convolution = rig.constant(rig.random(static_cast<size_t>(total) * num_taps, 0.5F));
    op.key = rig.input(rig.random_rows(total));
    op.value = rig.input(rig.random_rows(width));
    op.history = rig.state(op.history_size());
    op.residual = rig.output({"residual", total, kFloat32Tolerance}, rig.random_rows(total));
    return {op};
  };
}

TEST_P(Parity, AddNgrams) {
  check({"4x2560, 4 taps 3 apart", 30}, add_ngrams(4, 2560, 4, 3));
  check({"4x64, 4 taps 3 apart", 300}, add_ngrams(4, 64, 4, 3));
  check({"1x96, 2 taps 1 apart", 70}, add_ngrams(1, 96, 2, 1));
  check({"8x32, 3 taps 2 apart", 70}, add_ngrams(kMaxStreams, 32, 3, 2));
}

Rig::Problem draft_input(int num_streams, int width, bool has_final_norm) {
  return [=](Rig& rig) -> std::vector<Operation> {
    const int total = num_streams * width;
    float* residual = rig.output({"residual", total, kHalfTolerance}, rig.random_rows(total, 3));
    return {DraftInput{num_streams, rig.norm(width), has_final_norm ? rig.norm(total, 2) : Norm{}, rig.norm(total),
                       rig.matrix(Type::kF16, 2 * width, width), rig.input(rig.random_rows(width, 5)), residual,
                       nullptr, residual}};
  };
}

TEST_P(Parity, DraftInput) {
  check({"1x1056 after a final norm", 70, 3}, draft_input(1, 1056, true));
  check({"4x320", 70, 5}, draft_input(4, 320, false));
  check({"8x64, in parts", 600, 7}, draft_input(kMaxStreams, 64, false));
}

}  // namespace
}  // namespace basalt::parity
