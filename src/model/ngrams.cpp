#include "model/ngrams.h"

#include "model/parallel.h"

namespace basalt::model {
namespace {

// Asking for the rows ahead lets the disk, and then the memory, fetch many at once.
void decode_rows(const gguf::Model& file, const TensorView& table, std::span<const int64_t> rows, float* out) {
  constexpr size_t kLookahead = 8;
  const size_t stride = row_bytes(table.type, table.columns);
  for (const int64_t row : rows) file.prefetch({table.type, table.columns, 1, 1, table.data + row * stride});
  for (size_t i = 0; i < rows.size() + kLookahead; ++i) {
    if (i < rows.size()) {
      __builtin_prefetch(table.data + rows[i] * stride);
      __builtin_prefetch(table.data + (rows[i] + 1) * stride - 1);
    }
    if (i < kLookahead) continue;
    decode(table.type, table.data + rows[i - kLookahead] * stride, {out, static_cast<size_t>(table.columns)});
    out += table.columns;
  }
}

}  // namespace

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
  constexpr size_t kRowsPerSlice = 2048;
  const gguf::Model& file = checkpoint.file();
  const TensorView& table = file.tensor(kNgramTableName).view;
  const std::vector<int64_t> rows = ngram_rows(checkpoint.geometry().ngrams, sequence, first);
  for_each_slice(rows.size(), kRowsPerSlice, [&](size_t begin, size_t end) {
    decode_rows(file, table, std::span(rows).subspan(begin, end - begin), out + begin * table.columns);
  });
}

}  // namespace basalt::model
