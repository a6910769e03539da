#include "backends/cuda/prompt/tiled.cuh"

namespace basalt::cuda::prompt {

__global__ void __launch_bounds__(kTall.threads(), 1) tall_kernel(const __grid_constant__ Product product) {
  run_block<kTall>(product);
}

ProductKernel tall_product() { return tall_kernel; }

}  // namespace basalt::cuda::prompt
