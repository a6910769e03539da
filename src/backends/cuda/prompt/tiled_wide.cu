#include "backends/cuda/prompt/tiled.cuh"

namespace basalt::cuda::prompt {

__global__ void __launch_bounds__(kWide.threads(), 1) wide_kernel(const __grid_constant__ Product product) {
  run_block<kWide>(product);
}

ProductKernel wide_product() { return wide_kernel; }

}  // namespace basalt::cuda::prompt
