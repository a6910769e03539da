#pragma once

#include <array>
#include <cmath>

#include "backends/cpu/kernels/vectors.h"
#include "ops/attention.h"

namespace basalt::cpu {

// A Rope at one position, for all the heads there.
class Rotation {
 public:
  Rotation(const Rope& rope, int position) : num_pairs_(rope.num_pairs), pairs_(rope.pairs) {
    for (int i = 0; i < num_pairs_; ++i) {
      const float angle = static_cast<float>(position) * rope.frequencies[i];
      cos_[i] = std::cos(angle) * rope.magnitude;
      sin_[i] = std::sin(angle) * rope.magnitude;
    }
  }

  // out = rope(rms(head))
  void apply(const float* head, int width, const Norm& norm, float* out) const {
    normalize(head, width, norm, 0, out);
    if (pairs_ == Rope::Pairs::kAdjacent) {
      rotate<2>(out, out + 1);
    } else {
      rotate<1>(out, out + num_pairs_);
    }
  }

 private:
  template <ptrdiff_t kStep>
  void rotate(float* first, float* second) const {
    for (int i = 0; i < num_pairs_; ++i) {
      const float a = first[i * kStep];
      const float b = second[i * kStep];
      first[i * kStep] = a * cos_[i] - b * sin_[i];
      second[i * kStep] = a * sin_[i] + b * cos_[i];
    }
  }

  int num_pairs_;
  Rope::Pairs pairs_;
  std::array<float, kMaxHeadWidth / 2> cos_;
  std::array<float, kMaxHeadWidth / 2> sin_;
};

}  // namespace basalt::cpu
