#pragma once

#include <array>
#include <bit>
#include <cmath>

#include "ops/arithmetic.h"
#include "ops/tentative.h"

namespace basalt {

// The rules of sampling, as functions that every back end shares.
struct SamplingRule {
  float temperature = 0;  // 0 takes the highest score.
  int32_t top_k = 0;      // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  float repeat_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  uint64_t seed = 0;

  BASALT_PORTABLE bool has_penalties() const {
    return repeat_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }

  // A token's logit after the penalties for having been sampled `count` times.
  BASALT_PORTABLE float score(float logit, int32_t count) const {
    if (count == 0) return logit;
    const float scaled = logit > 0 ? logit / repeat_penalty : logit * repeat_penalty;
    return scaled - presence_penalty - frequency_penalty * static_cast<float>(count);
  }

  // A token's probability relative to the best one's, in units of 2^-32, so that sums do not depend on their order.
  BASALT_PORTABLE uint64_t mass(float score, float best) const {
    return static_cast<uint64_t>(exponential((score - best) / temperature) * 0x1p32F);
  }

  BASALT_PORTABLE uint64_t least_mass() const { return static_cast<uint64_t>(min_p * 0x1p32F); }

  // The mass that the best tokens must reach together.
  BASALT_PORTABLE uint64_t nucleus_mass(uint64_t total) const {
    const auto share = static_cast<uint64_t>(static_cast<double>(top_p) * static_cast<double>(total));
    return share == 0 ? 1 : share;
  }

  // A score under Gumbel noise. The highest is a draw from the softmax, and it depends on no earlier draw.
  BASALT_PORTABLE float perturbed(float score, float best, int32_t position, int32_t token) const {
    const uint64_t bits = mix_bits(mix_bits(seed) ^ (static_cast<uint64_t>(position) << 32 | token));
    const float uniform = (static_cast<float>(bits >> 24) + 0.5F) * 0x1p-40F * (1 - 0x1p-24F);
    return (score - best) / temperature - std::log(-std::log1p(-uniform));
  }
};

// A number that orders candidates by value, and equal values by the lower index first. NaN has a place too.
BASALT_PORTABLE uint64_t rank_key(float value, int32_t index) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.0F);  // Makes -0 equal to 0.
  return uint64_t{(bits >> 31) != 0 ? ~bits : bits | 0x80000000} << 32 | ~static_cast<uint32_t>(index);
}
BASALT_PORTABLE int32_t rank_index(uint64_t key) { return static_cast<int32_t>(~key); }
BASALT_PORTABLE float rank_value(uint64_t key) {
  const auto bits = static_cast<uint32_t>(key >> 32);
  return std::bit_cast<float>((bits >> 31) != 0 ? bits & 0x7FFFFFFF : ~bits);
}

// Draws the token that follows each of a window's tokens in turn, for as long as it draws the window's own next token,
// which is a draft. So the tokens drawn are those of decoding one at a time. There are at most kMaxTentative.
//
// In the order of rank_key over the scores, a draw keeps the top_k best, of those the fewest that reach the nucleus
// mass, and of those the ones with the least mass or more, and with any mass at all. The highest perturbed score wins,
// at the position that the new token will have.
struct Sample {
  static constexpr int32_t kNotFinite = -1;  // Drawn if a logit is NaN or infinite. It ends the draws.
  static constexpr int32_t kUnreached = -2;

  // What an MTP layer needs to know of the window.
  struct Verdict {
    int32_t first_position;
    int32_t last_position;  // Of the last token that was kept.
    int32_t last_index;
    alignas(16) std::array<int32_t, kMaxTentative> followers;  // The tokens drawn, and then zeros.
  };

  const float* logits = nullptr;  // [token][vocabulary_size]
  int vocabulary_size = 0;
  const SamplingRule* rule = nullptr;
  int32_t* counts = nullptr;  // How often each token has been drawn, for the penalties. Each draw adds to them.
  // An MTP layer guesses one position further ahead, under that position's noise, and its guess is not counted.
  bool is_guess = false;

  const int32_t* drafts = nullptr;   // The window's tokens after its first.
  const uint8_t* is_last = nullptr;  // For each token of the vocabulary, whether the draws end with it in any case.

  int32_t* drawn = nullptr;  // [token]. It may be a mailbox.
  // Where the sequence goes on: the last token drawn, or 0 for kNotFinite, and the position after the last one kept.
  int32_t* next_token = nullptr;
  int32_t* next_position = nullptr;  // It may be the step's own.
  Verdict* verdict = nullptr;        // Optional.

  BASALT_PORTABLE int noise_position(int position) const { return position + (is_guess ? 2 : 1); }

  BASALT_PORTABLE bool goes_on(int index, int num_tokens, int32_t token) const {
    return index + 1 < num_tokens && token == drafts[index] && is_last[token] == 0;
  }

  // Writes all results of one token of the window but the counts. `is_end` is set for the last token kept.
  BASALT_PORTABLE void record(int first_position, int index, int32_t token, bool is_end) const {
    const int32_t valid = token < 0 ? 0 : token;
    drawn[index] = token;
    if (verdict != nullptr) verdict->followers[index] = valid;
    if (!is_end) return;
    *next_token = valid;
    *next_position = first_position + index + 1;
    if (verdict == nullptr) return;
    verdict->first_position = first_position;
    verdict->last_position = first_position + index;
    verdict->last_index = index;
  }

  // The whole operation on a host, given `draw(logits, noise position)`.
  template <class Draw>
  void draw_in_turn(const Step& step, Draw draw) const {
    const int position = *step.position;
    bool is_reached = true;
    for (int t = 0; t < step.num_tokens; ++t) {
      const int32_t token = is_reached
                                ? draw(logits + static_cast<size_t>(t) * vocabulary_size, noise_position(position + t))
                                : kUnreached;
      if (token >= 0 && !is_guess) ++counts[token];
      const bool is_end = is_reached && !goes_on(t, step.num_tokens, token);
      record(position, t, token, is_end);
      is_reached = is_reached && !is_end;
    }
  }
};

void run_reference(const Step& step, const Sample& op);

}  // namespace basalt
