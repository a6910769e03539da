#include "bench/gpu.h"

#include "backends/cuda/memory.h"
#include "backends/cuda/read_probe.h"
#include "basalt/cuda.h"
#include "base/portable.h"
#include "base/timing.h"
#include "bench/report.h"

namespace basalt::app {
namespace {

using cuda::check;

constexpr size_t kPackedAlignment = 256;

void wait() { check(cudaStreamSynchronize(cudaStreamPerThread), "finish its work"); }

void copy(void* to, const void* from, size_t size_bytes) {
  check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, cudaStreamPerThread), "copy");
  wait();
}

double time_graph(const std::function<void()>& launch) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeThreadLocal), "record a graph");
  launch();
  check(cudaStreamEndCapture(cudaStreamPerThread, &graph), "record a graph");
  const cuda::Owned<cudaGraph_t, cudaGraphDestroy> owned_graph(graph);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph), "build a graph");
  const cuda::Owned<cudaGraphExec_t, cudaGraphExecDestroy> owned_executable(executable);
  return time_calls([&] { check(cudaGraphLaunch(executable, cudaStreamPerThread), "launch a graph"); }, wait);
}

}  // namespace

double time_gpu_read(size_t size_bytes) {
  const Buffer memory = cuda::allocate_device(size_bytes);
  check(cudaMemsetAsync(memory.get(), 0, size_bytes, cudaStreamPerThread), "clear memory");
  return time_calls([&] { cuda::read_zeros(memory.get(), size_bytes, cudaStreamPerThread); }, wait);
}

Expansion time_expansion(const Kernel::Weights& weights, std::span<const std::byte> blocks, size_t num_copies,
                         size_t num_outputs) {
  const kernels::Gpu gpu;
  const kernels::Shape shape = {weights.type, weights.columns, weights.rows};
  const Buffer source = cuda::allocate_device(blocks.size());
  copy(source.get(), blocks.data(), blocks.size());
  const size_t stride = round_up(kernels::packed_bytes(shape), kPackedAlignment);
  const Buffer packed = cuda::allocate_device(num_copies * stride);
  std::vector<kernels::Matrix> matrices(num_copies);
  for (size_t i = 0; i < num_copies; ++i) {
    matrices[i] = gpu.pack(shape, source.get(), {packed.get() + i * stride, stride}, cudaStreamPerThread);
  }

  const size_t size = static_cast<size_t>(weights.columns) * weights.rows;
  const Buffer outputs = cuda::allocate_device(num_outputs * size * sizeof(uint16_t));
  auto* halves = reinterpret_cast<uint16_t*>(outputs.get());
  const double seconds = time_graph([&] {
    for (size_t i = 0; i < num_copies; ++i)
      gpu.expand(matrices[i], halves + i % num_outputs * size, cudaStreamPerThread);
  });

  std::vector<uint32_t> words(size / 2);
  copy(words.data(), halves, size * sizeof(uint16_t));
  return {seconds / static_cast<double>(num_copies), hash_of(words)};
}

}  // namespace basalt::app
