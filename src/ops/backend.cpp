#include "ops/backend.h"

namespace basalt {

// Every back end packs a matrix as consecutive tiles of rows.
Matrix Backend::rows_of(const Matrix& matrix, int first, int count) const {
  Matrix part = matrix;
  part.source.rows = first;
  const size_t skipped_bytes = matrix_bytes(part.source, matrix.widened ? Use::kRoomyProduct : Use::kProduct);
  if (matrix.packed) part.packed = Buffer(matrix.packed, matrix.packed.get() + skipped_bytes);
  part.source.rows = count;
  part.source.data = matrix.source.row(first);
  return part;
}

}  // namespace basalt
