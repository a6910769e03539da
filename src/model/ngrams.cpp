#include "model/ngrams.h"

namespace basalt::model {

std::vector<int64_t> ngram_rows(const NgramHash& hash, std::span<const int32_t> sequence, size_t first) {
  std::vector<int64_t> rows;
  rows.reserve((sequence.size() - first) * hash.heads.size());
  for (size_t position = first; position < sequence.size(); ++position) {
    uint64_t mixed = static_cast<uint64_t>(sequence[position]) * hash.multipliers[0];
    auto head = hash.heads.begin();
    bool is_cut = false;
    for (size_t back = 1; back < hash.multipliers.size(); ++back) {
      is_cut = is_cut || back > position || sequence[position - back] == hash.cut_token;
      mixed ^= static_cast<uint64_t>(is_cut ? hash.cut_token : sequence[position - back]) * hash.multipliers[back];
      for (int i = 0; i < hash.heads_per_length; ++i, ++head) {
        rows.push_back(head->first_row + static_cast<int64_t>(mixed % static_cast<uint64_t>(head->num_rows)));
      }
    }
  }
  return rows;
}

void read_ngram_embeddings(const Checkpoint& checkpoint, std::span<const int32_t> sequence, size_t first, float* out) {
  const TensorView& table = checkpoint.file().tensor(kNgramTableName).view;
  const size_t stride = row_bytes(table.type, table.columns);
  const std::vector<int64_t> rows = ngram_rows(checkpoint.geometry().ngrams, sequence, first);
  // Asking for the rows ahead lets the disk, and then the memory, fetch many at once.
  for (const int64_t row : rows)
    checkpoint.file().prefetch({table.type, table.columns, 1, 1, table.data + row * stride});
  constexpr size_t kLookahead = 8;
  for (size_t i = 0; i < rows.size(); ++i, out += table.columns) {
    if (i + kLookahead < rows.size()) {
      const std::byte* coming = table.data + rows[i + kLookahead] * stride;
      __builtin_prefetch(coming);
      __builtin_prefetch(coming + stride - 1);
    }
    decode(table.type, table.data + rows[i] * stride, {out, static_cast<size_t>(table.columns)});
  }
}

}  // namespace basalt::model
