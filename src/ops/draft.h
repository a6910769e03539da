#pragma once

#include "ops/operands.h"

namespace basalt {

// The input of an MTP layer, from a token's residual of C streams and the embedding of the token after it:
//
//     h     = rms(rms(hidden; final_norm); hidden_norm)           with one mean over all streams
//     out_c = projection * [rms(embedding; embedding_norm) ; h_c]
//
// `out` may be `hidden`. Precision is that of Project.
struct DraftInput {
  int num_streams = 1;
  Norm embedding_norm;
  Norm final_norm;
  Norm hidden_norm;
  const Matrix* projection = nullptr;

  const float* embeddings = nullptr;   // [token][D]
  const float* hidden = nullptr;       // [row][C][D]
  const int32_t* first_row = nullptr;  // The row of the first token, if it is not 0.
  float* out = nullptr;                // [token][C][D]

  int width() const { return static_cast<int>(projection->source.rows); }
};

void run_reference(const Step& step, const DraftInput& op);

}  // namespace basalt
