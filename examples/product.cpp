// Multiplies a Q8_0 matrix by a window of three tokens on the GPU, and checks the result.

#include <basalt/cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <cmath>
#include <cstdio>

namespace kernels = basalt::kernels;

namespace {

// Lives until the program ends. If it fails, the library refuses the null pointer.
kernels::Memory device_memory(size_t size_bytes, const void* contents = nullptr) {
  void* data = nullptr;
  cudaMalloc(&data, size_bytes);
  if (contents != nullptr) cudaMemcpy(data, contents, size_bytes, cudaMemcpyHostToDevice);
  return {data, size_bytes};
}

}  // namespace

int main() try {
  constexpr int kColumns = 32;
  constexpr int kRows = 100;
  constexpr int kTokens = 3;
  struct Block {              // Q8_0, as a GGUF file holds it.
    uint16_t scale = 0x3800;  // 0.5 in fp16.
    std::array<int8_t, 32> codes = {};
  };
  std::array<Block, kRows> weights;
  for (int row = 0; row < kRows; ++row) weights[row].codes.fill(static_cast<int8_t>(row - 50));
  std::array<std::array<float, kColumns>, kTokens> x{};
  for (int token = 0; token < kTokens; ++token) x[token].fill(static_cast<float>(token + 1));
  std::array<std::array<float, kRows>, kTokens> y{};

  const kernels::Gpu gpu;
  cudaStream_t stream = cudaStreamPerThread;
  const kernels::Shape shape = {basalt::Type::kQ8_0, kColumns, kRows};
  const void* blocks = device_memory(kernels::file_bytes(shape), weights.data()).data;
  const kernels::Matrix matrix = gpu.pack(shape, blocks, device_memory(kernels::packed_bytes(shape)), stream);

  const auto* input = static_cast<float*>(device_memory(sizeof x, x.data()).data);
  auto* output = static_cast<float*>(device_memory(sizeof y).data);
  const kernels::Product product = {.tokens = {kTokens}, .input = {input}, .targets = {{matrix, {output}}}};
  gpu.run(product, device_memory(gpu.scratch_bytes(product)), stream);
  cudaMemcpyAsync(y.data(), output, sizeof y, cudaMemcpyDeviceToHost, stream);
  cudaStreamSynchronize(stream);

  int num_right = 0;
  for (int i = 0; i < kTokens * kRows; ++i) {
    const int expected = (i % kRows - 50) * (i / kRows + 1) * kColumns / 2;
    if (std::abs(y[i / kRows][i % kRows] - static_cast<float>(expected)) < 0.01F) ++num_right;
  }
  std::printf("%d of %d results are right\n", num_right, kTokens * kRows);
  return num_right == kTokens * kRows ? 0 : 1;
} catch (const basalt::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
