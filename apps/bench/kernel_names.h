#pragma once

// The rows of `bench kernels`, which their names describe in full:
//
//     dequantize/TYPE/INxOUT                 a matrix expanded to fp16, on a GPU
//     matvec/TYPE/INxOUT/tN                  a matrix times a window of N tokens
//     matmul/TYPE/INxOUT/tN                  the same for a prompt
//     experts/GATEUP+DOWN[/KofE/INxOUT]/tN   a routed layer, K of E experts a token; by default 10of512/2560x640.
//                                            Up to 64 tokens are a window, and more a prompt.
//     experts/.../tN/skewed                  a prompt with half its routes on 20 experts, and most experts empty

#include <string>
#include <vector>

#include "ops/operands.h"

namespace basalt::app {

struct Kernel {
  // Skewed routes go in turn to the busy experts and to a quarter of all.
  static constexpr int kBusyExperts = 20;

  struct Weights {
    Type type = Type::kF32;
    int columns = 0;
    int rows = 0;
    int num_experts = 0;  // 0 for a single matrix.
    Type down_type = Type::kF32;

    bool operator==(const Weights&) const = default;
  };

  Weights weights;
  int num_tokens = 1;
  Phase phase = Phase::kDecode;
  int routes_per_token = 0;
  bool skewed = false;
  bool expands = false;  // Instead of multiplying.

  bool has_experts() const { return weights.num_experts > 0; }
  int output_width() const { return has_experts() ? weights.columns : weights.rows; }
  double num_flops() const;
  std::string name() const;
};

// Each of `wanted` is a whole name, or a prefix of standard rows; with none, all the standard rows. The CPU's have
// shorter prompts. Rows that share weights are adjacent.
std::vector<Kernel> select_kernels(const std::vector<std::string>& wanted, bool on_gpu);

}  // namespace basalt::app
