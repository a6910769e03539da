// Multiplies a Q8_0 matrix by a window of three tokens on the GPU, and checks the result.

#include <basalt/cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace kernels = basalt::kernels;

namespace {
// Memory that both processors see, until the program ends.
template <class T = std::byte>
T* allocate(size_t count) {
  void* data = nullptr;
  if (cudaMallocManaged(&data, count * sizeof(T)) != cudaSuccess) throw basalt::Error("out of GPU memory");
  return static_cast<T*>(data);
}
}  // namespace

int main() try {
  const kernels::Gpu gpu;
  const kernels::Shape shape = {basalt::Type::kQ8_0, 32, 100};  // Inputs, then outputs.
  auto* blocks = allocate<uint8_t>(file_bytes(shape));
  std::fill_n(blocks, file_bytes(shape), 0x3C);  // As in a GGUF file: an fp16 scale of 1.0586, then codes of 60.
  auto* x = allocate<float>(size_t{3} * shape.columns);
  auto* y = allocate<float>(size_t{3} * shape.rows);
  for (int i = 0; i < 3 * shape.columns; ++i) x[i] = static_cast<float>(i % shape.columns == 0 ? 1 + i : 0);

  cudaStream_t stream = cudaStreamPerThread;
  const auto matrix = gpu.pack(shape, blocks, {allocate(packed_bytes(shape)), packed_bytes(shape)}, stream);
  const kernels::Product product = {.tokens = {3}, .input = {x}, .targets = {{matrix, {y}}}};
  const size_t scratch_bytes = gpu.scratch_bytes(product);
  gpu.run(product, {scratch_bytes > 0 ? allocate(scratch_bytes) : nullptr, scratch_bytes}, stream);
  cudaStreamSynchronize(stream);

  std::printf("The three tokens give %g, %g and %g\n", y[0], y[100], y[299]);
  return std::abs(y[299] - 1.0586F * 60 * 65) < 0.1F ? 0 : 1;
} catch (const basalt::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
