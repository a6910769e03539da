#include "hub/import/lazy_tensor.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/fail.h"
#include "gguf/model.h"

namespace basalt::hub {
namespace {

void check_fit(const LazyTensor& tensor, bool fits) {
  if (!fits) fail("the shape of the tensor {} does not fit config.json", tensor.name);
}

}  // namespace

int64_t LazyTensor::total_rows() const {
  return std::accumulate(shape.begin() + 1, shape.end(), int64_t{1}, std::multiplies<>());
}

LazyTensor read_stored(const std::string& name, const StoredTensor& stored) {
  // Safetensors and GGUF spell the float types alike.
  const std::optional<Type> type = type_from_name(stored.dtype);
  if (!type || type_info(*type).block_size != 1) {
    fail("the tensor {} has the type {}; only BF16, F16 and F32 can be imported", name, gguf::quote(stored.dtype));
  }
  const TensorView view = gguf::make_tensor(name, *type, stored.shape, stored.bytes.data()).view;
  if (view.size_bytes() != stored.bytes.size()) fail("the size of the tensor {} does not fit its shape", name);
  return {name, stored.shape, [view](int64_t row, std::span<float> out) { decode(view.type, view.row(row), out); }};
}

LazyTensor map_values(LazyTensor tensor, float (*function)(float)) {
  tensor.read_row = [read = std::move(tensor.read_row), function](int64_t row, std::span<float> out) {
    read(row, out);
    std::ranges::transform(out, out.begin(), function);
  };
  return tensor;
}

LazyTensor reorder_rows(LazyTensor tensor, Order order) {
  check_fit(tensor, tensor.total_rows() == std::ssize(order));
  tensor.read_row = [read = std::move(tensor.read_row), order = std::move(order)](int64_t row, std::span<float> out) {
    read(order[row], out);
  };
  return tensor;
}

LazyTensor reorder_columns(LazyTensor tensor, Order order) {
  check_fit(tensor, tensor.columns() == std::ssize(order));
  tensor.read_row = [read = std::move(tensor.read_row), order = std::move(order)](int64_t row, std::span<float> out) {
    std::vector<float> original(out.size());
    read(row, original);
    for (size_t i = 0; i < out.size(); ++i) out[i] = original[order[i]];
  };
  return tensor;
}

LazyTensor slice_rows(LazyTensor tensor, int64_t first, int64_t count) {
  check_fit(tensor, tensor.shape.size() > 1 && first >= 0 && count > 0 && first + count <= tensor.shape[1]);
  const int64_t rows = std::exchange(tensor.shape[1], count);
  tensor.read_row = [read = std::move(tensor.read_row), first, count, rows](int64_t row, std::span<float> out) {
    read(row / count * rows + first + row % count, out);
  };
  return tensor;
}

LazyTensor join_rows(std::vector<LazyTensor> parts) {
  std::vector<int64_t> starts = {0};
  for (const LazyTensor& part : parts) {
    check_fit(part, part.columns() == parts.front().columns());
    starts.push_back(starts.back() + part.total_rows());
  }
  LazyTensor joined{parts.front().name, {parts.front().columns(), starts.back()}, {}};
  joined.read_row = [parts = std::move(parts), starts = std::move(starts)](int64_t row, std::span<float> out) {
    const auto index = std::ranges::upper_bound(starts, row) - starts.begin() - 1;
    parts[index].read_row(row - starts[index], out);
  };
  return joined;
}

LazyTensor stack(std::vector<LazyTensor> matrices) {
  for (const LazyTensor& matrix : matrices) check_fit(matrix, matrix.shape == matrices.front().shape);
  const int64_t count = std::ssize(matrices);
  LazyTensor stacked = join_rows(std::move(matrices));
  stacked.shape = {stacked.columns(), stacked.total_rows() / count, count};
  return stacked;
}

LazyTensor join_columns(LazyTensor left, LazyTensor right) {
  check_fit(right, left.total_rows() == right.total_rows());
  LazyTensor joined{left.name, {left.columns() + right.columns(), left.total_rows()}, {}};
  joined.read_row = [left = std::move(left), right = std::move(right)](int64_t row, std::span<float> out) {
    left.read_row(row, out.first(left.columns()));
    right.read_row(row, out.last(right.columns()));
  };
  return joined;
}

}  // namespace basalt::hub
