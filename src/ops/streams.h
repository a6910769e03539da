#pragma once

// Operations on a residual of C streams, [token][C][D].

#include "ops/arithmetic.h"
#include "ops/tentative.h"

namespace basalt {

inline constexpr int kMaxStreams = 8;

// The read of a hyper-connection:
//
//     n_c = rms(residual_c)                        each stream on its own, with its D of the C * D gains
//     g   = sigmoid(up * silu((down * n) / C))
//     out = (1 / C) * sum over c of g_c * n_c
//     write_weights = 2 * sigmoid((inject * n) / C)
//
// The write is an Output with those weights. Precision is that of Project. D is a multiple of 64 and of the block
// sizes of `down` and `inject`, so that each stream has whole blocks.
struct MixStreams {
  const float* residual = nullptr;
  int num_streams = 0;
  Norm norm;
  const Matrix* down = nullptr;
  const Matrix* up = nullptr;
  const Matrix* inject = nullptr;  // Absent in the final mixer, which writes nothing back.
  float* out = nullptr;
  float* write_weights = nullptr;  // [token][C]
};

// Adds a token's hashed n-gram embedding, already projected to a key for each stream and one value:
//
//     s_c = rms(key_c; key_norm) . rms(residual_c; query_norm) / sqrt(D)
//     u_c = sigmoid(sign(s_c) * sqrt(max(|s_c|, 1e-6))) * value
//     n_p = rms(u_c; convolution_norm) for each stream, at position p
//     residual += u + silu(sum over taps i of convolution[channel][i] * n at p - (num_taps - 1 - i) * dilation)
struct AddNgrams {
  int num_streams = 0;
  int width = 0;  // D
  int num_taps = 0;
  int dilation = 0;
  Norm key_norm;  // Each has C * D gains.
  Norm query_norm;
  Norm convolution_norm;
  const float* convolution = nullptr;
  const float* key = nullptr;    // [token][C][D]
  const float* value = nullptr;  // [token][D]
  float* history = nullptr;      // history_size() floats in the back end's order; zero before the first token.
  float* residual = nullptr;

  // The factor of the value, from the dot product of key and query.
  BASALT_PORTABLE static float gate(float dot, int width) {
    const float s = dot / std::sqrt(static_cast<float>(width));
    return sigmoid(s == 0 ? 0 : std::copysign(std::sqrt(std::abs(s) < 1e-6F ? 1e-6F : std::abs(s)), s));
  }

  BASALT_PORTABLE int history_length() const { return (num_taps - 1) * dilation; }
  // The history is a ring by position, in which a tentative step overwrites nothing that its own tokens need.
  BASALT_PORTABLE int ring_length() const { return history_length() + kMaxTentative; }
  BASALT_PORTABLE int ring_slot(int position) const { return (position + ring_length()) % ring_length(); }
  size_t history_size() const { return static_cast<size_t>(ring_length()) * num_streams * width; }
};

void run_reference(const Step& step, const MixStreams& op);
void run_reference(const Step& step, const AddNgrams& op);

}  // namespace basalt
