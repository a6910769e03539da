#pragma once

// A short window is tentative: the sequence may go on from any of its positions, as if the later tokens had never been
// read. Nothing but the next step's position says how many were kept, so drafts are rejected without a word from the
// host. Caches and short histories are indexed by position, and are simply overwritten. The delta rule keeps a journal.

#include <cstdint>

#include "base/portable.h"
#include "ops/operands.h"

namespace basalt {

inline constexpr int kMaxTentative = 16;

BASALT_PORTABLE bool is_tentative(const Step& step) {
  return step.phase == Phase::kDecode && step.num_tokens <= kMaxTentative;
}

// The tentative tokens that a recurrent state has yet to take in. Zeros are an empty journal.
struct alignas(8) Journal {
  int32_t position = 0;
  int32_t num_tokens = 0;

  BASALT_PORTABLE static Journal of(const Step& step, int position) {
    return {position, is_tentative(step) ? step.num_tokens : 0};
  }

  BASALT_PORTABLE int num_kept_before(int next_position) const {
    return next_position - position < num_tokens ? next_position - position : num_tokens;
  }
};

}  // namespace basalt
