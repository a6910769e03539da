#pragma once

// What the operations have in common. An operation is a struct of its operands; its header is the contract, and
// `run_reference` the plain version that judges every back end.
//
// Pointers are to the back end's memory. Activations are float32, [token][value], with no padding. Outputs overlap no
// input unless the contract says so. Back ends leave inputs unchanged and rely on no alignment beyond 16 bytes.

#include <cstddef>
#include <cstdint>
#include <memory>

#include "formats/tensor.h"

namespace basalt {

// Memory of a back end. It stays valid when the back end has gone.
using Buffer = std::shared_ptr<std::byte>;

// A tensor of weights that a back end has loaded. The bytes of `source` outlive it.
struct Matrix {
  TensorView source;
  Buffer packed;            // In the back end's own layout; empty if it reads `source`.
  bool widened = false;     // That layout is a roomy one.
  int64_t stride_rows = 0;  // Of mapped experts that have other rows between them: from one to the next in `source`.
};

enum class Phase : uint8_t {
  // Up to kMaxWindow tokens. Each token's results have the bits that it would get alone, for any thread count.
  kDecode,
  // Any number of tokens. The results are close to those of decoding, and the same on every run.
  kPrompt,
};

inline constexpr int kMaxWindow = 64;

// Consecutive tokens of one sequence.
struct Step {
  int num_tokens = 1;
  Phase phase = Phase::kDecode;
  const int32_t* position = nullptr;  // Of the first token. It is read when a program runs, so that programs repeat.
};

// rms(x) = gain * x / sqrt(mean(x^2) + epsilon). Without a gain, x passes unchanged.
struct Norm {
  const float* gain = nullptr;
  float epsilon = 0;
};

// The input of a product: each token's values, normalized.
struct Input {
  const float* values = nullptr;
  Norm norm = {};
};

// Where a product's result y goes.
struct Output {
  enum class Mode : uint8_t {
    kStore,  // values[t] = y[t]
    kAdd,  // values[t] += y[t]; or with weights, values[t][c] = fma(weights[t][c], y[t], values[t][c]) for each stream
  };

  float* values = nullptr;
  Mode mode = Mode::kStore;
  int num_streams = 1;
  const float* weights = nullptr;
};

}  // namespace basalt
