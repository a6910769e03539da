// A page of block keys is a matrix in F16 tiles, with a block in each row, so that scoring is a product.

#include <algorithm>
#include <numeric>

#include "backends/cpu/kernels/product.h"
#include "backends/cpu/kernels/ranking.h"
#include "backends/cpu/kernels/softmax.h"
#include "backends/cpu/operations.h"
#include "backends/cpu/rope.h"

namespace basalt::cpu {
namespace {

constexpr int kBatchTokens = 16;

// The tile that holds a block's key.
Half* tile_of(const SelectBlocks& op, int block) {
  return reinterpret_cast<Half*>(op.block_keys) +
         op.pages.page_of(block * op.selection.block_size) * op.numbers_per_page() +
         ptrdiff_t{block % op.blocks_per_page() / kTileRows} * kTileRows * op.head_width;
}

void append_keys(Context& context, const Step& step, const SelectBlocks& op, int position) {
  const ptrdiff_t width = op.head_width;
  const int block_size = op.selection.block_size;
  const int first_block = position / block_size;
  const int end = position + step.num_tokens;
  const auto recent_key = [&](int p) { return op.recent_keys + p % SelectBlocks::kRecentKeys * width; };
  context.for_each(end / block_size - first_block, 4 * width, [&](int item, int /*thread*/) {
    const int block = first_block + item;
    std::array<float, kMaxHeadWidth> key{};
    for (int p = block * block_size; p < (block + 1) * block_size; ++p) {
      const float* raw = p < position ? recent_key(p) : op.keys + (p - position) * width;
      add_scaled(1 / static_cast<float>(block_size), raw, op.head_width, key.data());
    }
    Rotation(op.rope, block * block_size).apply(key.data(), op.head_width, op.key_norm, key.data());

    std::array<Half, kMaxHeadWidth> halves;
    round_to_halves(key.data(), op.head_width, halves.data());
    Half* row = tile_of(op, block) + block % kTileRows;
    for (ptrdiff_t i = 0; i < width; ++i) row[i * kTileRows] = halves[i];
  });
  context.once([&] {
    for (int p = std::max(position, end - SelectBlocks::kRecentKeys); p < end; ++p) {
      std::copy_n(op.keys + (p - position) * width, width, recent_key(p));
    }
  });
}

}  // namespace

void execute(Context& context, const Step& step, const SelectBlocks& op) {
  const int position = context.read(step.position);
  append_keys(context, step, op, position);
  if (op.selection.blocks == nullptr) return;

  const Selection& selection = op.selection;
  const ptrdiff_t width = op.head_width;
  const int page_blocks = op.blocks_per_page();
  const ptrdiff_t most_blocks = ptrdiff_t{op.pages.count} * page_blocks;
  const int batch_size = std::min(kBatchTokens, step.num_tokens);
  const Activations queries{batch_size * op.num_heads, op.head_width,
                            context.take<float>(width * batch_size * op.num_heads)};
  auto* scores = context.take<float>(batch_size * most_blocks);
  const auto products = context.take_per_thread<float>(static_cast<size_t>(page_blocks) * queries.num_tokens);
  const auto keys = context.take_per_thread<uint64_t>(most_blocks);
  const auto num_blocks = [&](int t) { return (position + t + 1) / selection.block_size; };

  for (int first = 0; first < step.num_tokens; first += batch_size) {
    const int count = std::min(batch_size, step.num_tokens - first);
    const int num_seen = num_blocks(first + count - 1);
    const int num_scored = num_seen > selection.budget ? num_seen : 0;

    context.for_each(num_scored > 0 ? count : 0, op.num_heads * width, [&](int t, int /*thread*/) {
      const Rotation rotation(op.rope, position + first + t);
      for (int head = t * op.num_heads; head < (t + 1) * op.num_heads; ++head) {
        rotation.apply(op.queries + (first * op.num_heads + head) * width, op.head_width, op.query_norm,
                       queries.values + head * width);
      }
    });

    context.for_each(ceil_div(num_scored, page_blocks), page_blocks * width, [&](int page, int thread) {
      const int block = page * page_blocks;
      const int size = std::min(page_blocks, num_scored - block);
      multiply_floats({.type = Type::kF16,
                       .tiles = reinterpret_cast<const std::byte*>(tile_of(op, block)),
                       .num_tiles = ceil_div(size, kTileRows),
                       .input = queries,
                       .tokens = {0, count * op.num_heads},
                       .out = products[thread],
                       .out_stride = page_blocks});
      for (ptrdiff_t head = 0; head < ptrdiff_t{count} * op.num_heads; ++head) {
        float* sums = scores + head / op.num_heads * most_blocks + block;
        if (head % op.num_heads == 0) std::fill_n(sums, size, 0);
        add_positive(products[thread] + head * page_blocks, size, sums);
      }
    });

    context.for_each(count, int64_t{8} * num_scored, [&](int t, int thread) {
      int32_t* blocks = selection.blocks + ptrdiff_t{first + t} * selection.budget;
      const int size = num_blocks(first + t);
      if (size <= selection.budget) {
        std::iota(blocks, blocks + size, 0);
        return;
      }
      const std::span<const float> row(scores + t * most_blocks, size);
      std::ranges::transform(select_best(row, selection.budget, keys[thread]), blocks, rank_index);
      std::sort(blocks, blocks + selection.budget);
    });
  }
}

}  // namespace basalt::cpu
