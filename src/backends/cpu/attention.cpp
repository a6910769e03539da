#include <algorithm>
#include <bit>

#include "backends/cpu/kernels/softmax.h"
#include "backends/cpu/operations.h"
#include "backends/cpu/rope.h"
#include "formats/encode.h"

namespace basalt::cpu {
namespace {

// A page is [KV head][keys, values][position][width]. Queries are kept as [KV head][token][head of its group].
class Attention {
 public:
  Attention(Context& context, const Step& step, const Attend& op)
      : context_(context),
        step_(step),
        op_(op),
        position_(context.read(step.position)),
        width_(op.head_width),
        row_bytes_(row_bytes(op.cache_type, width_)),
        group_size_(op.num_heads / op.num_kv_heads),
        num_queries_(step.num_tokens * op.num_heads),
        most_spans_(step.phase == Phase::kDecode ? kMostSpans : 1),
        queries_(context.take<float>(num_queries_ * width_)),
        sums_(context.take<float>(width_ * num_queries_ * most_spans_)),
        gathered_(context.take<Gathered>(size_t{1} * num_queries_ * most_spans_)) {}

  void run() {
    context_.for_each(step_.num_tokens, op_.num_heads * width_, [&](int t, int /*thread*/) { append(t); });
    if (op_.out == nullptr) return;
    const int num_dense = step_.phase == Phase::kPrompt ? attend_densely() : 0;
    attend_by_token(num_dense);
    context_.for_each(num_queries_, width_ * num_spans(step_.num_tokens - 1),
                      [&](int item, int /*thread*/) { finish(item / op_.num_heads, item % op_.num_heads); });
  }

 private:
  // In decoding, threads share a token's positions as spans. These depend on nothing but the number of positions.
  static constexpr int kMostSpans = 32;
  static constexpr int kLeastSpan = 128;

  CachedHead cached(ptrdiff_t kv_head) const {
    const size_t head_bytes = row_bytes_ * 2 * kPageSize;
    return {op_.head_width, op_.cache_type, row_bytes_, head_bytes * op_.num_kv_heads, op_.cache + kv_head * head_bytes,
            op_.pages};
  }

  void store(const float* head, std::byte* row) const {
    if (op_.cache_type == Type::kF16) {
      round_to_halves(head, op_.head_width, reinterpret_cast<Half*>(row));
    } else {
      encode(op_.cache_type, std::span(head, width_), row);
    }
  }

  int first_query(int kv_head, int t) const { return (kv_head * step_.num_tokens + t) * group_size_; }

  Visible visible(int t) const {
    const Selection& selection = op_.selection;
    const int length = position_ + t + 1;
    if (selection.blocks == nullptr) return {.count = length};
    const int num_blocked = std::min(length / selection.block_size, selection.budget) * selection.block_size;
    return {.blocks = selection.blocks + ptrdiff_t{t} * selection.budget,
            .block_bits = std::countr_zero(static_cast<unsigned>(selection.block_size)),
            .num_blocked = num_blocked,
            .tail = length - length % selection.block_size,
            .count = num_blocked + length % selection.block_size};
  }

  int num_spans(int t) const { return std::min(most_spans_, ceil_div(visible(t).count, kLeastSpan)); }

  // Results are [span][query].
  Gathered* open_results(int span, int first, int count) const {
    const ptrdiff_t begin = ptrdiff_t{span} * num_queries_ + first;
    for (ptrdiff_t i = begin; i < begin + count; ++i) gathered_[i].sum = sums_ + i * width_;
    return gathered_ + begin;
  }

  const float* raw_query(ptrdiff_t t, int head) const {
    return op_.queries + (t * op_.num_heads + head) * width_ * (op_.gated ? 2 : 1);
  }

  void append(int t) const {
    const Rotation rotation(op_.rope, position_ + t);
    for (int kv_head = 0; kv_head < op_.num_kv_heads; ++kv_head) {
      const ptrdiff_t from = (t * op_.num_kv_heads + kv_head) * width_;
      std::array<float, kMaxHeadWidth> key;
      rotation.apply(op_.keys + from, op_.head_width, op_.key_norm, key.data());
      store(key.data(), cached(kv_head).key(position_ + t));
      store(op_.values + from, cached(kv_head).value(position_ + t));
      if (op_.out == nullptr) continue;

      float* queries = queries_ + first_query(kv_head, t) * width_;
      for (int i = 0; i < group_size_; ++i) {
        rotation.apply(raw_query(t, kv_head * group_size_ + i), op_.head_width, op_.query_norm, queries + i * width_);
      }
      scale(1 / std::sqrt(static_cast<float>(width_)), queries, group_size_ * op_.head_width, queries);
    }
  }

  // Takes the tokens of a prompt that see every position, and returns their number.
  int attend_densely() const {
    int num_tokens = step_.num_tokens;
    if (op_.selection.blocks != nullptr) {
      num_tokens = std::clamp((op_.selection.budget + 1) * op_.selection.block_size - 1 - position_, 0, num_tokens);
    }
    const auto scratch = context_.take_per_thread<float>(QueryBlock::scratch_size(width_));
    const int num_blocks = ceil_div(num_tokens * group_size_, QueryBlock::kMaxQueries);
    context_.for_each(num_blocks * op_.num_kv_heads, QueryBlock::kMaxQueries * width_, [&](int item, int thread) {
      const int kv_head = item % op_.num_kv_heads;
      const int first = item / op_.num_kv_heads * QueryBlock::kMaxQueries;
      const int query = first_query(kv_head, 0) + first;
      const QueryBlock block{.queries = queries_ + query * width_,
                             .num_queries = std::min(QueryBlock::kMaxQueries, num_tokens * group_size_ - first),
                             .first_query = position_ * group_size_ + first,
                             .group_size = group_size_};
      attend_by_lanes(cached(kv_head), block, scratch[thread], open_results(0, query, block.num_queries));
    });
    return num_tokens;
  }

  // Items are [KV head][span][token], so that the tokens of a window find a span in the cache.
  void attend_by_token(int first_token) const {
    const int num_tokens = step_.num_tokens - first_token;
    int most_spans = 0;
    for (int t = first_token; t < step_.num_tokens; ++t) most_spans = std::max(most_spans, num_spans(t));
    const int64_t span_size = width_ * group_size_ * std::min(kLeastSpan, position_ + step_.num_tokens);

    context_.for_each(op_.num_kv_heads * most_spans * num_tokens, span_size / 4, [&](int item, int /*thread*/) {
      const int t = first_token + item % num_tokens;
      const int span = item / num_tokens % most_spans;
      const int kv_head = item / num_tokens / most_spans;
      if (span >= num_spans(t)) return;
      const Visible positions = visible(t);
      const auto start = [&](int64_t index) { return static_cast<int>(positions.count * index / num_spans(t)); };
      const int query = first_query(kv_head, t);
      attend_by_rows(cached(kv_head), queries_ + query * width_, group_size_, positions, start(span), start(span + 1),
                     open_results(span, query, group_size_));
    });
  }

  void finish(int t, int head) const {
    const int count = num_spans(t);
    const auto part = [&](ptrdiff_t span) -> const Gathered& {
      return gathered_[span * num_queries_ + first_query(head / group_size_, t) + head % group_size_];
    };
    float best = part(0).best;
    for (int span = 1; span < count; ++span) best = std::max(best, part(span).best);

    float* out = op_.out + (t * op_.num_heads + head) * width_;
    float total = 0;
    for (int span = 0; span < count; ++span) {
      const float fade = std::exp(part(span).best - best);
      total += fade * part(span).total;
      (span == 0 ? scale : add_scaled)(fade, part(span).sum, op_.head_width, out);
    }
    scale(1 / total, out, op_.head_width, out);
    if (op_.gated) gate_by_sigmoid(raw_query(t, head) + width_, out, op_.head_width, out);
  }

  Context& context_;
  const Step& step_;
  const Attend& op_;
  int position_;
  ptrdiff_t width_;
  size_t row_bytes_;
  int group_size_;
  int num_queries_;
  int most_spans_;
  float* queries_;
  float* sums_;
  Gathered* gathered_;
};

}  // namespace

void execute(Context& context, const Step& step, const Attend& op) { Attention(context, step, op).run(); }

}  // namespace basalt::cpu
