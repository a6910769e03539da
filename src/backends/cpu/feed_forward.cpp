#include <algorithm>
#include <cstdlib>
#include <functional>
#include <numeric>

#include "backends/cpu/kernels/ranking.h"
#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/linear.h"
#include "backends/cpu/operations.h"
#include "backends/host/pages.h"

namespace basalt::cpu {
namespace {

constexpr int kHiddenScratch = 2 * kBatchTokens * 4 * kUnitSize;

// The tokens that pass through an Mlp, grouped by expert. Each passage has a slot for its hidden values and results.
//
// The two halves of the Mlp are loops over items, each kUnitSize rows for one group, since hidden values are quantized
// by units.
class Passages {
 public:
  // Without routes, every token passes through the only expert. Without an Mlp there are no passages.
  Passages(Context& context, const Step& step, const Activations& input, const Mlp& mlp, const Routes& routes)
      : mlp_(mlp),
        input_(input),
        per_token_(!mlp ? 0 : std::max(routes.per_token, 1)),
        num_slots_(step.num_tokens * per_token_),
        num_rows_(!mlp ? 0 : static_cast<int>(mlp.down->source.rows)),
        tokens_(context.take<int32_t>(num_slots_)),
        slots_(context.take<int32_t>(num_slots_)),
        groups_(context.take<Group>(num_slots_)),
        hidden_(take_activations(context, {num_slots_, step.phase}, std::array{mlp.down})),
        results_(context.take<float>(num_slots_ * results_stride())),
        input_scratch_(take_scratch(context, input, std::array{mlp.gate, mlp.up})),
        hidden_scratch_(take_scratch(context, hidden_, std::array{mlp.down})) {
    if (!mlp) return;
    context.once([&] { group(routes.experts); });
    for (const Matrix* stack : {mlp.gate, mlp.up, mlp.down}) {
      if (!stack->packed) request_from_disk(context, *stack);
    }
  }

  int per_token() const { return per_token_; }
  int num_groups() const { return num_groups_; }
  int hidden_items_per_group() const { return hidden_.width / kUnitSize; }
  int result_items_per_group() const { return ceil_div(num_rows_, kUnitSize); }

  // These two take items [begin, end) of one group. The first needs room for the group's input, and kHiddenScratch
  // floats.
  void compute_hidden(int index, int begin, int end, int thread, Activations gathered, float* scratch) const {
    const auto [expert, slots] = groups_[index];
    const int32_t* listed = tokens_ + slots.first;
    const bool are_consecutive = listed[slots.count - 1] - listed[0] == slots.count - 1;
    gathered.num_tokens = slots.count;
    if (!are_consecutive) gathered.gather(input_, listed);
    const Activations& input = are_consecutive ? input_ : gathered;
    const Tokens tokens = {are_consecutive ? listed[0] : 0, slots.count};

    const int most_rows = kHiddenScratch / 2 / slots.count / kUnitSize * kUnitSize;
    for (int first = begin * kUnitSize; first < end * kUnitSize; first += most_rows) {
      const int count = std::min(most_rows, end * kUnitSize - first);
      float* gates = scratch;
      float* values = scratch + slots.count * count;
      multiply({mlp_.gate, first, count, expert}, input, tokens, gates, count, input_scratch_[thread]);
      multiply({mlp_.up, first, count, expert}, input, tokens, values, count, input_scratch_[thread]);
      gate_by_silu(gates, values, slots.count * count, values);
      for (int i = 0; i < slots.count; ++i) hidden_.set(slots.first + i, first, values + i * count, count);
    }
  }

  void compute_results(int index, int begin, int end, int thread) const {
    const auto [expert, slots] = groups_[index];
    const int first = begin * kUnitSize;
    multiply({mlp_.down, first, std::min(end * kUnitSize, num_rows_) - first, expert}, hidden_, slots,
             results_ + slots.first * results_stride() + first, results_stride(), hidden_scratch_[thread]);
  }

  const float* results(int token, int route) const {
    return results_ + slots_[token * per_token_ + route] * results_stride();
  }

 private:
  // Up to kBatchTokens consecutive slots of one expert.
  struct Group {
    int expert;
    Tokens slots;
  };

  // An odd number of cache lines, so that a group's rows fall in different sets of the cache.
  ptrdiff_t results_stride() const { return round_up(num_rows_, kUnitSize) + kTileRows; }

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
        groups_[num_groups_++] = {expert, {first, std::min(kBatchTokens, end - first)}};
      }
    }
    for (int route = 0; route < num_slots_; ++route) {
      slots_[route] = starts[expert_of(route)]++;
      tokens_[slots_[route]] = route / per_token_;
    }
  }

  // All at once, and no more than is needed. Page faults would read their surroundings too, and one after another.
  void request_from_disk(Context& context, const Matrix& stack) const {
    context.for_ranges(num_groups_, [&](int begin, int end, int /*thread*/) {
      for (const Group& group : std::span(groups_ + begin, groups_ + end)) {
        const TensorView matrix = mapped_matrix(stack, group.expert);
        read_ahead({matrix.data, matrix.size_bytes()});
      }
    });
  }

  Mlp mlp_;
  Activations input_;
  int per_token_;
  int num_slots_;
  int num_rows_;
  int num_groups_ = 0;
  int32_t* tokens_;  // Of each slot.
  int32_t* slots_;   // Of each route.
  Group* groups_;
  Activations hidden_;
  float* results_;
  Context::PerThread<std::byte> input_scratch_;
  Context::PerThread<std::byte> hidden_scratch_;
};

// Calls `body(passages, group, begin, end, thread)` on the items of all groups. The shared expert's are the largest, so
// they come last, where threads that have finished take them first.
template <class Body>
void for_items(Context& context, const Passages& routed, const Passages& shared, int (Passages::*per_group)() const,
               const Body& body) {
  const int num_routed = routed.num_groups() * (routed.*per_group)();
  const auto run = [&](int item, int end, int thread) {
    while (item < end) {
      const Passages& passages = item < num_routed ? routed : shared;
      const auto [group, first] = std::div(item < num_routed ? item : item - num_routed, (passages.*per_group)());
      const int count = std::min(end - item, (passages.*per_group)() - first);
      body(passages, group, first, first + count, thread);
      item += count;
    }
  };
  context.for_ranges(num_routed + shared.num_groups() * (shared.*per_group)(), run,
                     ((num_routed > 0 ? routed : shared).*per_group)());
}

void sum_results(Context& context, const Step& step, const FeedForward& op, const Passages& routed,
                 const Passages& shared) {
  constexpr int kItemRows = 128;
  const Matrix* down = op.experts ? op.experts.down : op.shared.down;
  const auto num_rows = static_cast<int>(down->source.rows);
  const int per_token = ceil_div(num_rows, kItemRows);
  const auto sums = context.take_per_thread<float>(num_rows);
  const auto run = [&](int begin, int end, int thread) {
    const int t = begin / per_token;
    const int first = begin % per_token * kItemRows;
    const Rows rows{down, first, std::min((end - begin) * kItemRows, num_rows - first)};
    float* y = sums[thread];
    std::fill_n(y, rows.count, 0);
    for (int route = 0; route < routed.per_token(); ++route) {
      add_scaled(op.routes.weights[t * routed.per_token() + route], routed.results(t, route) + first, rows.count, y);
    }
    if (op.shared) {
      add_scaled(op.shared_gate != nullptr ? sigmoid(op.shared_gate[t]) : 1, shared.results(t, 0) + first, rows.count,
                 y);
    }
    emit(op.output, t, rows, y);
  };
  context.for_ranges(step.num_tokens * per_token, run, per_token);
}

}  // namespace

void execute(Context& context, const Step& step, const FeedForward& op) {
  const std::array first_matrices = {op.experts.gate, op.experts.up, op.shared.gate, op.shared.up};
  const Activations input = take_activations(context, step, first_matrices);
  prepare(context, op.input, input);
  const Passages routed(context, step, input, op.experts, op.routes);
  const Passages shared(context, step, input, op.shared, {});

  auto* gathered = context.take<Activations>(context.num_threads());
  for (int thread = 0; thread < context.num_threads(); ++thread) {
    const Step group = {op.experts ? std::min(step.num_tokens, kBatchTokens) : 0, step.phase};
    const Activations room = take_activations(context, group, first_matrices);
    context.once([&] { gathered[thread] = room; });
  }
  const auto scratch = context.take_per_thread<float>(kHiddenScratch);
  for_items(context, routed, shared, &Passages::hidden_items_per_group,
            [&](const Passages& passages, int group, int begin, int end, int thread) {
              passages.compute_hidden(group, begin, end, thread, gathered[thread], scratch[thread]);
            });
  for_items(context, routed, shared, &Passages::result_items_per_group, std::mem_fn(&Passages::compute_results));
  sum_results(context, step, op, routed, shared);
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
