#include "model/ngrams.h"

#include "base/timing.h"
#include "model/parallel.h"

namespace basalt::model {
namespace {

// Asking the system for rows ahead lets the disk fetch many at once, but costs a microsecond each. So a longer list is
// asked for only once a row has been slow to come.
void decode_rows(const gguf::Model& file, const TensorView& table, std::span<const int64_t> rows, float* out) {
  constexpr size_t kAlwaysAskedFor = 32;
  constexpr double kSlowSeconds = 30e-6;
  constexpr size_t kLookahead = 8;
  const size_t stride = row_bytes(table.type, table.columns);
  const auto start_of = [&](size_t i) { return table.data + rows[i] * stride; };
  const auto prefetch = [&](size_t i) {
    if (i >= rows.size()) return;
    __builtin_prefetch(start_of(i));
    __builtin_prefetch(start_of(i) + stride - 1);
  };

  for (size_t i = 0; i < kLookahead; ++i) prefetch(i);
  bool has_asked = false;
  Stopwatch stopwatch;
  for (size_t i = 0; i < rows.size(); ++i, out += table.columns) {
    if (!has_asked && (rows.size() <= kAlwaysAskedFor || stopwatch.lap_seconds() > kSlowSeconds)) {
      for (size_t later = i; later < rows.size(); ++later)
        file.prefetch({table.type, table.columns, 1, 1, start_of(later)});
      has_asked = true;
    }
    prefetch(i + kLookahead);
    decode(table.type, start_of(i), {out, static_cast<size_t>(table.columns)});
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
  constexpr size_t kRowsPerSlice = 1024;
  const gguf::Model& file = checkpoint.file();
  const TensorView& table = file.tensor(kNgramTableName).view;
  const std::vector<int64_t> rows = ngram_rows(checkpoint.geometry().ngrams, sequence, first);
  for_each_slice(rows.size(), kRowsPerSlice, [&](size_t begin, size_t end) {
    decode_rows(file, table, std::span(rows).subspan(begin, end - begin), out + begin * table.columns);
  });
}

}  // namespace basalt::model
