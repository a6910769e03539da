#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "hub/import/checkpoint.h"

namespace basalt::hub {

// A tensor whose rows are computed from the checkpoint when they are asked for, by any thread. The functions below
// check the shapes that they are given, and their errors carry the name.
struct LazyTensor {
  std::string name;            // In the checkpoint.
  std::vector<int64_t> shape;  // The fastest dimension first.
  std::function<void(int64_t row, std::span<float> out)> read_row;

  int64_t columns() const { return shape.front(); }
  int64_t total_rows() const;
};

// For each place in a result, the place that it comes from.
using Order = std::vector<int64_t>;

LazyTensor read_stored(const std::string& name, const StoredTensor& stored);

LazyTensor map_values(LazyTensor tensor, float (*function)(float));
LazyTensor reorder_rows(LazyTensor tensor, Order order);
LazyTensor reorder_columns(LazyTensor tensor, Order order);

// Of each matrix, `count` rows from `first` on.
LazyTensor slice_rows(LazyTensor tensor, int64_t first, int64_t count);
// One matrix with the rows of all.
LazyTensor join_rows(std::vector<LazyTensor> parts);
// Matrices of one shape, along a third dimension.
LazyTensor stack(std::vector<LazyTensor> matrices);
// Each row of `left`, followed by the same row of `right`.
LazyTensor join_columns(LazyTensor left, LazyTensor right);

}  // namespace basalt::hub
