#pragma once

// The formats as run-time values, for code that needs no template over them.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "basalt/type.h"

namespace basalt {

struct TypeInfo {
  Type type;
  std::string_view name;
  int block_size;  // Weights in a block; 1 for the float formats.
  int block_bytes;
};

std::span<const TypeInfo> all_types();
const TypeInfo& type_info(Type type);
std::optional<Type> type_from_id(uint32_t gguf_id);
std::optional<Type> type_from_name(std::string_view name);  // In either case.

// Throws unless `columns` is a whole number of blocks.
size_t row_bytes(Type type, int64_t columns);

// Weights in a file's layout, in host memory that someone else owns: `count` matrices of `rows` rows of `columns`
// values. A matrix maps `columns` inputs to `rows` outputs; GGUF writes this shape as [columns, rows, count].
struct TensorView {
  Type type = Type::kF32;
  int64_t columns = 0;
  int64_t rows = 1;
  int64_t count = 1;
  const std::byte* data = nullptr;

  size_t size_bytes() const { return row_bytes(type, columns) * static_cast<size_t>(rows * count); }
  // Rows are numbered through all the matrices.
  const std::byte* row(int64_t index) const { return data + row_bytes(type, columns) * static_cast<size_t>(index); }
};

// Decodes the whole blocks at `blocks` that hold `out.size()` weights. This is the reference: it has ggml's bits.
void decode(Type type, const std::byte* blocks, std::span<float> out);

// Fills `out` with blocks of seeded random bytes, so that every code occurs, and scales them so that the weights'
// root mean square is near `rms`. The weights have mean zero over many blocks.
void fill_random_blocks(Type type, uint64_t seed, float rms, std::span<std::byte> out);

}  // namespace basalt
