#pragma once

// Weights on the GPU.
//
// A matrix is cut into tiles of 16 rows, the height of a tensor-core product, and a tile into steps of 64 columns. A
// tile's steps are consecutive in memory, so any run of whole blocks is one aligned copy. Missing rows and columns are
// zeros. layout.cuh has the layout within a step.

#include "backends/cuda/queue.h"
#include "base/portable.h"
#include "ops/arithmetic.h"
#include "ops/linear.h"

namespace basalt::cuda {

inline constexpr int kTileRows = 16;
inline constexpr int kStepColumns = 64;
inline constexpr int kSegmentSteps = kSegmentSize / kStepColumns;

// A view of a matrix, or of a stack of them.
struct PackedMatrix {
  const std::byte* data = nullptr;
  const uint32_t* grid = nullptr;
  int grid_bytes = 0;
  int step_bytes = 0;
  int tile_bytes = 0;
  int columns = 0;
  int rows = 0;
  uint8_t format = 0;  // Its number in formats::All.
  Type type = Type::kF32;
  bool quantized = false;

  static PackedMatrix of(const Device& device, const TensorView& shape, const std::byte* data);
  static PackedMatrix of(const Device& device, const Matrix& matrix) {
    return of(device, matrix.source, matrix.packed.get());
  }

  constexpr int num_tiles() const { return ceil_div(rows, kTileRows); }
  constexpr int num_steps() const { return ceil_div(columns, kStepColumns); }
  constexpr int num_segments() const { return ceil_div(columns, kSegmentSize); }
  constexpr size_t matrix_bytes() const { return static_cast<size_t>(num_tiles()) * tile_bytes; }

  constexpr const std::byte* tile(int index, int matrix = 0) const {
    return data + static_cast<size_t>(matrix * num_tiles() + index) * tile_bytes;
  }

  // One of `count` equal ranges of columns, each of whole steps and whole blocks.
  constexpr PackedMatrix slice(int index, int count) const {
    PackedMatrix part = *this;
    part.columns /= count;
    part.data += static_cast<size_t>(index * part.num_steps()) * step_bytes;
    return part;
  }
};

size_t packed_bytes(const TensorView& shape);

// Repacks `tensor`, which is in device memory in a file's layout, into packed_bytes(tensor) at `out`.
void pack(Queue& queue, const TensorView& tensor, std::byte* out);

// out[row][column] = the weight, rounded to fp16.
void expand(Queue& queue, const PackedMatrix& matrix, uint16_t* out);

// out[i] = values[i], rounded to fp16.
void convert_to_half(Queue& queue, const float* values, size_t count, uint16_t* out);

}  // namespace basalt::cuda
