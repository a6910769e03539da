#pragma once

#include <vector>

#include "ops/operands.h"

namespace basalt {

// out[t][c] = row tokens[t] of `table`, for each of `num_streams` streams. Exact.
struct Embed {
  const Matrix* table = nullptr;
  const int32_t* tokens = nullptr;
  int num_streams = 1;
  float* out = nullptr;
};

// output = matrix * input, for up to kMaxProjections matrices on one input, of any formats. Inputs are a multiple of
// 32 wide; a matrix has any number of rows. Any finite input whose result is finite gives a finite result, for
// weights in the range of fp16.
//
// Precision: at least 8-bit activations with a float scale for every 32, and at least 11 bits for float matrices.
// Decoding with a quantized matrix follows ops/arithmetic.h to the bit, if the input has no norm.
struct Project {
  static constexpr int kMaxProjections = 6;

  struct Target {
    const Matrix* matrix = nullptr;
    Output output;
  };

  Input input;
  std::vector<Target> targets;
};

void run_reference(const Step& step, const Embed& op);
void run_reference(const Step& step, const Project& op);

}  // namespace basalt
