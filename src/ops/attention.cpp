#include "ops/attention.h"

#include <algorithm>
#include <functional>

#include "formats/encode.h"
#include "ops/plain.h"
#include "ops/sample.h"

namespace basalt {
namespace {

plain::Vector prepared_head(const float* head, int64_t width, const Norm& norm, const Rope& rope, int position) {
  plain::Vector x = plain::normalized(head, width, norm);
  for (int i = 0; i < rope.num_pairs; ++i) {
    const double angle = static_cast<float>(position) * rope.frequencies[i];
    const double cos = std::cos(angle) * rope.magnitude;
    const double sin = std::sin(angle) * rope.magnitude;
    const bool adjacent = rope.pairs == Rope::Pairs::kAdjacent;
    const int first = adjacent ? 2 * i : i;
    const int second = first + (adjacent ? 1 : rope.num_pairs);
    const float a = x[first];
    const float b = x[second];
    x[first] = static_cast<float>(a * cos - b * sin);
    x[second] = static_cast<float>(a * sin + b * cos);
  }
  return x;
}

std::vector<int> visible_positions(const Selection& selection, int64_t token, int position) {
  std::vector<int> positions;
  int tail = 0;
  if (selection.blocks != nullptr) {
    const int whole_blocks = (position + 1) / selection.block_size;
    for (int i = 0; i < std::min(whole_blocks, selection.budget); ++i) {
      const int first = selection.blocks[token * selection.budget + i] * selection.block_size;
      for (int p = first; p < first + selection.block_size; ++p) positions.push_back(p);
    }
    tail = whole_blocks * selection.block_size;
  }
  for (int p = tail; p <= position; ++p) positions.push_back(p);
  return positions;
}

// The cache holds floats, so only Q8_0 rounds them.
void store(Type type, std::span<const float> head, float* out) {
  if (type != Type::kQ8_0) {
    std::ranges::copy(head, out);
    return;
  }
  std::vector<std::byte> blocks(row_bytes(type, std::ssize(head)));
  encode(type, head, blocks.data());
  decode(type, blocks.data(), {out, head.size()});
}

}  // namespace

void run_reference(const Step& step, const SelectBlocks& op) {
  const int64_t width = op.head_width;
  const int block_size = op.selection.block_size;
  const auto recent_key = [&](int position) { return op.recent_keys + position % SelectBlocks::kRecentKeys * width; };
  const auto block_key = [&](int block) {
    return reinterpret_cast<float*>(op.block_keys) + op.pages.page_of(block * block_size) * op.numbers_per_page() +
           block % op.blocks_per_page() * width;
  };
  for (int t = 0; t < step.num_tokens; ++t) {
    const int position = *step.position + t;
    const int whole_blocks = (position + 1) / block_size;
    std::copy_n(op.keys + t * width, width, recent_key(position));
    if ((position + 1) % block_size == 0) {
      plain::Vector mean(width);
      for (int64_t i = 0; i < block_size * width; ++i)
        mean[i % width] += recent_key(position + 1 - block_size)[i] / static_cast<float>(block_size);
      std::ranges::copy(prepared_head(mean.data(), width, op.key_norm, op.rope, position + 1 - block_size),
                        block_key(whole_blocks - 1));
    }
    if (op.selection.blocks == nullptr) continue;

    plain::Vector scores(whole_blocks);
    for (int head = t * op.num_heads; head < (t + 1) * op.num_heads; ++head) {
      const plain::Vector query = prepared_head(op.queries + head * width, width, op.query_norm, op.rope, position);
      for (int b = 0; b < whole_blocks; ++b) scores[b] += std::max(0.0F, plain::dot(query.data(), block_key(b), width));
    }

    std::vector<uint64_t> keys(whole_blocks);
    for (int b = 0; b < whole_blocks; ++b) keys[b] = rank_key(scores[b], b);
    std::ranges::sort(keys, std::greater{});
    keys.resize(std::min(whole_blocks, op.selection.budget));
    std::ranges::sort(keys, {}, rank_index);
    std::ranges::transform(keys, op.selection.blocks + int64_t{t} * op.selection.budget, rank_index);
  }
}

// A page is [position][KV head][key, value][head_width].
void run_reference(const Step& step, const Attend& op) {
  const int64_t width = op.head_width;
  const auto cached_key = [&](int position, int kv_head) {
    return reinterpret_cast<float*>(op.cache) + op.pages.page_of(position) * op.numbers_per_page() +
           (position % kPageSize * op.num_kv_heads + kv_head) * width * 2;
  };
  for (int t = 0; t < step.num_tokens; ++t) {
    const int position = *step.position + t;
    for (int g = 0; g < op.num_kv_heads; ++g) {
      const int64_t first = (t * op.num_kv_heads + g) * width;
      store(op.cache_type, prepared_head(op.keys + first, width, op.key_norm, op.rope, position),
            cached_key(position, g));
      store(op.cache_type, std::span(op.values + first, width), cached_key(position, g) + width);
    }
    if (op.out == nullptr) continue;

    const std::vector<int> positions = visible_positions(op.selection, t, position);
    for (int h = 0; h < op.num_heads; ++h) {
      const int g = h / (op.num_heads / op.num_kv_heads);
      const int64_t first = (t * op.num_heads + h) * width;
      const float* raw = op.queries + (op.gated ? 2 * first : first);
      const plain::Vector query = prepared_head(raw, width, op.query_norm, op.rope, position);

      std::vector<double> scores(positions.size());
      std::ranges::transform(positions, scores.begin(), [&](int p) {
        return plain::dot(query.data(), cached_key(p, g), width) / std::sqrt(width);
      });
      const double best = std::ranges::max(scores);
      std::vector<double> sum(width);
      double total = 0;
      for (size_t s = 0; s < positions.size(); ++s) {
        const double weight = std::exp(scores[s] - best);
        const float* value = cached_key(positions[s], g) + width;
        for (int64_t i = 0; i < width; ++i) sum[i] += weight * value[i];
        total += weight;
      }
      for (int64_t i = 0; i < width; ++i) {
        op.out[first + i] = static_cast<float>(sum[i] / total) * (op.gated ? sigmoid(raw[width + i]) : 1);
      }
    }
  }
}

}  // namespace basalt
