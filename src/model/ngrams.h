#pragma once

// The n-gram table is tens of gigabytes, of which a token needs a few rows that follow from token ids alone. So it
// stays in its file, and the host reads those rows before a step starts.

#include <cstdint>
#include <span>
#include <vector>

#include "model/checkpoint.h"

namespace basalt::model {

// The rows for each of sequence[first], sequence[first + 1] and so on: [token][head].
std::vector<int64_t> ngram_rows(const NgramHash& hash, std::span<const int32_t> sequence, size_t first);

// Decodes those rows to `out`: [token][hash.width()]. The model has a table.
void read_ngram_embeddings(const Checkpoint& checkpoint, std::span<const int32_t> sequence, size_t first, float* out);

}  // namespace basalt::model
