#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "bench/kernel_names.h"
#include "ops/backend.h"

namespace basalt::app {

struct Workload {
  std::vector<Operation> operations;  // Alike but for their weights, and all with one output.
  double bytes_per_operation = 0;     // The weights that one needs, at their size in a file.
};

// Seeded weights, activations and routes on a back end. Weights stay loaded while the kernels ask for the same ones.
class RandomOperands {
 public:
  explicit RandomOperands(Backend& backend) : backend_(backend) {}

  // Operations that together read `rotation_bytes` of different weights, unless `max_operations` are too few for that.
  // They are valid until the next call.
  Workload prepare(const Kernel& kernel, size_t rotation_bytes, size_t max_operations);

  // Equal on all devices where their bits are. It clears the output, so that the next program cannot inherit it.
  std::string take_output_hash(const Kernel& kernel);

  // In host memory, and valid until the next call of any function.
  std::span<const std::byte> random_blocks(Type type, size_t size_bytes);

 private:
  const Matrix* load(TensorView view);
  void load_copies(const Kernel::Weights& weights, size_t num_copies);
  Buffer upload(std::span<const std::byte> bytes);
  Workload expert_workload(const Kernel& kernel, size_t num_operations);

  Backend& backend_;
  std::map<Type, std::vector<std::byte>> pools_;
  std::vector<std::byte> staging_;
  std::span<const std::byte> staged_;
  Type staged_type_ = Type::kF32;

  Kernel::Weights loaded_;
  std::vector<std::vector<std::byte>> sources_;  // Of the matrices that the back end reads in place.
  std::deque<Matrix> matrices_;
  std::vector<Mlp> copies_;  // A single matrix is a `gate`.

  Buffer input_;
  size_t input_bytes_ = 0;
  Buffer output_;
  Buffer route_experts_;
  Buffer route_weights_;
};

}  // namespace basalt::app
