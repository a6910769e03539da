#include <algorithm>
#include <functional>
#include <numeric>

#include "backends/cpu/kernels/ranking.h"
#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/linear.h"
#include "backends/cpu/operations.h"

namespace basalt::cpu {
namespace {

// The tokens that pass through an Mlp, grouped by expert. Each passage has a slot, where its hidden values are kept.
class Passages {
 public:
  // Up to kBatchTokens consecutive slots of one expert.
  struct Group {
    int expert;
    int first_slot;
    int count;
  };

  // Without routes, every token passes through the only expert. Without an Mlp there are no passages.
  Passages(Context& context, const Step& step, const Mlp& mlp, const Routes& routes)
      : mlp_(mlp),
        per_token_(!mlp ? 0 : std::max(routes.per_token, 1)),
        num_slots_(step.num_tokens * per_token_),
        tokens_(context.take<int32_t>(num_slots_)),
        slots_(context.take<int32_t>(num_slots_)),
        groups_(context.take<Group>(num_slots_)),
        hidden_(take_activations(context, num_slots_, std::array{mlp.down})) {
    if (mlp) context.once([&] { group(routes.experts); });
  }

  int num_slots() const { return num_slots_; }
  int per_token() const { return per_token_; }
  int slot(int token, int route) const { return slots_[token * per_token_ + route]; }

  // The hidden values are made by units, which are what is quantized together.
  int num_units() const { return num_groups_ * (hidden_.width / kUnitSize); }

  // Takes as many of the units [begin, end) as belong to one group and fit the scratch, and returns their number.
  int compute_hidden(int begin, int end, const Activations& input, float* scratch) const {
    const int per_group = hidden_.width / kUnitSize;
    const Group& group = groups_[begin / per_group];
    const int num_units = std::min({end - begin, per_group - begin % per_group, kBatchTokens / group.count});
    const int first = begin % per_group * kUnitSize;
    const int count = num_units * kUnitSize;
    const Tokens tokens{group.first_slot, group.count, tokens_};
    float* gates = scratch;
    float* values = scratch + group.count * count;
    multiply({mlp_.gate, first, count, group.expert}, input, tokens, gates, count);
    multiply({mlp_.up, first, count, group.expert}, input, tokens, values, count);
    gate_by_silu(gates, values, group.count * count, values);
    for (int i = 0; i < group.count; ++i) hidden_.set(group.first_slot + i, first, values + i * count, count);
    return num_units;
  }

  // out[slot][row], for some rows of the down matrices.
  void compute_results(int first_row, int num_rows, float* out, ptrdiff_t stride) const {
    for (const Group& group : std::span(groups_, num_groups_)) {
      multiply({mlp_.down, first_row, num_rows, group.expert}, hidden_, {group.first_slot, group.count},
               out + group.first_slot * stride, stride);
    }
  }

 private:
  // A counting sort, so an expert's tokens stay in order.
  void group(const int32_t* experts) {
    const auto expert_of = [&](int route) { return experts != nullptr ? experts[route] : 0; };
    const auto num_experts = static_cast<int>(mlp_.gate->source.count);
    std::array<int, kMaxExperts + 1> starts;
    std::fill_n(starts.begin(), num_experts + 1, 0);
    for (int route = 0; route < num_slots_; ++route) ++starts[expert_of(route) + 1];
    for (int expert = 0; expert < num_experts; ++expert) {
      const int end = starts[expert + 1] += starts[expert];
      for (int first = starts[expert]; first < end; first += kBatchTokens) {
        groups_[num_groups_++] = {expert, first, std::min(kBatchTokens, end - first)};
      }
    }
    for (int route = 0; route < num_slots_; ++route) {
      slots_[route] = starts[expert_of(route)]++;
      tokens_[slots_[route]] = route / per_token_;
    }
  }

  Mlp mlp_;
  int per_token_;
  int num_slots_;
  int num_groups_ = 0;
  int32_t* tokens_;  // Of each slot.
  int32_t* slots_;   // Of each route.
  Group* groups_;
  Activations hidden_;
};

// A thread takes some rows of the output through all the experts, so that it can sum them in the order of the routes.
void sum_experts(Context& context, const Step& step, const FeedForward& op, const Passages& routed,
                 const Passages& shared) {
  // With many tokens, few rows, whose results stay in the cache. With few, long runs of each expert's weights.
  const int num_slots = routed.num_slots() + shared.num_slots();
  const int most_rows = kTileRows * std::clamp(4096 / num_slots, 2, 64);
  const auto scratch = context.take_per_thread<float>(size_t{1} * most_rows * (num_slots + 1));
  const Matrix* down = op.experts ? op.experts.down : op.shared.down;

  context.for_ranges(tiles_per_matrix(down->source), [&](int first_tile, int end_tile, int thread) {
    const int end = std::min(end_tile * kTileRows, static_cast<int>(down->source.rows));
    for (int first = first_tile * kTileRows; first < end; first += most_rows) {
      const Rows rows{down, first, std::min(most_rows, end - first)};
      const ptrdiff_t stride = round_up(rows.count, kTileRows);
      float* y = scratch[thread];
      float* of_routed = y + stride;
      float* of_shared = of_routed + routed.num_slots() * stride;
      routed.compute_results(first, rows.count, of_routed, stride);
      shared.compute_results(first, rows.count, of_shared, stride);

      for (int t = 0; t < step.num_tokens; ++t) {
        std::fill_n(y, rows.count, 0);
        for (int route = 0; route < routed.per_token(); ++route) {
          const float weight = op.routes.weights[t * routed.per_token() + route];
          add_scaled(weight, of_routed + routed.slot(t, route) * stride, rows.count, y);
        }
        if (op.shared) {
          add_scaled(op.shared_gate != nullptr ? sigmoid(op.shared_gate[t]) : 1, of_shared + t * stride, rows.count, y);
        }
        emit(op.output, t, rows, y);
      }
    }
  });
}

}  // namespace

void execute(Context& context, const Step& step, const FeedForward& op) {
  const Activations input = take_activations(context, step.num_tokens,
                                             std::array{op.experts.gate, op.experts.up, op.shared.gate, op.shared.up});
  prepare(context, op.input, input);
  const Passages routed(context, step, op.experts, op.routes);
  const Passages shared(context, step, op.shared, {});

  // The shared expert has the largest items, so it comes first.
  const auto scratch = context.take_per_thread<float>(size_t{2} * kBatchTokens * kUnitSize);
  context.for_ranges(shared.num_units() + routed.num_units(), [&](int begin, int end, int thread) {
    const int split = shared.num_units();
    while (begin < std::min(end, split)) begin += shared.compute_hidden(begin, end, input, scratch[thread]);
    while (begin < end) begin += routed.compute_hidden(begin - split, end - split, input, scratch[thread]);
  });
  sum_experts(context, step, op, routed, shared);
}

void execute(Context& context, const Step& step, const Route& op) {
  const int count = op.routes.per_token;
  const auto keys = context.take_per_thread<uint64_t>(op.num_experts);
  context.for_each(step.num_tokens, int64_t{4} * op.num_experts, [&](ptrdiff_t t, int thread) {
    const std::span logits(op.logits + t * op.num_experts, op.num_experts);
    const std::span best = select_best(logits, count, keys[thread]);
    std::ranges::sort(best, std::greater{});

    int32_t* experts = op.routes.experts + t * count;
    float* weights = op.routes.weights + t * count;
    std::ranges::transform(best, experts, rank_index);
    for (int i = 0; i < count; ++i) weights[i] = exponential(logits[experts[i]] - logits[experts[0]]);
    const float total = std::accumulate(weights, weights + count, 0.0F);
    for (int i = 0; i < count; ++i) weights[i] /= total;
  });
}

}  // namespace basalt::cpu
