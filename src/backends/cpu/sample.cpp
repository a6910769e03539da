#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <numeric>

#include "backends/cpu/kernels/ranking.h"
#include "backends/cpu/operations.h"

namespace basalt::cpu {
namespace {

class Sampler {
 public:
  Sampler(Context& context, const Sample& op)
      : context_(context),
        op_(op),
        num_chunks_(ceil_div(op.vocabulary_size, kChunkSize)),
        scores_(context.take<float>(op.vocabulary_size)),
        masses_(context.take<float>(op.vocabulary_size)),
        keys_(context.take<uint64_t>(op.vocabulary_size)),
        winners_(context.take<uint64_t>(num_chunks_)),
        histograms_(context.take<Histogram>(context.num_threads())) {}

  int32_t draw(const float* logits, int position) {
    position_ = position;
    const SamplingRule& rule = *op_.rule;
    const uint64_t best = best_of_chunks([&](int first, int size) {
      const uint64_t key = score_logits(rule, logits + first, op_.counts + first, size, scores_ + first);
      return key == 0 ? UINT64_MAX : key - first;  // A key holds its index negated.
    });
    if (best == UINT64_MAX) return Sample::kNotFinite;
    if (rule.temperature <= 0) return rank_index(best);
    best_ = rank_value(best);
    return rank_index(rule.top_k > 0 && rule.top_k < op_.vocabulary_size ? draw_from_top() : draw_from_all());
  }

 private:
  static constexpr int kChunkSize = 4096;

  // The mass of all tokens, by the leading bits of each one's mass as a float: 32 buckets for a doubling.
  static constexpr int kBucketShift = 18;
  static constexpr int kNumBuckets = 32 * 32 + 1;
  using Histogram = std::array<uint64_t, kNumBuckets>;

  // Of a mass from 1 to 2^32.
  static uint32_t bucket_of(float mass) {
    return std::min<uint32_t>((std::bit_cast<uint32_t>(mass) - std::bit_cast<uint32_t>(1.0F)) >> kBucketShift,
                              kNumBuckets - 1);
  }

  template <class Body>
  void for_chunks(const Body& body) {
    context_.for_each(num_chunks_, kChunkSize, [&](int chunk, int thread) {
      body(chunk * kChunkSize, std::min(kChunkSize, op_.vocabulary_size - chunk * kChunkSize), thread);
    });
  }

  template <class Body>
  uint64_t best_of_chunks(const Body& best_of) {
    for_chunks([&](int first, int size, int /*thread*/) { winners_[first / kChunkSize] = best_of(first, size); });
    return *std::max_element(winners_, winners_ + num_chunks_);
  }

  uint64_t mass_of(uint64_t key) const { return op_.rule->mass(rank_value(key), best_); }

  uint64_t perturbed(int32_t token) const {
    return rank_key(op_.rule->perturbed(scores_[token], best_, position_, token), token);
  }

  // The best of `keys` that reach the mass together.
  std::span<uint64_t> nucleus(std::span<uint64_t> keys, uint64_t mass) const {
    std::ranges::sort(keys, std::greater{});
    size_t count = 0;
    for (uint64_t kept = 0; kept < mass && count < keys.size(); ++count) kept += mass_of(keys[count]);
    return keys.first(count);
  }

  uint64_t draw_from_top() const {
    const SamplingRule& rule = *op_.rule;
    const std::span top = select_best({scores_, scores_ + op_.vocabulary_size}, rule.top_k, keys_);
    uint64_t total = 0;
    for (const uint64_t key : top) total += mass_of(key);
    uint64_t winner = 0;
    for (const uint64_t key : nucleus(top, rule.nucleus_mass(total))) {
      if (mass_of(key) >= rule.least_mass()) winner = std::max(winner, perturbed(rank_index(key)));
    }
    return winner;
  }

  // Sorts only the bucket where the nucleus ends, and returns its last key.
  uint64_t end_of_nucleus() const {
    Histogram& all = histograms_[0];
    for (int thread = 1; thread < context_.num_threads(); ++thread) {
      std::ranges::transform(all, histograms_[thread], all.begin(), std::plus{});
    }
    uint64_t missing = op_.rule->nucleus_mass(std::accumulate(all.begin(), all.end(), uint64_t{0}));
    uint32_t bucket = kNumBuckets - 1;
    for (; bucket > 0 && all[bucket] < missing; --bucket) missing -= all[bucket];

    uint64_t* end = keys_;
    for (int i = 0; i < op_.vocabulary_size; ++i) {
      if (bucket_of(masses_[i]) == bucket && masses_[i] >= 1) *end++ = rank_key(scores_[i], i);
    }
    return end == keys_ ? 0 : nucleus({keys_, end}, missing).back();
  }

  uint64_t draw_from_all() {
    std::fill_n(histograms_, context_.num_threads(), Histogram{});
    for_chunks([&](int first, int size, int thread) {
      weigh_scores(*op_.rule, scores_ + first, best_, size, masses_ + first);
      for (const float mass : std::span(masses_ + first, size)) {
        if (mass >= 1) histograms_[thread][bucket_of(mass)] += static_cast<int64_t>(mass);
      }
    });
    const uint64_t last = end_of_nucleus();
    const auto least = static_cast<float>(std::max<uint64_t>(op_.rule->least_mass(), 1));
    return best_of_chunks([&](int first, int size) {
      uint64_t winner = 0;
      for (int i = first; i < first + size; ++i) {
        if (rank_key(scores_[i], i) >= last && masses_[i] >= least) winner = std::max(winner, perturbed(i));
      }
      return winner;
    });
  }

  Context& context_;
  const Sample& op_;
  int position_ = 0;
  int num_chunks_;
  float best_ = 0;
  float* scores_;
  float* masses_;
  uint64_t* keys_;
  uint64_t* winners_;
  Histogram* histograms_;  // One for each thread.
};

}  // namespace

void execute(Context& context, const Step& step, const Sample& op) {
  Sampler sampler(context, op);
  context.once([&] {
    op.draw_in_turn(step, [&](const float* logits, int position) { return sampler.draw(logits, position); });
  });
}

}  // namespace basalt::cpu
